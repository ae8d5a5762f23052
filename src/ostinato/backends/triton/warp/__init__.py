"""The scan for tiny layers, whose weights one warp holds."""

"""The forward scan in Gluon for wide batches on Hopper: weights in shared memory, and `wgmma` on tiles of 128 rows."""

"""The scan that launches a plain-Triton kernel for each step."""

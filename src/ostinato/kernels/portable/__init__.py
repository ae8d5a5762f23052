"""The scans in plain Triton, for any NVIDIA GPU from Ampere on, AMD GPUs and the interpreter."""

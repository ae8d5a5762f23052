"""The scans of a `Cycle`, in plain Triton: `lanes` where units never meet, and `stages` for all others."""

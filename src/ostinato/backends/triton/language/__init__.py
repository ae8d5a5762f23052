"""Helpers that the kernels share: PTX, arithmetic and scaling."""

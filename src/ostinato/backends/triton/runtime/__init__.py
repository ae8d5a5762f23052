"""Compiling and launching."""

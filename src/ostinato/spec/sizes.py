"""Arithmetic on sizes."""

SECTION_ALIGNMENT = 8  # elements; cuBLAS's fast kernels want 16 bytes


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def rounded_up(width: int, multiple: int = SECTION_ALIGNMENT) -> int:
    return ceil_div(width, multiple) * multiple


def next_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()

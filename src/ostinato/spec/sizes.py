"""Arithmetic on sizes."""

SECTION_ALIGNMENT = 8  # elements; cuBLAS's fast kernels want 16 bytes


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def rounded_up(width: int, multiple: int = SECTION_ALIGNMENT) -> int:
    return ceil_div(width, multiple) * multiple


def next_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def planned_rows(rows: int) -> int:
    """Rounded up to a power of two or to 1.5 times one, so that calls of similar lengths run in the same way."""
    return rounded_up(rows, max(1, next_power_of_two(rows) // 4))

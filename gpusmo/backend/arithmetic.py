"""Integer arithmetic for sizes and counts."""


def ceil_div(dividend: int, divisor: int) -> int:
    """Return `dividend / divisor`, rounded up."""
    return -(-dividend // divisor)

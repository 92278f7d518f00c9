"""Kernel functions, the preparation of rows for them, and bounds on their rounding errors."""

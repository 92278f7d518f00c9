"""The CPU device: NumPy arrays, Numba loops and a thread pool."""

"""CuPy arrays on one NVIDIA GPU, and the CUDA kernels that CuPy compiles for it."""

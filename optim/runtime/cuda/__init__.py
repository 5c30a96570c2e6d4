"""Formula kernels and CUDA graph capture. CuPy is imported by the code that creates the arrays."""

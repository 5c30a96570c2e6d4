"""Compiling and launching kernels on the CPU. Its modules import Numba."""

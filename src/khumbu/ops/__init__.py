"""Fused tensor operations: Numba kernels for the CPU, Triton kernels in `gpu`, and PyTorch reference implementations.

`dispatch.select_backend` selects the implementation for a tensor.
"""

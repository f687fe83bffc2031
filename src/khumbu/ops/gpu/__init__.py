"""Triton kernels of the operations in `khumbu.ops`. Each module imports Triton, so callers import it on first use."""

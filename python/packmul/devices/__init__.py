"""Computes on tiles that the CPU's kernels cannot reach: with CUDA kernels or PyTorch operators."""

"""Kernels of exact inference."""

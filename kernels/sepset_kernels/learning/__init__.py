"""Kernels of parameter learning, structure learning and CRFs."""

"""Kernels for message passing, bucket elimination and sampling on factor graphs."""

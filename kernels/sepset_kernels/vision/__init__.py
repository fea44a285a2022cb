"""Kernels for image models: graph cuts, banded TRW-S, total variation, mean field and spectral unmixing."""

"""Comparisons of Sepset with peer libraries: `python -m benchmarks.compare --help`."""

from sepset_kernels.dispatch import require_compilation

require_compilation()  # so that a warm-up call loads the kernels, however small it is

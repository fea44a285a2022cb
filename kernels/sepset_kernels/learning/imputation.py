"""Random numbers for missing values, which depend only on the position of each value among all rows."""

import numpy as np

from sepset_kernels.jit import Floats, Indices, kernel
from sepset_kernels.random import generate_uniform


@kernel(interpretable=True)
def generate_uniforms(key: np.uint64, counters: Indices, out: Floats) -> None:
    """Write a uniform variate in [0, 1) for each of counters: (count,) to out: (count,)."""
    for index in range(counters.size):
        out[index] = generate_uniform(key, counters[index])

"""Counter-based random numbers (SplitMix64). Each depends on its key and counter, and not on the order of calls."""

import numpy as np

from sepset_kernels.jit import helper

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)  # SplitMix64's increment: 2**64 divided by the golden ratio


@helper
def generate_random_bits(key: np.uint64, counter: int) -> np.uint64:
    """Return output `counter` of the SplitMix64 generator with the seed `key`. It can be the key of a substream."""
    bits = key + (np.uint64(counter) + np.uint64(1)) * _GOLDEN_GAMMA
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@helper
def generate_uniform(key: np.uint64, counter: int) -> float:
    """Return a uniform variate in [0, 1), from the highest 53 bits of `generate_random_bits`."""
    return np.int64(generate_random_bits(key, counter) >> np.uint64(11)) * 2.0**-53

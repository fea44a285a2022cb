"""Assertions and patches that the tests of the samplers share."""

import numpy as np


def assert_within_stderr(marginals, expected, max_z_score=4.5):
    """Assert that every probability is within `max_z_score` of its standard errors from `expected`."""
    assert np.all(np.abs(marginals.flat - expected) <= max_z_score * marginals.info.stderr)


def limit_bucket_sizes(monkeypatch, entry_count=8):
    """Force small buckets. Otherwise a small model is one block or one exact elimination, which tests little."""
    monkeypatch.setattr("sepset.approximate.mini_buckets._BUCKET_ENTRY_LIMITS", [float(entry_count)])
    monkeypatch.setattr("sepset.approximate.mcmc_context._FULL_BLOCK_ENTRY_RATIO", 0.1)
    monkeypatch.setattr("sepset.approximate.mcmc_context.MCMCContext.get_block_moves.__defaults__", (4 * entry_count,))

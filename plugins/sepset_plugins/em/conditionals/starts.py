"""The weights of the completed rows in the M-step that gives EM its starting point."""

import numpy as np

from sepset_kernels.jit import Flags, Floats
from sepset_plugins.em.conditionals.e_step import ConditionalRows

_INCOMPLETE_ROW_WEIGHT = 1e-3  # small, but it keeps every completion possible
_RANK_BANDWIDTH = 0.25  # as a fraction of the rows


def compute_neutral_weights(rows: ConditionalRows) -> Floats:
    """Return weights that give nearly the fit to the complete rows, and treat all missing labels alike."""
    return np.where(rows.is_cell.any(axis=1), _INCOMPLETE_ROW_WEIGHT, 1.0)


def draw_random_weights(
    rows: ConditionalRows, is_hidden_column: Flags, state_count: int, rng: np.random.Generator
) -> Floats:
    """Return weights that make a variable depend on its hidden parents, which breaks the symmetry of their values.

    Each assignment of the hidden parents gets a random rank, and favors the values of the child near that rank. A
    hidden numeric parent supplies its own rank instead. For a child with labels, each label has a random rank.
    """
    hidden_columns = np.flatnonzero(is_hidden_column[:-1]).tolist()
    if not hidden_columns:
        return np.ones(rows.values.size)
    child_ranks = _draw_ranks(rows.values, rng) if state_count else _compute_ranks(rows.values)
    numeric_columns = [column for column in hidden_columns if not rows.parents.states[column]]
    if numeric_columns:
        parent_ranks = _compute_ranks(rows.parents.values[:, rng.choice(numeric_columns)] * rng.choice([-1, 1]))
    else:
        shape = [len(rows.parents.states[column]) for column in hidden_columns]
        codes = rows.parents.values[:, hidden_columns].T.astype(np.int64)
        parent_ranks = _draw_ranks(np.ravel_multi_index(tuple(codes), shape), rng)
    weights: Floats = np.exp(-np.square((child_ranks - parent_ranks) / _RANK_BANDWIDTH) / 2)
    return weights


def _compute_ranks(values: Floats) -> Floats:
    """Return the fraction of `values` below each one, with half of the ties."""
    _, indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    return ((counts.cumsum() - counts / 2) / values.size)[indices]


def _draw_ranks(codes: np.ndarray, rng: np.random.Generator) -> Floats:
    """Return a random rank in (0, 1) for each distinct code. The ranks are stratified, so that they are far apart."""
    distinct_codes, indices = np.unique(codes, return_inverse=True)
    count = distinct_codes.size
    return ((rng.permutation(count) + rng.random(count)) / count)[indices]

"""The density of a linear Gaussian variable that is observed together with its continuous parents."""

import math

import numpy as np

from sepset.utils.typing import Floats

_RESIDUAL_TOLERANCE = 1e-9  # relative to the terms of a deterministic equation, as in the sparse QR kernel


def compute_gaussian_log_densities(table: Floats, values: Floats, parent_values: Floats) -> Floats:
    """Return the log density of each observation under each row of a linear Gaussian conditional.

    Parameters
    ----------
    table : ndarray of shape (row_count, 2 + parent_count)
        For each assignment of the discrete parents: the intercept, the sd and the weights.
    values : ndarray of shape (case_count,)
        The observed values of the variable.
    parent_values : ndarray of shape (case_count, parent_count)
        The observed values of its continuous parents.

    Returns
    -------
    ndarray of shape (case_count, row_count)
        The log densities. Where the sd is 0, an entry is a log probability: 0 or -inf.
    """
    intercepts = table[:, 0]
    sds = table[:, 1]
    weights = table[:, 2:].T
    residuals = values[:, None] - intercepts
    if parent_values.size:
        residuals -= parent_values @ weights
    scales = np.where(sds > 0, sds, 1)
    with np.errstate(over="ignore"):
        log_densities = np.square(residuals * (math.sqrt(0.5) / scales))
    np.subtract(-np.log(scales * math.sqrt(math.tau)), log_densities, out=log_densities)
    if not sds.all():
        magnitudes = np.abs(values[:, None]) + np.abs(intercepts) + np.abs(parent_values) @ np.abs(weights)
        log_probabilities = np.where(np.abs(residuals) <= _RESIDUAL_TOLERANCE * magnitudes, 0, -np.inf)
        log_densities = np.where(sds > 0, log_densities, log_probabilities)
    return log_densities

"""The targets of a query, and the parts of its answer that the observed ones determine."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sepset.plugin import Mixture
from sepset_kernels.jit import Floats, Indices


def list_targets(query: Any) -> Indices:
    """Return the variables that a checked query with one set of evidence asks about."""
    if not query.targets and query.defaults_to_all_variables:
        return np.arange(len(query.evidence.domain))
    return np.array(query.targets, np.int64)


def build_point_mixture(variables: Indices, values: Floats) -> Mixture:
    """Return the marginals of observed numeric variables."""
    return Mixture(variables, np.ones(1), values[None], np.zeros((1, variables.size)))


def collect_sample(
    domain: Any, targets: Indices, draws: Mapping[int, Any], observed_values: Floats, row_count: int
) -> dict[int, Any]:
    """Return the value of a `Sample` query, from the `draws` of the unobserved targets."""
    sample = {}
    for target in targets.tolist():
        row = draws[target] if target in draws else np.full(row_count, observed_values[target])
        sample[target] = row if domain.is_numeric[target] else row.astype(np.int32)
    return sample

"""Placeholders: root conditionals that keep a variable in a network after its own conditional is handled elsewhere."""

import math
from typing import Any

import numpy as np

from sepset.inference.densities.network import DensityNetwork
from sepset.models.cpt import CPT
from sepset.models.gaussian import Gaussian
from sepset.models.plates import map_conditionals
from sepset.utils.typing import Flags, Floats, Indices, Labels, Name

_PLACEHOLDER_SD = 1e8  # so wide that subtracting the placeholder's log density loses no precision


def build_placeholder(variable: Name, labels: Labels) -> CPT | Gaussian:
    """Build a conditional without parents that carries no information.

    Parameters
    ----------
    variable : str or int
        The name of the variable.
    labels : tuple
        Its labels, or none if it is numeric.

    Returns
    -------
    CPT or Gaussian
        A uniform table, or a very wide normal distribution.
    """
    if labels:
        return CPT(variable, labels, np.full(len(labels), 1 / len(labels)))
    return Gaussian(variable, sd=_PLACEHOLDER_SD)


def compute_placeholder_log_densities(state_counts: Indices, values: Floats) -> Floats:
    """Compute what observed placeholders add to a log-likelihood.

    Parameters
    ----------
    state_counts : ndarray
        The number of states of each variable, or 0 if it is numeric.
    values : ndarray
        Their values, with NaN where they are missing. The two arrays must broadcast together.

    Returns
    -------
    ndarray
        The log density of each value, or 0 if it is missing.
    """
    normal_log_densities = -np.square(values / _PLACEHOLDER_SD) / 2 - math.log(_PLACEHOLDER_SD * math.sqrt(math.tau))
    log_densities = np.where(state_counts > 0, -np.log(np.maximum(state_counts, 1)), normal_log_densities)
    return np.where(np.isnan(values), 0, log_densities)


def replace_with_placeholders(network: DensityNetwork, conditional_mask: Flags, is_retained: Flags) -> list[Any]:
    """Replace some conditionals of a network by placeholders, or remove them.

    Parameters
    ----------
    network : DensityNetwork
        The network.
    conditional_mask : ndarray of shape (conditional_count,)
        The distinct conditionals to replace.
    is_retained : ndarray of shape (variable_count,)
        Whether each variable with such a conditional gets a placeholder. It must be equal within a plate variable.

    Returns
    -------
    list
        The conditionals and plates of the new network.
    """
    model = network.model
    replaced_ids = {id(network.arrays.conditionals[index]) for index in np.flatnonzero(conditional_mask).tolist()}
    replaced_keys = set()

    def replace_conditional(conditional: Any, is_initial: bool) -> Any:
        if id(conditional) not in replaced_ids:
            return conditional
        name = conditional.variable
        # One root replaces the conditionals of a variable that differ only in their lags.
        if not is_retained[model.domain.get_indices([name])[0]] or (name, is_initial) in replaced_keys:
            return None
        replaced_keys.add((name, is_initial))
        return build_placeholder(name, conditional.states)

    return map_conditionals(model.declarations, replace_conditional)

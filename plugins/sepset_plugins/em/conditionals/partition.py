"""The split of a fit into the conditionals that interact with a plugin's, and the others.

Two conditionals interact if, in some row, the variable of one is missing and is a parent of a relevant variable of the
other. The likelihood is a product over the two sets, so the second keeps the E-steps of the built-in conditionals.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

import sepset as ss
from sepset import toolkit
from sepset.plugin import FitInfo, FitSettings, TrainingData
from sepset_kernels.jit import Flags, Floats
from sepset_plugins.em.conditionals.driver import CompletionDriver
from sepset_plugins.em.conditionals.e_step import WeightedRows
from sepset_plugins.em.driver import fit_network

_BYTES_PER_CELL = 24  # each value becomes a float, and is copied for the conditionals that read it
_METHODS = ("counting", "EM", "Monte Carlo EM")
"""A fit reports the last of these that one of its two parts has used."""


def fit_plugin_network(
    model: ss.BayesianNetwork, sharded_data: toolkit.ShardedData, settings: FitSettings
) -> tuple[ss.BayesianNetwork, FitInfo]:
    """Fit a network with a plugin's conditionals, and return the new network and the report of the fit."""
    network = toolkit.DensityNetwork(model)
    conditionals = network.arrays.conditionals
    conditional_indices = network.arrays.conditional_indices
    is_free = np.ones(len(conditionals), np.bool_)
    is_free[conditional_indices[list(settings.fixed)]] = False
    is_plugin = network.is_density | (is_free & ~np.array(list(map(toolkit.is_built_in, conditionals))))
    if not is_plugin.any():
        return fit_network(model, sharded_data, settings)
    _require_supported_fit(network, is_plugin, is_free, settings)

    name = conditionals[int(is_plugin.argmax())].variable
    data = sharded_data.collect(f"The conditional of {name!r}, which has no sufficient statistics,", _BYTES_PER_CELL)
    values = np.where(data.codes >= 0, data.codes.astype(np.float64), np.nan)
    is_numeric = model.domain.is_numeric
    values[is_numeric] = np.where(data.codes[is_numeric] >= 0, data.values, np.nan)
    is_coupled = _find_coupled_conditionals(network, values, is_plugin)
    rows = WeightedRows(values, data.weights, data.case_counts, data.row_labels)
    driver = CompletionDriver(network, rows, is_coupled, is_free, settings)
    fitted_conditionals, info = driver.run_all_starts()
    replacements = dict(zip(map(id, conditionals), fitted_conditionals, strict=True))
    if not is_coupled.all():
        other_replacements, other_info = _fit_other_conditionals(network, data, values, is_coupled, settings)
        replacements |= other_replacements
        info = _combine_reports(info, other_info)
    declarations = toolkit.map_conditionals(model.declarations, lambda conditional, _: replacements[id(conditional)])
    return ss.BayesianNetwork(declarations), info


def _require_supported_fit(
    network: toolkit.DensityNetwork, is_plugin: Flags, is_free: Flags, settings: FitSettings
) -> None:
    """Raise an error for a conditional that cannot be fitted, and for an argument that would be ignored."""
    domain = network.model.domain
    prior_names = list(settings.prior) if isinstance(settings.prior, Mapping) else []
    prior_indices = network.arrays.conditional_indices[list(domain.get_indices(prior_names))]
    for index in np.flatnonzero(is_plugin).tolist():
        conditional = network.arrays.conditionals[index]
        shared_conditional = toolkit.get_shared_conditional(conditional)
        subject = f"{conditional.variable!r} is a {type(shared_conditional).__name__}"
        if is_free[index] and not hasattr(shared_conditional, "fit_parameters"):
            raise ss.Unsupported(
                f"{subject}, whose parameters fit does not know. List it in fixed=, give its class the method "
                "fit_parameters, or replace it with a CPT or a Gaussian."
            )
        if settings.previous_fit is not None:
            raise ss.InvalidArgument(
                f"update=True needs sufficient statistics, but {subject}, which has none. Fit all rows together."
            )
        if index in prior_indices:
            raise ss.InvalidArgument(f"prior= applies only to built-in conditionals, but {subject}. Omit its entry.")


def _find_coupled_conditionals(network: toolkit.DensityNetwork, values: Floats, is_plugin: Flags) -> Flags:
    """Return whether each conditional is a plugin's, or is connected to one through missing values."""
    is_missing = np.isnan(values)
    is_relevant = network.find_row_ancestors(~is_missing)
    edges = network.edges[:, is_missing.any(axis=1)[network.edges[0]]]
    edges = edges[:, (is_missing[edges[0]] & is_relevant[edges[1]]).any(axis=1)]
    conditional_edges = np.unique(network.arrays.conditional_indices[edges].T, axis=0)
    components = toolkit.label_connected_components(is_plugin.size, conditional_edges)
    return np.isin(components, components[is_plugin])


def _fit_other_conditionals(
    network: toolkit.DensityNetwork, data: TrainingData, values: Floats, is_coupled: Flags, settings: FitSettings
) -> tuple[dict[int, Any], FitInfo]:
    """Fit the network with fixed placeholders for the coupled conditionals. Return the others by their old ids."""
    domain = network.model.domain
    is_placeholder = is_coupled[network.arrays.conditional_indices]
    model = ss.BayesianNetwork(toolkit.replace_with_placeholders(network, is_coupled, np.ones(len(domain), np.bool_)))
    fixed = np.union1d(np.array(settings.fixed, np.int64), np.flatnonzero(is_placeholder))
    # A hidden variable among the coupled ones needs no restarts here.
    restarts = settings.restarts if data.compute_hidden_mask()[~is_placeholder].any() else 0
    settings = settings._replace(fixed=tuple(fixed.tolist()), restarts=restarts)
    fitted_model, info = fit_network(model, toolkit.ShardedData.from_rows(data, settings.options), settings)
    conditional_pairs = zip(model.network_arrays.conditionals, fitted_model.network_arrays.conditionals, strict=True)
    original_ids = set(map(id, network.arrays.conditionals))
    replacements = {id(old): new for old, new in conditional_pairs if id(old) in original_ids}
    log_densities = toolkit.compute_placeholder_log_densities(
        domain.sizes[is_placeholder, None], values[is_placeholder]
    )
    log_offset = -float(log_densities.sum(axis=0) @ data.weights)
    return replacements, _shift_report(info, log_offset, log_offset)


def _combine_reports(first_info: FitInfo, second_info: FitInfo) -> FitInfo:
    """Return the report of both parts: the traces of the one with more iterations, plus the other's final values."""
    minor_info, major_info = sorted([second_info, first_info], key=lambda info: info.iterations)
    return replace(
        _shift_report(major_info, minor_info.log_likelihood, minor_info.objectives[-1]),
        method=max(first_info.method, second_info.method, key=_METHODS.index),
        converged=first_info.converged and second_info.converged,
        exact=first_info.exact and second_info.exact,
        statistics=None,
    )


def _shift_report(info: FitInfo, log_likelihood_offset: float, objective_offset: float) -> FitInfo:
    return replace(
        info,
        log_likelihoods=tuple(value + log_likelihood_offset for value in info.log_likelihoods),
        objectives=tuple(value + objective_offset for value in info.objectives),
        starts=tuple(value + objective_offset for value in info.starts),
    )

"""A network without its density conditionals, which come back as soft evidence on their hidden discrete variables.

A numeric density variable is removed, or becomes a root if a Gaussian needs its value. One with labels becomes a
uniform root. The density is then a weight for each state of one *selector*: the only hidden discrete variable of the
family, or an auxiliary variable whose state is the joint assignment of several. So the reduced network does not depend
on the observed values, and its backends can reuse their plans.
"""

import math
from collections.abc import Mapping

import numpy as np

import sepset as ss
from sepset import toolkit
from sepset.plugin import Options
from sepset_kernels.jit import Flags, Floats, Indices

type HiddenColumns = Mapping[int, tuple[int, ...]]
"""For each density conditional, the columns of its scopes that are discrete and that some member does not observe."""

_FLOAT_BYTES = 8.0
_TABLE_COPY_COUNT = 4  # the table of an auxiliary variable, its log, and those of a plan


class ReducedNetwork:
    """The reduced network for one choice of hidden columns.

    Attributes
    ----------
    solver : SubquerySolver
        The solver for the reduced network.
    indices : ndarray of shape (variable_count,)
        The index of each original variable in the reduced network, or -1 if it is removed.
    selectors : dict
        For each density conditional that has hidden columns, the reduced index of each member's selector.
    """

    def __init__(self, network: toolkit.DensityNetwork, hidden_columns: HiddenColumns, options: Options) -> None:
        self._network = network
        is_retained = _find_retained_variables(network)
        declarations = toolkit.replace_with_placeholders(network, network.is_density, is_retained)
        self.indices: Indices = np.where(is_retained, is_retained.cumsum() - 1, -1)
        self._retained_variables = np.flatnonzero(is_retained)
        self._auxiliary_indices: dict[tuple[int, ...], int] = {}
        self.selectors = {
            index: self._assign_selectors(network.scopes[index][:, columns])
            for index, columns in hidden_columns.items()
            if columns
        }
        model = ss.BayesianNetwork([*declarations, *self._build_auxiliary_conditionals()])
        self.solver = toolkit.SubquerySolver(model, options)

    def translate_evidence(
        self, evidence: toolkit.Evidence, selector_weights: list[tuple[Indices, Floats]]
    ) -> tuple[toolkit.Evidence, float]:
        """Return the evidence of the reduced network, and the log of the factor that its weights lack.

        `selector_weights` has pairs of selectors and of their log weights, with shape (selector_count, state_count).
        """
        domain = self.solver.model.domain
        retained_count = self._retained_variables.size
        reduced_evidence = toolkit.Evidence(domain)
        reduced_evidence.codes[:retained_count] = evidence.codes[self._retained_variables]
        log_offset = 0.0
        if reduced_evidence.values is not None:
            assert evidence.values is not None
            values = evidence.values[self._retained_variables]
            reduced_evidence.values[:retained_count] = values
            conditional_indices = self._network.arrays.conditional_indices[self._retained_variables]
            placeholder_values = values[self._network.is_density[conditional_indices] & ~np.isnan(values)]
            log_offset -= toolkit.compute_placeholder_log_densities(np.zeros(1, np.int64), placeholder_values).sum()
        if not selector_weights and evidence.log_weights is None:
            return reduced_evidence, log_offset

        # Only numeric variables are removed, so the states of the original variables keep their offsets.
        log_weights = np.zeros(domain.state_starts[-1])
        if evidence.log_weights is not None:
            log_weights[: evidence.log_weights.size] = evidence.log_weights
        for selectors, weights in selector_weights:
            np.add.at(log_weights, domain.state_starts[selectors, None] + np.arange(weights.shape[1]), weights)
        discrete_variables = np.flatnonzero(domain.sizes)
        starts = domain.state_starts[discrete_variables]
        sizes = domain.sizes[discrete_variables]
        codes = reduced_evidence.codes[discrete_variables]
        log_scales = np.where(codes >= 0, log_weights[starts + codes], np.maximum.reduceat(log_weights, starts))
        log_weights -= np.nan_to_num(log_scales, neginf=0).repeat(sizes)
        log_weights[(codes >= 0).repeat(sizes)] = 0
        reduced_evidence.log_weights = log_weights
        return reduced_evidence, log_offset + float(log_scales.sum())

    def _assign_selectors(self, scopes: Indices) -> Indices:
        if scopes.shape[1] == 1:
            return self.indices[scopes[:, 0]]
        auxiliary_indices = self._auxiliary_indices
        offsets = [auxiliary_indices.setdefault(tuple(scope), len(auxiliary_indices)) for scope in scopes.tolist()]
        return self._retained_variables.size + np.array(offsets, np.int64)

    def _build_auxiliary_conditionals(self) -> list[ss.CPT]:
        domain = self._network.model.domain
        prefix = "selector"
        while self._auxiliary_indices and any(str(name).startswith(prefix) for name in domain.variables):
            prefix = f"_{prefix}"
        conditionals = []
        for scope, offset in self._auxiliary_indices.items():
            state_count = math.prod(domain.sizes[list(scope)].tolist())
            parents = [domain.variables[variable] for variable in scope]
            conditionals.append(ss.CPT(f"{prefix} {offset}", range(state_count), np.eye(state_count), parents))
        return conditionals


def estimate_auxiliary_bytes(network: toolkit.DensityNetwork, hidden_columns: HiddenColumns) -> float:
    """Return the memory for the tables of the auxiliary variables, each of which is an identity matrix."""
    entry_count = 0.0
    for index, columns in hidden_columns.items():
        if len(columns) > 1:
            state_counts = network.model.domain.sizes[network.scopes[index][:, columns]]
            entry_count += np.square(state_counts.prod(axis=1, dtype=np.float64)).sum()
    return _TABLE_COPY_COUNT * _FLOAT_BYTES * entry_count


def _find_retained_variables(network: toolkit.DensityNetwork) -> Flags:
    """Return whether each variable is in the reduced network. A plate variable is retained or removed as a whole."""
    model = network.model
    is_retained: Flags = ~model.domain.is_numeric | ~network.is_density[network.arrays.conditional_indices]
    parents, children = network.edges
    is_retained[parents[~network.is_density[network.arrays.conditional_indices[children]]]] = True
    if not is_retained.any():  # a network needs a variable
        is_retained[0] = True
    if model.plate_layout is not None:
        for template, is_density in zip(model.plate_layout.templates, network.is_density, strict=True):
            if not is_density:  # even if other templates override it for every member
                for variable in (template.plate_variable, *(parent.plate_variable for parent in template.parents)):
                    is_retained[variable.start] = True
        for variable in model.plate_layout.domain.variables_by_name.values():
            is_retained[variable.start : variable.stop] = is_retained[variable.start : variable.stop].any()
    return is_retained

"""Models of the built-in classes that equal an array form, for backends that accept only one class."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from sepset.data.domain import Domain
from sepset.learning.expectation.counting import compute_start_offsets, concatenate_ranges
from sepset.models.array_form import ArrayForm
from sepset.models.base import Model
from sepset.models.bayesian import BayesianNetwork
from sepset.models.cpt import CPT
from sepset.models.markov import MarkovNetwork
from sepset.models.pairwise import PairwiseMRF
from sepset.utils.numerics import log_sum_exp
from sepset.utils.typing import Floats, Indices


class EquivalentModel(NamedTuple):
    """A model whose variables are the indices of an array form, and the map of its results back to that form."""

    model: Model
    entry_indices: Indices
    """For each entry of each factor of the form, its index in the concatenated tables of the model's factors."""
    log_offset: float
    """The number to add to the model's log Z under any row."""


def list_model_builders(form: ArrayForm) -> list[Callable[[Floats], EquivalentModel]]:
    """Return a function from log tables to a model, for each class that can represent the structure of `form`."""
    domain = Domain({variable: tuple(range(size)) for variable, size in enumerate(form.sizes.tolist())})
    builders = [partial(_build_markov_network, domain, form)]
    last_variables = form.scope_variables[form.scope_starts[1:] - 1]
    if form.factor_count and np.array_equal(form.children, last_variables):
        builders.append(partial(_build_bayesian_network, form))
    if np.isin(np.diff(form.scope_starts), (1, 2)).all() and form.sizes.min() == form.sizes.max():
        builders.append(partial(_build_pairwise_mrf, form))
    return list(builders)


def _build_markov_network(domain: Domain, form: ArrayForm, log_tables: Floats) -> EquivalentModel:
    form = form._replace(
        log_tables=log_tables, children=np.full(form.factor_count, -1), has_zeros=bool(np.isneginf(log_tables).any())
    )
    return EquivalentModel(MarkovNetwork.from_array_form(domain, form), np.arange(form.cell_starts()[-1]), 0.0)


def _build_bayesian_network(form: ArrayForm, log_tables: Floats) -> EquivalentModel:
    """Build a CPT from each factor. A variable that is no factor's child gets a uniform one, and is never missing."""
    form = form._replace(log_tables=log_tables)
    factor_by_child = {child: factor for factor, child in enumerate(form.children.tolist())}
    conditionals = []
    log_offset = 0.0
    for variable, size in enumerate(form.sizes.tolist()):
        factor = factor_by_child.get(variable)
        if factor is None:
            conditionals.append(CPT(variable, range(size), np.full(size, 1 / size)))
            log_offset += math.log(size)
            continue
        log_table = form.log_table(factor).reshape(-1, size)
        table = np.exp(log_table - log_sum_exp(log_table, axis=1)[:, None])
        conditionals.append(CPT(variable, range(size), table, form.scope(factor)[:-1].tolist()))
    model = BayesianNetwork(conditionals)
    cell_starts = model.arrays.cell_starts()
    entry_indices = concatenate_ranges(cell_starts[form.children], np.diff(cell_starts)[form.children])
    return EquivalentModel(model, entry_indices, log_offset)


def _build_pairwise_mrf(form: ArrayForm, log_tables: Floats) -> EquivalentModel:
    """Build an MRF, whose factors are one for each variable and then one for each edge."""
    variable_count = form.sizes.size
    state_count = int(form.sizes[0])
    is_pair = np.diff(form.scope_starts) == 2
    first_slots = form.scope_starts[:-1]
    first_variables = form.scope_variables[first_slots]
    unary_energy = np.zeros((variable_count, state_count))
    unary_tables = log_tables[form.table_starts[~is_pair, None] + np.arange(state_count)]
    np.subtract.at(unary_energy, first_variables[~is_pair], unary_tables)
    edges = form.scope_variables[first_slots[is_pair, None] + np.arange(2)]
    pair_tables = log_tables[form.table_starts[is_pair, None] + np.arange(state_count**2)]
    model = PairwiseMRF(unary_energy, edges, -pair_tables.reshape(-1, state_count, state_count))

    entry_counts = np.where(is_pair, state_count**2, state_count)
    pair_starts = unary_energy.size + compute_start_offsets(entry_counts * is_pair)
    table_starts = np.where(is_pair, pair_starts, first_variables * state_count)
    return EquivalentModel(model, concatenate_ranges(table_starts, entry_counts), 0.0)

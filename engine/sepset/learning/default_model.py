"""Construction of a model with uninformative parameters from a graph and a domain."""

import math
from collections.abc import Sequence

import numpy as np

from sepset.chain_graph import ChainGraph, Component
from sepset.data.domain import Domain
from sepset.errors import InvalidArgument, ModelError, TooCostly, Unsupported
from sepset.graphs.mixed_graph import MixedGraph
from sepset.learning.conditional_classes import ConditionalClasses, create_conditional
from sepset.models.base import Model
from sepset.models.bayesian import BayesianNetwork
from sepset.models.cpt import CPT
from sepset.models.factor import Factor
from sepset.models.gaussian import Gaussian
from sepset.models.markov import MarkovNetwork
from sepset.models.table_validation import MAX_TABULATED_ENTRIES
from sepset.utils.names import format_values
from sepset.utils.typing import Name


def build_default_model(
    domain: Domain, graph: MixedGraph, is_directed: bool, classes: ConditionalClasses | None = None
) -> Model:
    """Return a Bayesian network, a Markov network or a chain graph with uniform tables and standard normals.

    An undirected component has a factor on each of its variables and edges, including the directed edges into it.
    In a Bayesian network, the variables in `classes` get an unfitted conditional of that class.
    """
    parent_lists: list[list[int]] = [[] for _ in domain.variables]
    for parent, child in graph.directed_edges.tolist():
        parent_lists[child].append(parent)
    if is_directed and not len(graph.undirected_edges):
        return _build_network(domain, parent_lists, classes or {})
    if classes:
        raise InvalidArgument("conditionals= needs a directed graph, but the structure has undirected edges.")
    if domain.has_continuous:
        names = _get_names(domain, np.flatnonzero(domain.sizes == 0).tolist())
        raise Unsupported(
            f"Undirected edges need discrete variables, but {format_values(names)} are continuous. Discretize them."
        )
    states = dict(zip(domain.variables, domain.labels, strict=True))
    scopes = [[variable] for variable in range(len(domain))]
    scopes += graph.directed_edges.tolist() + graph.undirected_edges.tolist()
    if not len(graph.directed_edges):
        return MarkovNetwork([_build_uniform_factor(domain, scope) for scope in scopes], states)
    scopes_by_component: dict[int, list[list[int]]] = {}
    for scope in scopes:
        scopes_by_component.setdefault(graph.component_ids[scope[-1]], []).append(scope)
    conditionals: list[object] = []
    for component_scopes in scopes_by_component.values():
        members = [scope[0] for scope in component_scopes if len(scope) == 1]
        if len(members) == 1:
            conditionals.append(_build_conditional(domain, members[0], parent_lists[members[0]]))
        else:
            factors = [_build_uniform_factor(domain, scope) for scope in component_scopes]
            conditionals.append(Component(_get_names(domain, members), factors))
    return ChainGraph(conditionals, states)


def _build_network(domain: Domain, parent_lists: list[list[int]], classes: ConditionalClasses) -> BayesianNetwork:
    conditionals = []
    for child, (name, parents) in enumerate(zip(domain.variables, parent_lists, strict=True)):
        if name in classes:
            conditionals.append(
                create_conditional(classes[name], name, domain.labels[child], _get_names(domain, parents))
            )
        else:
            conditionals.append(_build_conditional(domain, child, parents))
    return BayesianNetwork(conditionals)


def _build_conditional(domain: Domain, child: int, parents: list[int]) -> CPT | Gaussian:
    """Return a uniform CPT for a discrete `child`, or a standard normal for a continuous one."""
    name = domain.variables[child]
    labels = domain.labels[child]
    shape = _compute_table_shape(domain, [*parents, child])
    continuous_parents = _get_names(domain, [parent for parent in parents if not domain.labels[parent]])
    if not labels:
        return Gaussian(name, _get_names(domain, parents), weights=[0.0] * len(continuous_parents))
    if continuous_parents:
        raise ModelError(
            f"{name!r} is discrete, so it cannot have the continuous parent {continuous_parents[0]!r}. "
            "If it is a measurement too, list it in continuous=. If not, reverse the edge, or give it a "
            "density conditional in conditionals=."
        )
    table = np.full((math.prod(shape[:-1]), len(labels)), 1 / len(labels))
    return CPT(name, labels, table, _get_names(domain, parents))


def _build_uniform_factor(domain: Domain, scope: list[int]) -> Factor:
    return Factor(_get_names(domain, scope), np.ones(_compute_table_shape(domain, scope)))


def _compute_table_shape(domain: Domain, scope: list[int]) -> list[int]:
    """Return the shape of the table over the discrete variables of `scope`, or raise `TooCostly`."""
    shape = [len(domain.labels[index]) for index in scope if domain.labels[index]]
    if math.prod(shape) > MAX_TABULATED_ENTRIES:
        raise TooCostly(
            f"The table of {format_values(_get_names(domain, scope))} would have {math.prod(shape):,} entries, "
            f"and the limit is {MAX_TABULATED_ENTRIES:,}. Remove edges, merge labels, or list measurements in "
            "continuous=."
        )
    return shape


def _get_names(domain: Domain, indices: Sequence[int]) -> list[Name]:
    return [domain.variables[index] for index in indices]

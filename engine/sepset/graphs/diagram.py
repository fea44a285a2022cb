"""Converting a graph, with its evidence and marginals, to the `Diagram` that `sepset.drawing` renders."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np

from sepset.data.domain import Domain
from sepset.drawing.diagram import Diagram, DiagramLimits, DiagramNode
from sepset.drawing.figure import Picture
from sepset.drawing.node_shapes import NodeRenderer
from sepset.drawing.node_summaries import PosteriorSummary, summarize_posterior
from sepset.drawing.protocols import NamedPosteriors
from sepset.drawing.svg import render_svg
from sepset.errors import EvidenceError, InvalidArgument
from sepset.graphs.mixed_graph import MixedGraph
from sepset.utils.typing import Indices, Name


def select_variables(domain: Domain, variables: Any, limits: DiagramLimits) -> Indices:
    """Return the sorted indices of `variables`, or of all variables if it is None."""
    indices = range(len(domain)) if variables is None else domain.get_indices(variables)
    if not indices:
        raise InvalidArgument("The list of variables is empty. Name at least one.")
    limits.check_size(len(indices))
    return np.sort(indices)


def build_graph_diagram(domain: Domain, graph: MixedGraph, selected_indices: Indices) -> Diagram:
    """Return the diagram of the subgraph that the variables at `selected_indices` induce."""
    directed_edges = _select_induced_edges(graph.directed_edges, selected_indices)
    undirected_edges = _select_induced_edges(graph.undirected_edges, selected_indices)
    grid_coordinates = None
    if len(domain.shape) == 2:
        grid_coordinates = np.array(np.unravel_index(selected_indices, domain.shape))
    nodes = _build_variable_nodes(domain, selected_indices)
    return Diagram(nodes, directed_edges, undirected_edges, grid_coordinates=grid_coordinates)


def build_factor_diagram(
    domain: Domain, scope_starts: Indices, scope_variables: Indices, selected_indices: Indices, limits: DiagramLimits
) -> Diagram:
    """Return the factor graph of the variables at `selected_indices`, and of the factors over only those."""
    arities = np.diff(scope_starts)
    factor_indices = np.arange(arities.size).repeat(arities)
    excluded_factors = factor_indices[~np.isin(scope_variables, selected_indices)]
    selected_factors = np.setdiff1d(factor_indices, excluded_factors)
    limits.check_size(selected_indices.size + selected_factors.size)
    is_selected_edge = np.isin(factor_indices, selected_factors)
    variable_endpoints = np.searchsorted(selected_indices, scope_variables[is_selected_edge])
    factor_endpoints = selected_indices.size + np.searchsorted(selected_factors, factor_indices[is_selected_edge])
    factor_nodes = [DiagramNode(f"factor {factor_index}", "factor") for factor_index in selected_factors.tolist()]
    nodes = _build_variable_nodes(domain, selected_indices) + factor_nodes
    return Diagram(nodes, np.empty((0, 2), np.int64), np.stack((variable_endpoints, factor_endpoints), axis=1))


def check_marginals(domain: Domain, marginals: Any) -> None:
    """Raise `EvidenceError` unless `marginals` is a result of `inference.marginals` for a model over `domain`."""
    if not hasattr(marginals, "domain") or not hasattr(marginals, "flat"):
        raise EvidenceError(f"marginals takes the result of inference.marginals, not a {type(marginals).__name__}.")
    first_name = next(iter(marginals))
    if first_name not in domain.name_matcher.exact_indices:
        raise EvidenceError(f"These marginals are of another model: this one has no {first_name!r}.")


def render_picture(
    domain: Domain,
    diagram: Diagram,
    observed_indices: Indices,
    marginals: NamedPosteriors | None = None,
    path: Iterable[Name] | None = None,
) -> Picture:
    """Render `diagram`, with the sorted `observed_indices` shaded, `marginals` as bars and `path` highlighted."""
    node_renderers = [NodeRenderer(node, _summarize_marginal(node, marginals)) for node in diagram.nodes]
    caption = "" if marginals is None else marginals.info.caption
    observed_fractions = _compute_observed_fractions(diagram, observed_indices)
    path_nodes = _find_path_nodes(domain, diagram, path)
    return Picture(render_svg(diagram, node_renderers, observed_fractions, path_nodes, caption))


def _select_induced_edges(edges: Indices, selected_indices: Indices) -> Indices:
    """Return the edges between selected variables, with endpoints that index the sorted `selected_indices`."""
    is_induced = np.isin(edges, selected_indices).all(axis=1)
    return np.searchsorted(selected_indices, edges[is_induced])


def _build_variable_nodes(domain: Domain, selected_indices: Indices) -> list[DiagramNode]:
    return [
        DiagramNode(domain.variables[index], "variable", range(index, index + 1), domain.labels[index])
        for index in selected_indices.tolist()
    ]


def _compute_observed_fractions(diagram: Diagram, observed_indices: Indices) -> list[float]:
    """Return the fraction of each node's variables that are observed."""
    index_ranges = [node.variable_indices for node in diagram.nodes]
    bounds = [(index_range.start, index_range.stop) for index_range in index_ranges]
    observed_counts = np.diff(np.searchsorted(observed_indices, bounds)).ravel().tolist()
    return [
        observed_count / max(len(index_range), 1)
        for observed_count, index_range in zip(observed_counts, index_ranges, strict=True)
    ]


def _summarize_marginal(node: DiagramNode, marginals: NamedPosteriors | None) -> PosteriorSummary | None:
    """Return the summary of the marginal to show in `node`, or None if `marginals` has none for it."""
    if (
        marginals is None
        or node.node_type != "variable"
        or node.name not in marginals.domain.name_matcher.exact_indices
    ):
        return None
    if marginals.domain.labels[marginals.domain.get_index(node.name)] != node.labels:
        raise EvidenceError(f"These marginals are of another model: {node.name!r} has other states there.")
    return summarize_posterior(marginals[node.name])


def _find_path_nodes(domain: Domain, diagram: Diagram, path: Iterable[Name] | None) -> list[int]:
    """Return the node indices along `path`. In a factor graph, a factor lies between consecutive variables."""
    if path is None:
        return []
    node_indices = {
        node.variable_indices.start: index for index, node in enumerate(diagram.nodes) if node.variable_indices
    }
    variable_indices = [domain.get_index(name) for name in path]
    for variable_index in variable_indices:
        if variable_index not in node_indices:
            name = domain.variables[variable_index]
            raise EvidenceError(f"The path passes {name!r}, which is not among the variables to draw.")
    variable_nodes = [node_indices[variable_index] for variable_index in variable_indices]
    edges = diagram.edges
    path_nodes = variable_nodes[:1]
    for source, target in pairwise(variable_nodes):
        source_neighbors = set(edges[:, ::-1][edges == source].tolist())
        target_neighbors = set(edges[:, ::-1][edges == target].tolist())
        common_neighbors = source_neighbors & target_neighbors
        common_factors = sorted(index for index in common_neighbors if diagram.nodes[index].node_type == "factor")
        if target not in source_neighbors and not common_factors:
            source_name = diagram.nodes[source].name
            target_name = diagram.nodes[target].name
            raise EvidenceError(f"The path goes from {source_name!r} to {target_name!r}, but no edge joins them.")
        path_nodes += [*common_factors[:1], target]
    return path_nodes

"""The queries that depend only on the graph, which models and `Structure` share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from sepset.data.domain import Domain
from sepset.drawing.diagram import DRAW_LIMITS, NOTEBOOK_PREVIEW_LIMITS, Diagram, DiagramLimits
from sepset.errors import EvidenceError, InvalidArgument, TooCostly
from sepset.graphs.cliques import find_maximal_cliques
from sepset.graphs.edge_lists import as_mixed_graph
from sepset.graphs.independence_results import ActivePath, Independence
from sepset.utils.typing import Indices, Name

if TYPE_CHECKING:
    import networkx as nx

    from sepset.drawing.figure import Picture
    from sepset.drawing.protocols import NamedPosteriors
    from sepset.graphs.mixed_graph import MixedGraph

type Variables = Name | Iterable[Name]
MAX_CLIQUE_COUNT = 5_000_000
"""The limit on a list of cliques, whose number can be exponential in that of the variables."""


class GraphQueryMixin(ABC):
    """Independence queries and drawing, for any object with a graph over named variables.

    Every parameter that takes variables accepts one name or an iterable of names.
    """

    domain: Domain

    @property
    @abstractmethod
    def graph(self) -> nx.Graph[Name]:
        """The structure, as a new networkx graph. In a chain graph, an undirected edge is two opposite edges."""

    @cached_property
    def mixed_graph(self) -> MixedGraph:
        """The graph as arrays over variable indices."""
        from sepset.graphs.mixed_graph import MixedGraph

        return MixedGraph.from_networkx(self.graph, self.domain.variables)

    def independent(self, first: Variables, second: Variables, given: Variables = ()) -> bool:
        """Test whether the graph implies that two sets of variables are conditionally independent.

        The criterion is d-separation in a directed graph, separation in an undirected one, and the
        Lauritzen-Wermuth-Frydenberg criterion in a chain graph.

        Parameters
        ----------
        first, second : name or iterable of names
            The two sets of variables.
        given : name or iterable of names, default ()
            The conditioning variables.

        Returns
        -------
        bool
            True if `given` separates the sets, so that they are independent for all parameter values.

        Raises
        ------
        EvidenceError
            If a name is not a variable, or if an argument is a mapping.

        Examples
        --------
        >>> import sepset as ss
        >>> student = ss.examples.student()
        >>> student.independent("D", "S"), student.independent("D", "S", given="L")
        (True, False)
        """
        return not self.mixed_graph.find_active_path(
            self._get_indices(first), self._get_indices(second), self._get_indices(given)
        )

    def active_path(self, first: Variables, second: Variables, given: Variables = ()) -> ActivePath | None:
        """Find a shortest path that shows why two sets of variables are not `independent`.

        Parameters
        ----------
        first, second : name or iterable of names
            The two sets of variables.
        given : name or iterable of names, default ()
            The conditioning variables.

        Returns
        -------
        ActivePath or None
            A list of names, whose attribute `steps` explains each interior variable. None if the sets are independent.

        Raises
        ------
        EvidenceError
            If a name is not a variable, or if an argument is a mapping.
        """
        from sepset.graphs.paths import explain_active_path

        observed_indices = self._get_indices(given)
        path = self.mixed_graph.find_active_path(self._get_indices(first), self._get_indices(second), observed_indices)
        if not path:
            return None
        return explain_active_path(self.mixed_graph, path, set(observed_indices), self.domain.variables)

    def markov_blanket(self, variables: Variables) -> set[Name]:
        """Find the smallest set that separates some variables from all others.

        Parameters
        ----------
        variables : name or iterable of names
            The variables to separate.

        Returns
        -------
        set
            The names of their neighbors in the moral graph.
        """
        from sepset.graphs.paths import find_markov_blanket

        blanket_indices = find_markov_blanket(self.mixed_graph, set(self._get_indices(variables)))
        return set(self._get_names(blanket_indices))

    def local_independencies(self, variables: Variables | None = None) -> list[Independence]:
        """List the statements of the local Markov property.

        Each variable is independent of its other non-descendants, given its parents and neighbors.

        Parameters
        ----------
        variables : name or iterable of names, optional
            The variables to list statements for. The default is all variables.

        Returns
        -------
        list of Independence
            A named tuple `(first, second, given)` for each variable that has such non-descendants.
        """
        from sepset.graphs.paths import find_local_independence

        indices = range(len(self.domain)) if variables is None else self._get_indices(variables)
        statements = []
        for index in indices:
            subject, non_descendants, boundary = find_local_independence(self.mixed_graph, index)
            if non_descendants:
                statements.append(Independence(*map(self._get_names, (subject, non_descendants, boundary))))
        return statements

    def minimal_separators(self, first: Variables, second: Variables) -> Iterator[set[Name]]:
        """Enumerate the sets that separate two sets of variables, and have no proper subset that does.

        Parameters
        ----------
        first, second : name or iterable of names
            The two sets of variables.

        Returns
        -------
        iterator of set
            The names in each minimal separator. There is none if the two sets are adjacent.
        """
        from sepset.graphs.paths import iter_minimal_separators

        sources = set(self._get_indices(first))
        targets = set(self._get_indices(second))
        separators = iter_minimal_separators(self.mixed_graph, sources, targets)
        return (set(self._get_names(separator)) for separator in separators)

    def moral_graph(self) -> nx.Graph[Name]:
        """Build the undirected graph that also joins the parents of each variable or chain component.

        Returns
        -------
        networkx.Graph
            A new graph whose nodes are the names of the variables.
        """
        moral_graph = self.mixed_graph.build_moral_graph()
        return moral_graph.to_networkx(self.domain.variables, directed=False)  # type: ignore[no-any-return]

    def cliques(self) -> list[set[Name]]:
        """List all cliques of the moral graph.

        Returns
        -------
        list of set
            The names in each clique, from the smallest clique to the largest.

        Raises
        ------
        TooCostly
            If there are more than 5,000,000 cliques.
        """
        import networkx as nx

        graph = self.moral_graph()
        # A clique of k variables contains 2**k cliques, so a large one exceeds the limit without any enumeration.
        dense_subgraph = graph.subgraph(name for name, degree in graph.degree if 2 ** (degree + 1) > MAX_CLIQUE_COUNT)
        if any(2 ** len(clique) > MAX_CLIQUE_COUNT for clique in find_maximal_cliques(dense_subgraph)):
            raise TooCostly(f"There are over {MAX_CLIQUE_COUNT:,} cliques. Use maximal_cliques.")
        return _collect_cliques(nx.enumerate_all_cliques(graph))

    def maximal_cliques(self) -> list[set[Name]]:
        """List the cliques of the moral graph that are contained in no other clique.

        Returns
        -------
        list of set
            The names in each maximal clique, sorted by the order of the variables.

        Raises
        ------
        TooCostly
            If there are more than 5,000,000 maximal cliques.
        """
        cliques = _collect_cliques(find_maximal_cliques(self.moral_graph()))
        indices = {name: index for index, name in enumerate(self.domain.variables)}
        return sorted(cliques, key=lambda clique: sorted(map(indices.__getitem__, clique)))

    def markov_equivalent(self, other: Any) -> bool:
        """Test whether another graph implies exactly the same independencies.

        Parameters
        ----------
        other : Model, Structure, networkx graph or list of directed edges
            A graph over the same variables.

        Returns
        -------
        bool
            True if the graphs are Markov equivalent.

        Raises
        ------
        ModelError
            If `other` has different variables, or is not a valid graph.
        """
        return self.mixed_graph.is_markov_equivalent(as_mixed_graph(other, self.domain))

    def draw(
        self,
        given: Mapping[Any, Any] | Variables | None = None,
        *,
        marginals: NamedPosteriors | None = None,
        path: Iterable[Name] | None = None,
        variables: Variables | None = None,
        factors: bool = False,
        unroll: bool = False,
    ) -> Picture:
        """Draw the graph as an SVG image.

        Parameters
        ----------
        given : mapping, name or iterable of names, optional
            The variables to shade as observed. A model also accepts evidence.
        marginals : Marginals, optional
            A result of `Inference.marginals`, which is shown as bars in the nodes.
        path : iterable of names, optional
            A path to highlight, such as a result of `active_path`.
        variables : name or iterable of names, optional
            The variables whose induced subgraph is drawn. The default is all variables.
        factors : bool, default False
            Whether to draw the factor graph.
        unroll : bool, default False
            Whether to draw each member of a plate, instead of plate notation.

        Returns
        -------
        Picture
            An image that a notebook displays, and whose method `save` writes an SVG file.

        Raises
        ------
        EvidenceError
            If `given`, `marginals` or `path` does not fit the graph.
        TooCostly
            If there are too many nodes or edges to draw.
        Unsupported
            If `variables` is empty, or if `factors` is true for a `Structure`.
        """
        from sepset.graphs.diagram import check_marginals, render_picture

        if marginals is not None:
            check_marginals(self.domain, marginals)
        diagram = self.build_diagram(variables, factors, unroll or path is not None)
        return render_picture(self.domain, diagram, self._find_observed_indices(given), marginals, path)

    def build_diagram(
        self,
        variables: Variables | None = None,
        factors: bool = False,
        unroll: bool = False,
        limits: DiagramLimits = DRAW_LIMITS,
    ) -> Diagram:
        """Build the nodes and edges that `draw` shows, without a layout.

        Parameters
        ----------
        variables : name or iterable of names, optional
            The variables whose induced subgraph is used. The default is all variables.
        factors : bool, default False
            Whether to build the factor graph.
        unroll : bool, default False
            Whether each member of a plate gets a node.
        limits : named tuple, optional
            The maximum numbers of nodes and edges. The default is the limits of `draw`.

        Returns
        -------
        Diagram
            The nodes, edges and plates.

        Raises
        ------
        TooCostly
            If the diagram exceeds `limits`.
        """
        from sepset.graphs.diagram import build_factor_diagram, build_graph_diagram, select_variables

        diagram = None
        if variables is None and not factors and not unroll:
            diagram = self._build_plate_diagram()
        if diagram is None:
            selected_indices = select_variables(self.domain, variables, limits)
            if factors:
                scope_starts, scope_variables = self._get_factor_scopes()
                diagram = build_factor_diagram(self.domain, scope_starts, scope_variables, selected_indices, limits)
            else:
                diagram = build_graph_diagram(self.domain, self.mixed_graph, selected_indices)
        limits.check_size(len(diagram.nodes), len(diagram.edges))
        return diagram

    def _repr_svg_(self) -> str | None:
        """Return the graph without annotations as SVG, or None if it is too large to draw quickly."""
        from sepset.graphs.diagram import render_picture

        try:
            return render_picture(
                self.domain, self.build_diagram(limits=NOTEBOOK_PREVIEW_LIMITS), np.empty(0, np.int64)
            ).svg
        except TooCostly:
            return None

    def _build_plate_diagram(self) -> Diagram | None:
        """Return the diagram in plate notation, or None if there are no plates."""
        return None

    def _get_factor_scopes(self) -> tuple[Indices, Indices]:
        """Return the start of each factor's scope, and the concatenated scopes."""
        raise InvalidArgument("A Structure has no factors to draw. Omit factors=True.")

    def _find_observed_indices(self, observations: Any) -> Indices:
        """Return the sorted indices of the variables in the argument `given` of `draw`."""
        return np.sort(self.domain.get_indices(() if observations is None else observations))

    def _get_indices(self, variables: Variables) -> tuple[int, ...]:
        if isinstance(variables, Mapping):
            raise EvidenceError(
                "Expected variables, but got a mapping. The graph needs no labels: pass list(evidence)."
            )
        return self.domain.get_indices(() if variables is None else variables, "the graph")

    def _get_names(self, indices: Iterable[int]) -> tuple[Name, ...]:
        """Return the names of the variables at `indices`, in the order of the domain."""
        return tuple(map(self.domain.variables.__getitem__, sorted(indices)))


def _collect_cliques(cliques: Iterable[Iterable[Name]]) -> list[set[Name]]:
    """Return `cliques` as a list of sets, or raise `TooCostly` once there are more than `MAX_CLIQUE_COUNT`."""
    clique_sets = list(map(set, islice(cliques, MAX_CLIQUE_COUNT + 1)))
    if len(clique_sets) > MAX_CLIQUE_COUNT:
        raise TooCostly(
            f"There are over {MAX_CLIQUE_COUNT:,} cliques. Iterate over them with networkx on moral_graph()."
        )
    return clique_sets

"""Skip-chain CRFs: the construction of skip edges, and inference in the sequences that have them."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from itertools import count, pairwise
from typing import Any, NamedTuple

import numpy as np

from sepset import queries
from sepset.crf.lattice import Lattice
from sepset.crf.sequences import SequenceBatch
from sepset.crf.skip_loopy_bp import SkipEdgeBP
from sepset.crf.token_columns import TokenColumns
from sepset.data.domain import IntegerDomain
from sepset.errors import EvidenceError, InvalidArgument, TooCostly
from sepset.inference.api import infer
from sepset.inference.delegation import delegate_query
from sepset.models.array_form import ArrayForm
from sepset.models.markov import MarkovNetwork
from sepset.runtime.options import Options
from sepset.runtime.resources import get_usable_memory
from sepset.utils.typing import Codes, Flags, Floats, Indices

_NO_EDGES = np.empty((0, 2), np.int64)
_MAX_EXACT_OPERATIONS = 1e9  # for each sequence: about a second
_EXACT_OPERATIONS_PER_TOKEN = 2e3  # so that length alone never exceeds the limit
_MAX_EXACT_BYTES = 1e9  # for each thread

KeyFunction = Callable[[Any], Hashable]
"""Returns a token's key, or None. The tokens of a sequence that share a key are mentions of that key."""


class DecodingResult(NamedTuple):
    """An array over the tokens, and the index of one token in each sequence whose values are estimates."""

    values: np.ndarray
    estimated_tokens: list[int]


def get_capitalized_key(token: Any) -> str | None:
    """Return the case-folded word if it is capitalized, or has several letters in a caseless script, or else None."""
    if isinstance(token, TokenColumns):
        token = token.word
    if not isinstance(token, str):
        raise EvidenceError(
            f"skip_edges=True needs tokens that are strings or TokenColumns, but got {token!r:.60}. "
            "For other tokens, pass a function of the token."
        )
    is_caseless = len(token) > 1 and token[0].isalpha() and token.upper() == token.lower()
    return token.casefold() if token[:1].isupper() or is_caseless else None


def resolve_key_function(skip_edges: Any) -> KeyFunction | None:
    """Return the key function that the `skip_edges` argument selects, or None for a linear chain."""
    if skip_edges is None or isinstance(skip_edges, bool | np.bool_):
        return get_capitalized_key if skip_edges else None
    if not callable(skip_edges):
        raise InvalidArgument(f"skip_edges must be True, False or a function of a token, but got {skip_edges!r}.")
    return skip_edges  # type: ignore[no-any-return]


def find_mentions(key_function: KeyFunction, batch: SequenceBatch) -> tuple[Indices, Flags]:
    """Return the indices of the tokens that have skip edges, grouped by sequence and key, and a mask of group starts.

    The mask has a final entry of True.
    """
    codes_by_key: defaultdict[Any, int] = defaultdict(count(1).__next__, {None: 0})
    code_iterator = (0 if key is False or key is np.False_ else codes_by_key[key] for key in map(key_function, batch))
    try:
        key_codes = np.fromiter(code_iterator, np.int64, batch.token_count)
    except TypeError:
        _require_hashable_keys(key_function, batch)
        raise
    token_indices = np.flatnonzero(key_codes)
    sequence_numbers = batch.sequence_starts.searchsorted(token_indices, "right")
    group_ids = key_codes[token_indices] + (len(codes_by_key) + 1) * sequence_numbers
    order = np.argsort(group_ids, kind="stable")
    is_group_start = np.diff(group_ids[order], prepend=-1, append=-1) != 0
    has_edge = ~(is_group_start[:-1] & is_group_start[1:])
    return token_indices[order][has_edge], np.append(is_group_start[:-1][has_edge], True)


def _require_hashable_keys(key_function: KeyFunction, batch: SequenceBatch) -> None:
    for index, key in enumerate(map(key_function, batch)):
        try:
            hash(key)
        except TypeError:
            raise InvalidArgument(
                f"For {batch.format_location(index)}, skip_edges returns {key!r:.60}, but must return a hashable key, "
                "such as a string or a tuple of strings, or None."
            ) from None


def build_skip_edges(key_function: KeyFunction | None, batch: SequenceBatch) -> Indices:
    """Return the (edges, 2) token indices that connect each mention to the next, sorted by their first token."""
    if key_function is None:
        return _NO_EDGES
    token_indices, is_group_start = find_mentions(key_function, batch)
    edges = np.column_stack([token_indices[:-1], token_indices[1:]])[~is_group_start[1:-1]]
    return edges[np.argsort(edges[:, 0])]


class SkipChain(NamedTuple):
    """A lattice with skip edges.

    Sentences without an edge use linear-chain inference. The other sentences of each sequence are solved together, by
    the junction tree if that is affordable, and otherwise by loopy belief propagation.
    """

    lattice: Lattice
    edges: Indices
    """(edge_count, 2)."""
    skip_weights: Floats
    """(label_count, label_count)."""
    sequence_bounds: list[int]

    @property
    def edge_multipliers(self) -> Floats:
        """Each edge's multiplier of `skip_weights`. The n parallel edges of a name with n tokens have 1 / n each."""
        differences = np.diff(self.edges, axis=0, prepend=-2)
        is_group_start = (differences != 1).any(axis=1) | self.lattice.is_sentence_start[self.edges].any(axis=1)
        group_ids = np.cumsum(is_group_start)
        return 1 / np.bincount(group_ids)[group_ids]  # type: ignore[no-any-return]

    def find_best_path(self) -> DecodingResult | None:
        """Return the codes of the most probable labels, or None if no path is possible."""
        codes = self.lattice.find_best_path()
        if codes is None:
            return None
        estimated_tokens = []
        for token_indices, subproblem in self._iterate_subproblems():
            solution = _solve_exactly(subproblem._build_model(), queries.MPE())
            if solution is None:
                codes[token_indices] = subproblem._create_bp_solver().find_best_path()
                estimated_tokens.append(int(token_indices[0]))
            else:
                codes[token_indices] = solution[0]
        return DecodingResult(codes, estimated_tokens)

    def compute_marginals(self) -> DecodingResult | None:
        """Return the (tokens, labels) probabilities, or None if no path is possible."""
        probabilities = self.lattice.compute_marginals()
        if probabilities is None:
            return None
        estimated_tokens = []
        for token_indices, subproblem in self._iterate_subproblems():
            solution = _solve_exactly(subproblem._build_model(), queries.Marginals())
            if solution is None:
                probabilities[token_indices] = subproblem._create_bp_solver().estimate_marginals()
                estimated_tokens.append(int(token_indices[0]))
            else:
                probabilities[token_indices] = solution.reshape(token_indices.size, -1)
        return DecodingResult(probabilities, estimated_tokens)

    def compute_log_probability_terms(self, path: Codes) -> DecodingResult:
        """Return each token's term of the log probability of `path`. It is exact unless that is `TooCostly`."""
        log_normalizers = self.lattice.compute_log_partition_terms()
        scores = self.lattice.compute_score_terms(path)
        if len(self.edges):
            scores[self.edges[:, 0]] += self.edge_multipliers * self.skip_weights[*path[self.edges].T]
        estimated_tokens = []
        for token_indices, subproblem in self._iterate_subproblems():
            try:
                log_partition = float(infer(subproblem._build_model()).log_partition())
            except TooCostly:
                log_partition = subproblem._create_bp_solver().estimate_log_partition()
                estimated_tokens.append(int(token_indices[0]))
            log_normalizers[token_indices] = log_partition / token_indices.size
        return DecodingResult(scores - log_normalizers, estimated_tokens)

    def to_array_form(self) -> ArrayForm:
        """Return the factors of the chain and of the skip edges."""
        return self.lattice.to_array_form(self.edges, self.edge_multipliers, self.skip_weights)

    def _build_model(self) -> MarkovNetwork:
        domain = IntegerDomain((len(self.lattice.scores),), len(self.skip_weights))
        return MarkovNetwork.from_array_form(domain, self.to_array_form())

    def _create_bp_solver(self) -> SkipEdgeBP:
        return SkipEdgeBP(self.lattice, self.edges, self.edge_multipliers, self.skip_weights)

    def _iterate_subproblems(self) -> Iterator[tuple[Indices, SkipChain]]:
        """For each sequence with edges, yield the token indices of the sentences that have an edge, and their chain."""
        if not len(self.edges):
            return
        sentence_ids = self.lattice.is_sentence_start[:-1].cumsum()
        connected_tokens = np.flatnonzero(np.isin(sentence_ids, sentence_ids[self.edges]))
        token_ranges = pairwise(connected_tokens.searchsorted(self.sequence_bounds))
        edge_ranges = pairwise(self.edges[:, 0].searchsorted(self.sequence_bounds))
        for (token_start, token_stop), (edge_start, edge_stop) in zip(token_ranges, edge_ranges, strict=True):
            token_indices = connected_tokens[token_start:token_stop]
            if token_indices.size:
                lattice = self.lattice.select_tokens(token_indices)
                edges = token_indices.searchsorted(self.edges[edge_start:edge_stop])
                yield token_indices, SkipChain(lattice, edges, self.skip_weights, [0, token_indices.size])


def _solve_exactly(model: MarkovNetwork, query: queries.Query[Any]) -> Any:
    """Return the junction-tree result, or None if its cost exceeds the operation limit."""
    query.check(model)
    max_operations = _MAX_EXACT_OPERATIONS + _EXACT_OPERATIONS_PER_TOKEN * len(model.domain)
    options = Options({"seed": 0, "threads": 1, "memory_limit": min(_MAX_EXACT_BYTES, get_usable_memory() / 2)})
    try:
        return delegate_query(model, "junction-tree", query, options, max_operations=max_operations).value
    except TooCostly:
        return None

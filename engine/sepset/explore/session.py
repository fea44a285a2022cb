"""The stateless queries of the explorer page, as JSON data. Variables and states are identified by index."""

import contextlib
import threading
import time
import warnings
from collections.abc import Sized
from typing import Any

import numpy as np

from sepset.drawing.node_shapes import NodeRenderer
from sepset.drawing.node_summaries import PosteriorSummary, summarize_posterior
from sepset.drawing.svg import render_svg
from sepset.errors import EvidenceError, ImpossibleEvidence, TooCostly
from sepset.graphs.independence_results import ActivePath
from sepset.inference.api import infer
from sepset.models.base import Model
from sepset.results import Marginals
from sepset.utils.formatting import escape_control_characters
from sepset.utils.typing import Name


class ExplorerSession:
    """Answers queries on one model: exactly if that fits `time_limit`, and otherwise approximately in that time."""

    def __init__(self, model: Model, title: str, time_limit: float) -> None:
        self._model = model
        self._time_limit = time_limit
        self._lock = threading.Lock()
        self._exact_inference = infer(model, time_limit=time_limit)
        self._approximate_inference = infer(model, approximate=True, time_limit=time_limit, seed=0)
        diagram = model.build_diagram(unroll=True)
        renderers = [NodeRenderer(node, PosteriorSummary()) for node in diagram.nodes]
        self.model_description = {
            "title": escape_control_characters(title),
            "svg": render_svg(diagram, renderers, [0] * len(diagram.nodes)),
            "variables": [
                {
                    "name": escape_control_characters(node.name),
                    "states": list(map(escape_control_characters, node.labels)),
                }
                for node in diagram.nodes
            ],
            "directedEdges": diagram.directed_edges.tolist(),
            "undirectedEdges": diagram.undirected_edges.tolist(),
        }

    def query_posteriors(self, observations: Any) -> dict[str, Any]:
        """Return a summary of each posterior, or the conflicting variables if the evidence is impossible.

        `observations` is a list of pairs: a variable index, and a state index or a continuous value.
        """
        evidence = self._parse_evidence(observations)
        with self._lock:
            try:
                marginals = self._compute_marginals(evidence)
            except ImpossibleEvidence:
                return {"conflict": self._model.domain.get_indices(self._find_conflict(evidence))}
        summaries = [summarize_posterior(posterior)._asdict() for posterior in marginals.values()]
        return {"summaries": summaries, "exact": marginals.info.exact, "accuracy": marginals.info.describe_accuracy()}

    def query_separation(self, variable_indices: Any) -> dict[str, Any]:
        """Return an active path between the first two variables given the others, or an empty path if there is none."""
        if not isinstance(variable_indices, list) or len(variable_indices) < 2:
            raise EvidenceError("Expected a list of two variables, followed by the observed ones.")
        variables = self._model.variables
        source, target, *observed_names = (variables[_validate_index(index, variables)] for index in variable_indices)
        path = self._model.active_path(source, target, observed_names)
        if path is None:
            return {"path": []}
        path_indices = list(map(self._model.domain.get_index, path))
        text = self._model.mixed_graph.format_path(path_indices, list(map(escape_control_characters, path)), "—→←")
        return {"path": path_indices, "text": text, "reasons": _explain_path(path)}

    def _parse_evidence(self, observations: Any) -> dict[Name, Any]:
        if not isinstance(observations, list) or not all(
            isinstance(observation, list) and len(observation) == 2 for observation in observations
        ):
            raise EvidenceError("Expected a list of pairs: a variable index, and a state index or a number.")
        domain = self._model.domain
        evidence: dict[Name, Any] = {}
        for index, value in observations:
            labels = domain.labels[_validate_index(index, domain.variables)]
            name = domain.variables[index]
            if labels:
                evidence[name] = labels[_validate_index(value, labels)]
            else:
                evidence[name] = domain.parse_continuous_value(index, value)
        return evidence

    def _compute_marginals(self, evidence: dict[Name, Any]) -> Marginals:
        try:
            return self._exact_inference.marginals(evidence)
        except TooCostly:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The estimate of .* has not converged")  # the page reports it
                return self._approximate_inference.marginals(evidence)

    def _find_conflict(self, evidence: dict[Name, Any]) -> list[Name]:
        """Return a subset of the observations that is still impossible, and minimal if the time limit allows."""
        deadline = np.inf
        for removed_name in list(evidence):
            reduced_evidence = {name: value for name, value in evidence.items() if name != removed_name}
            with contextlib.suppress(TooCostly):
                if time.monotonic() < deadline and self._exact_inference.log_evidence(reduced_evidence) == -np.inf:
                    evidence = reduced_evidence
            deadline = min(deadline, time.monotonic() + self._time_limit)  # starts after any kernel compilation
        return list(evidence)


def _explain_path(path: ActivePath) -> list[str]:
    """Return sentences that explain why `path` is active."""
    colliders = [step for step in path.steps if step.opened_by is not None]
    reasons = [
        escape_control_characters(f"The v-structure at {step.variable} is open, since {step.reason}.")
        for step in colliders
    ]
    if len(colliders) < len(path.steps):
        subject = "No other variable" if colliders else "No variable"
        reasons.append(f"{subject} on the path is observed.")
    return reasons


def _validate_index(value: Any, sequence: Sized) -> int:
    if type(value) is not int or not 0 <= value < len(sequence):
        raise EvidenceError(f"Expected an index from 0 to {len(sequence) - 1}, but got {value!r}.")
    return value

"""A test model with its sets of evidence, its queries and its reference results."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from sepset import queries
from sepset.data.evidence import Evidence, Likelihood, OneOf
from sepset.errors import InvalidArgument
from sepset.inference.api import infer
from sepset.models.base import Model
from sepset.testing.references import DiscreteReference, Reference, create_reference
from sepset.testing.scenarios import SAMPLE_DRAW_COUNT, generate_frame_queries, generate_single_queries
from sepset.utils.typing import Name

type Observations = dict[Name, Any]
type CustomModels = Iterable[Model | tuple[Model, Mapping[Name, Any]]]

CUSTOM_GROUP = "custom-models"
_MAX_EVIDENCE_ATTEMPTS = 20


@dataclass(eq=False)
class Case:
    """A model on which a plugin is checked.

    Attributes
    ----------
    name, group : str
        The name of the model, and that of the check which covers it.
    source : str
        A Python expression for the model.
    build_model : callable
        A function that returns the model. In the catalog it returns a new copy, which a plugin may corrupt.
    seed : int
        The seed of the evidence.
    fixed_evidence : list of dict, optional
        The sets of evidence, if they are not drawn at random.
    """

    name: str
    group: str
    source: str
    build_model: Callable[[], Model]
    seed: int
    fixed_evidence: list[Observations] | None = None
    _queries_by_evidence_index: dict[int, list[queries.Query[Any]]] = field(default_factory=dict)

    @cached_property
    def model(self) -> Model:
        """The copy of the model that no plugin receives."""
        return self.build_model()

    @cached_property
    def reference(self) -> Reference:
        """The source of the exact results."""
        return create_reference(self.model)

    @cached_property
    def evidence_sets(self) -> list[Observations]:
        """Evidence of every type, other labels for the same variables, and no evidence, in a rotating order."""
        if self.fixed_evidence is not None:
            return self.fixed_evidence
        rng = np.random.default_rng(self.seed)
        if isinstance(self.reference, DiscreteReference):
            evidence_sets = [*_draw_possible_evidence(self.reference, rng), {}]
        else:
            evidence_sets = [*_draw_continuous_evidence(self.reference.model, rng), {}]
        shift = self.seed % len(evidence_sets)
        return evidence_sets[shift:] + evidence_sets[:shift]

    def list_queries(self, evidence_index: int) -> list[queries.Query[Any]]:
        """Return the queries for one set of evidence. Those of the first set include the queries about a frame."""
        if evidence_index not in self._queries_by_evidence_index:
            model = self.model
            evidence = self.evidence_sets[evidence_index]
            generate = _list_continuous_queries if model.continuous else generate_single_queries
            case_queries = list(generate(model, evidence))
            if evidence_index == 0 and not model.continuous:
                case_queries += generate_frame_queries(model, max(self.evidence_sets, key=len))
            self._queries_by_evidence_index[evidence_index] = case_queries
        return self._queries_by_evidence_index[evidence_index]


def build_custom_cases(models: CustomModels) -> list[Case]:
    """Validate the argument `models`, and return a case for each of its elements."""
    if not isinstance(models, Iterable) or isinstance(models, str | Mapping):
        raise InvalidArgument(f"models must be a list of models, but got {models!r}. Write models=[model].")
    return [_build_custom_case(index, element) for index, element in enumerate(models)]


def _build_custom_case(index: int, element: Any) -> Case:
    name = f"models[{index}]"
    has_evidence = isinstance(element, tuple) and len(element) == 2 and isinstance(element[1], Mapping)
    model = element[0] if has_evidence else element
    if not isinstance(model, Model):
        raise InvalidArgument(f"{name} must be a model, or a pair of a model and evidence, but got {element!r}.")
    if not has_evidence:
        return Case(name, CUSTOM_GROUP, name, lambda: model, index)
    Evidence(model.domain, element[1])  # raises EvidenceError before any plugin runs
    return Case(name, CUSTOM_GROUP, f"{name}[0]", lambda: model, index, [dict(element[1])])


def _draw_possible_evidence(reference: DiscreteReference, rng: np.random.Generator) -> list[Observations]:
    """Return a set of soft and hard evidence, and one of hard evidence. Each is omitted if no draw is possible."""
    states = reference.model.states
    names = [name for name, labels in states.items() if len(labels) > 1]
    names = [names[index] for index in rng.permutation(len(names))]
    hard_names = names[: (len(names) + 3) // 5]

    def draw_evidence(is_soft: bool) -> Observations:
        evidence = {name: states[name][rng.integers(len(states[name]))] for name in hard_names}
        if is_soft:
            for name in names[len(hard_names) :][:2]:
                evidence[name] = _draw_likelihood(len(states[name]), rng)
            for name in [name for name in names[len(hard_names) + 2 :] if len(states[name]) > 2][:1]:
                evidence[name] = OneOf(states[name][1:])
        return evidence

    evidence_sets = []
    for is_soft in (True, False):
        for _ in range(_MAX_EVIDENCE_ATTEMPTS):
            evidence = draw_evidence(is_soft)
            if evidence and reference.is_possible(evidence):
                evidence_sets.append(evidence)
                break
    return evidence_sets


def _draw_likelihood(state_count: int, rng: np.random.Generator) -> Likelihood:
    """Return weights that differ enough to matter, and are not normalized."""
    return Likelihood(rng.permutation(np.resize([0.3, 2.4, 1.1], state_count)).tolist())


def _draw_continuous_evidence(model: Model, rng: np.random.Generator) -> list[Observations]:
    """Return two sets of typical continuous values, with soft and with hard evidence on a discrete variable."""
    rows = infer(model).sample(2, seed=int(rng.integers(2**31))).to_dict("records")
    names = list(model.continuous[1::3] + model.continuous[2:3])
    first_evidence = {name: rows[0][name] for name in names}
    for name in list(model.states)[-1:]:
        first_evidence[name] = _draw_likelihood(len(model.states[name]), rng)
    second_evidence = {name: rows[1][name] for name in [*names, *list(model.states)[:1]]}
    return [evidence for evidence in (first_evidence, second_evidence) if evidence]


def _list_continuous_queries(model: Model, evidence: Observations) -> list[queries.Query[Any]]:
    return [
        queries.Marginals(evidence),
        queries.Joint(list(model.continuous), evidence),
        queries.LogPartition(evidence),
        queries.Sample(SAMPLE_DRAW_COUNT, evidence, seed=0),
    ]

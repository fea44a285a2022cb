"""Extraction of groups of connected components as models, and combination of their independent answers."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import sepset as ss
from sepset import toolkit
from sepset.plugin import Answer
from sepset_kernels.jit import Flags, Floats, Indices

_QUERIES_WITHOUT_TARGETS = (ss.queries.LogPartition, ss.queries.ExpectedCounts)


class Submodel(NamedTuple):
    """A group of components as a model, with the query restricted to it. The arrays index the full model."""

    model: ss.Model
    query: Any
    factors: Indices
    free_variables: Indices
    targets: Indices
    """The targets in this submodel, in the order of `query.targets`."""


class ComponentPartition:
    """The components of the free variables under the evidence, and a last one for the fixed variables and factors."""

    def __init__(self, model: ss.Model, graph: toolkit.FactorGraph, query: Any) -> None:
        self.model = model
        self.query = query
        self._graph = graph
        form = model.arrays
        fixed_component = graph.component_count
        free_components = toolkit.label_components(graph.arrays)
        self._variable_components = np.full(form.sizes.size, fixed_component)
        self._variable_components[graph.free_variables] = free_components
        self._slot_factors = np.repeat(np.arange(form.factor_count), np.diff(form.scope_starts))
        self._factor_components = np.full(form.factor_count, fixed_component)
        np.minimum.at(self._factor_components, self._slot_factors, self._variable_components[form.scope_variables])
        self.component_sizes = np.bincount(free_components, minlength=fixed_component + 1)
        self.targets = np.array(query.targets, np.int64) if query.targets else np.arange(form.sizes.size)
        self.is_relevant = np.zeros(fixed_component + 1, np.bool_)
        self.is_relevant[self._variable_components[self.targets]] = True
        if isinstance(query, _QUERIES_WITHOUT_TARGETS):
            self.is_relevant[self._factor_components] = True

    def extract_submodel(self, components: Indices, seed: int) -> Submodel:
        """Return the model of the components' factors, in which the fixed variables are observed."""
        form = self.model.arrays
        is_member = np.isin(self._variable_components, components)
        has_factor = np.isin(self._factor_components, components) & self._graph.factor_mask
        scope_variables = form.scope_variables[has_factor[self._slot_factors]]
        has_variable = is_member.copy()
        has_variable[scope_variables] = True
        has_variable[0] |= not has_variable.any()  # a model needs a variable
        new_indices = np.cumsum(has_variable) - 1
        sizes = form.sizes[has_variable]
        subform = form._replace(
            sizes=sizes,
            scope_starts=np.append(0, np.diff(form.scope_starts)[has_factor].cumsum()),
            scope_variables=new_indices[scope_variables],
            table_starts=form.table_starts[has_factor],
            multipliers=form.multipliers[has_factor],
            children=np.full(np.count_nonzero(has_factor), -1),
            state_count=int(sizes.sum()),
        )
        subdomain = self.model.domain.select_variables(np.flatnonzero(has_variable).tolist())
        model = ss.MarkovNetwork.from_array_form(subdomain, subform)
        targets = self.targets[is_member[self.targets]]
        query = self.query.replace(evidence=self._restrict_evidence(model, has_variable, is_member))
        if not isinstance(query, _QUERIES_WITHOUT_TARGETS):
            query.targets = tuple(new_indices[targets].tolist())
        if isinstance(query, ss.queries.Sample):
            query.seed = seed
        free_variables = self._graph.free_variables[is_member[self._graph.free_variables]]
        return Submodel(model, query, np.flatnonzero(has_factor), free_variables, targets)

    def _restrict_evidence(self, model: ss.Model, has_variable: Flags, is_member: Flags) -> toolkit.Evidence:
        """Return a submodel's evidence. A fixed variable can occur in several, but only one has its soft evidence."""
        graph = self._graph
        codes = graph.to_model_codes(np.zeros(len(graph), np.int32)).astype(np.int32)
        codes[graph.free_variables[is_member[graph.free_variables]]] = -1
        evidence = toolkit.Evidence(model.domain)
        evidence.codes[:] = codes[has_variable]
        if graph.evidence.log_weights is not None:
            sizes = self.model.arrays.sizes
            log_weights = np.where(is_member.repeat(sizes), graph.evidence.log_weights, 0)
            evidence.log_weights = log_weights[has_variable.repeat(sizes)]
        return evidence


type _SubmodelAnswers = Sequence[tuple[Submodel, Answer]]


def combine_answers(partition: ComponentPartition, answers: _SubmodelAnswers) -> Answer:
    """Return the answer to the partition's query, from those of its submodels."""
    query = partition.query
    subanswers = [answer for _, answer in answers]
    combined_answer = Answer(
        None,
        converged=all(answer.converged for answer in subanswers),
        backend=", ".join(sorted({str(answer.backend) for answer in subanswers})),
        exact=all(answer.exact for answer in subanswers),
        ess=min((answer.ess for answer in subanswers if answer.ess is not None), default=None),
        rhat=max((answer.rhat for answer in subanswers if answer.rhat is not None), default=None),
    )
    if isinstance(query, ss.queries.Sample):
        return combined_answer._replace(value=_combine_draws(answers))
    value: Any
    stderr: Any
    if isinstance(query, ss.queries.LogPartition):
        value, stderr = _combine_log_partitions(subanswers)
        lower_bound = _sum_bounds([answer.value if answer.exact else answer.lower for answer in subanswers])
        upper_bound = _sum_bounds([answer.value if answer.exact else answer.upper for answer in subanswers])
        combined_answer = combined_answer._replace(lower=lower_bound, upper=upper_bound)
    elif isinstance(query, ss.queries.Joint):
        value, stderr = _combine_joints(partition, answers)
    elif isinstance(query, ss.queries.ExpectedCounts):
        value, stderr = _combine_counts(partition, answers)
    else:
        value, stderr = _combine_marginals(partition, answers)
    has_stderr = not combined_answer.exact and all(answer.exact or answer.stderr is not None for answer in subanswers)
    return combined_answer._replace(value=value, stderr=stderr if has_stderr else None)


def _get_stderr(answer: Answer) -> Any:
    return 0.0 if answer.stderr is None else answer.stderr


def _sum_bounds(bounds: list[Any]) -> float | None:
    return None if None in bounds else math.fsum(bounds)


def _combine_log_partitions(subanswers: Sequence[Answer]) -> tuple[float, float]:
    """Return the sum of the independent estimates of log Z, and its standard error."""
    log_partition = math.fsum(answer.value for answer in subanswers)
    return log_partition, math.hypot(*map(_get_stderr, subanswers))


def _combine_draws(answers: _SubmodelAnswers) -> dict[int, Any]:
    rows = {}
    for submodel, answer in answers:
        for target, subtarget in zip(submodel.targets.tolist(), submodel.query.targets, strict=True):
            rows[target] = answer.value[subtarget]
    return rows


def _combine_marginals(partition: ComponentPartition, answers: _SubmodelAnswers) -> tuple[Floats, Floats]:
    starts = partition.model.domain.state_starts
    probabilities = np.empty(starts[-1])
    stderr = np.empty(starts[-1])
    for submodel, answer in answers:
        indices = _list_entries(starts, submodel.targets)
        probabilities[indices] = answer.value
        stderr[indices] = _get_stderr(answer)
    indices = _list_entries(starts, partition.targets)
    return probabilities[indices], stderr[indices]


def _combine_counts(partition: ComponentPartition, answers: _SubmodelAnswers) -> tuple[tuple[Floats, float], Floats]:
    starts = partition.model.arrays.cell_starts()
    counts = np.empty(starts[-1])
    stderr = np.empty(starts[-1])
    for submodel, answer in answers:
        indices = _list_entries(starts, submodel.factors)
        counts[indices] = answer.value[0]
        stderr[indices] = _get_stderr(answer)
    log_partition = math.fsum(answer.value[1] for _, answer in answers)
    return (counts, log_partition), stderr


def _combine_joints(partition: ComponentPartition, answers: _SubmodelAnswers) -> tuple[Floats, Floats]:
    """Return the outer product of the independent joints, and its standard errors to first order."""
    joint = np.ones(1)
    variance = np.zeros(1)
    for _, answer in answers:
        probabilities = np.ravel(answer.value)
        submodel_variance = np.broadcast_to(np.square(_get_stderr(answer)), probabilities.shape)
        variance = (np.outer(variance, probabilities**2) + np.outer(joint**2, submodel_variance)).ravel()
        joint = np.outer(joint, probabilities).ravel()
    variables = np.concatenate([submodel.targets for submodel, _ in answers])
    shape = partition.model.domain.sizes[variables]
    axes = [variables.tolist().index(target) for target in partition.targets.tolist()]
    joint = joint.reshape(shape).transpose(axes)
    stderr = np.sqrt(variance).reshape(shape).transpose(axes)
    return joint.ravel(), stderr.ravel()


def _list_entries(starts: Indices, segments: Indices) -> Indices:
    """Return the concatenated ranges `starts[segment] : starts[segment + 1]`."""
    lengths = starts[segments + 1] - starts[segments]
    offsets: Indices = np.repeat(starts[segments] - lengths.cumsum() + lengths, lengths)
    return offsets + np.arange(offsets.size)

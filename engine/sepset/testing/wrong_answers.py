"""The check that the accepted cases can tell a right answer from plausible wrong ones.

Each wrong answer is the exact answer to an altered problem. A result rules it out if the result matches the reference,
but would not match the altered problem.
"""

from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from sepset import queries
from sepset.data.evidence import Evidence, Likelihood
from sepset.models.base import Model
from sepset.models.bayesian import BayesianNetwork
from sepset.models.factor import Factor
from sepset.models.gaussian import Gaussian
from sepset.models.markov import MarkovNetwork
from sepset.testing.backend_session import BackendSession, Trial
from sepset.testing.cases import Case, Observations
from sepset.testing.comparisons import list_log_factors
from sepset.testing.references import Reference, create_reference
from sepset.utils.typing import Floats

type _LogFactors = list[tuple[list[int], Floats]]

_MIN_CASE_COUNT = 3
_MIN_DIFFERENCE = 0.05
"""The difference in a probability or a log weight from which a wrong answer counts as distinct from the right one."""
_QUERY_TYPES = (
    queries.Marginals,
    queries.Joint,
    queries.LogPartition,
    queries.MPE,
    queries.Top,
    queries.MarginalMAP,
    queries.Sample,
    queries.ExpectedCounts,
)


def _keep_tables(log_factors: _LogFactors) -> list[Floats]:
    return [log_table for _, log_table in log_factors]


def _ignore_all_tables(log_factors: _LogFactors) -> list[Floats]:
    return [np.zeros_like(log_table) for _, log_table in log_factors]


def _ignore_unary_tables(log_factors: _LogFactors) -> list[Floats]:
    return [np.zeros_like(log_table) if len(scope) == 1 else log_table for scope, log_table in log_factors]


def _ignore_interactions(log_factors: _LogFactors) -> list[Floats]:
    return [np.zeros_like(log_table) if len(scope) > 1 else log_table for scope, log_table in log_factors]


def _ignore_loop_closing_tables(log_factors: _LogFactors) -> list[Floats]:
    components: dict[int, frozenset[int]] = {}
    log_tables = []
    for scope, log_table in log_factors:
        joined_components = {components.get(index, frozenset([index])) for index in scope}
        if len(joined_components) < len(scope):
            log_tables.append(np.zeros_like(log_table))
        else:
            component = frozenset[int]().union(*joined_components)
            components.update(dict.fromkeys(component, component))
            log_tables.append(log_table)
    return log_tables


def _transpose_tables(log_factors: _LogFactors) -> list[Floats]:
    return [log_table.T.reshape(log_table.shape) for _, log_table in log_factors]


class _WrongAnswer(NamedTuple):
    """An alteration of a problem."""

    description: str
    alter_tables: Callable[[_LogFactors], list[Floats]] = _keep_tables
    keeps_hard_evidence: bool = True
    keeps_soft_evidence: bool = True


_IGNORED_PARAMETERS = _WrongAnswer("ignoring all parameters", _ignore_all_tables)
_WRONG_ANSWERS = (
    _IGNORED_PARAMETERS,
    _WrongAnswer("ignoring unary factors", _ignore_unary_tables),
    _WrongAnswer("ignoring interactions", _ignore_interactions),
    _WrongAnswer("dropping loop-closing factors", _ignore_loop_closing_tables),
    _WrongAnswer("transposing tables", _transpose_tables),
    _WrongAnswer("ignoring hard evidence", keeps_hard_evidence=False),
    _WrongAnswer("ignoring soft evidence", keeps_soft_evidence=False),
)


def check_cases_are_informative(session: BackendSession) -> None:
    """Fail if the results rule out too little, so that a defective backend would pass all other checks too."""
    distinct_counts: Counter[_WrongAnswer] = Counter()
    excluded_counts: Counter[_WrongAnswer] = Counter()
    for case in session.cases:
        open_answers = [answer for answer in _WRONG_ANSWERS if excluded_counts[answer] < _MIN_CASE_COUNT]
        if not open_answers:
            break
        trials = session.run_case(case)
        if any(trial.error for trial in trials):
            return  # the check of that case reports a more specific failure
        trials_by_evidence: dict[int, list[Trial]] = {}
        for trial in trials:
            if trial.has_result and isinstance(trial.query, _QUERY_TYPES):
                trials_by_evidence.setdefault(id(trial.query.evidence), []).append(trial)
        for evidence_trials in trials_by_evidence.values():
            for wrong_answer in open_answers:
                is_distinct, is_excluded = _compare_with_wrong_answer(evidence_trials, wrong_answer)
                distinct_counts[wrong_answer] += is_distinct
                excluded_counts[wrong_answer] += is_excluded

    excluded = [answer.description for answer in _WRONG_ANSWERS if excluded_counts[answer]]
    untested = [answer.description for answer in _WRONG_ANSWERS if not excluded_counts[answer]]
    session.report.notes.append(f"The results rule out: {', '.join(excluded) or 'nothing'}.")
    if untested:
        session.report.notes.append(f"No accepted case rules out: {', '.join(untested)}.")
    for answer in _WRONG_ANSWERS:
        if distinct_counts[answer] >= _MIN_CASE_COUNT and not excluded_counts[answer]:
            raise AssertionError(
                f"{answer.description} changes the answer in {distinct_counts[answer]} accepted cases, but no result "
                "is accurate enough to rule that out. Pass options with which the estimates converge, such as "
                "samples= or iterations=, or pass models= with weaker couplings, or return standard errors."
            )
    if excluded_counts[_IGNORED_PARAMETERS] < _MIN_CASE_COUNT:
        raise AssertionError(_describe_trivial_cases(session, excluded_counts[_IGNORED_PARAMETERS]))


def _describe_trivial_cases(session: BackendSession, informative_count: int) -> str:
    trials = session.list_completed_trials()
    reasons = Counter(trial.reason for trial in trials if trial.reason)
    reasons_text = "".join(f"\n    {count} queries: {reason}" for reason, count in reasons.most_common(3))
    return (
        f"it accepted {sum(trial.status != 'declined' for trial in trials)} queries, and only {informative_count} "
        f"cases tell its answer from one that ignores all parameters, but {_MIN_CASE_COUNT} must. Pass models=[...] "
        "with small models that it accepts, whose tables are not uniform or symmetric, or pairs of a model and "
        f"evidence.{reasons_text}"
    )


def _compare_with_wrong_answer(trials: list[Trial], wrong_answer: _WrongAnswer) -> tuple[bool, bool]:
    """Return whether `wrong_answer` differs from the truth in some trial, and whether some trial rules it out."""
    case = trials[0].case
    wrong_reference = _create_wrong_reference(case, wrong_answer.alter_tables)
    evidence = _alter_evidence(case.model, trials[0].query.evidence, wrong_answer)
    if wrong_reference is None or evidence is None:
        return False, False
    is_distinct = False
    for trial in trials:
        wrong_query = trial.query.replace(evidence=evidence)
        if wrong_reference.is_impossible(wrong_query):
            continue
        expected = case.reference.compute_summary(trial.query)
        wrong_values = wrong_reference.compute_summary(wrong_query)
        if expected.shape == wrong_values.shape and np.allclose(expected, wrong_values, 0, _MIN_DIFFERENCE):
            continue
        is_distinct = True
        if trial.status == "passed":
            try:
                wrong_reference.assert_matches(wrong_query, trial.outcome, trial.max_error, trusts_estimate=True)
            except AssertionError:
                return True, True
    return is_distinct, False


def _alter_evidence(model: Model, observations: Observations, wrong_answer: _WrongAnswer) -> Observations | None:
    """Return the evidence of the altered problem by variable name, or None if it lacks what the alteration removes."""
    domain = model.domain
    evidence = Evidence(domain, observations)
    altered_evidence: dict[Any, Any] = {}
    for index in evidence.observed:
        name = domain.variables[index]
        if evidence.values is not None and not domain.labels[index]:
            if wrong_answer.keeps_hard_evidence:
                altered_evidence[name] = float(evidence.values[index])
        elif evidence.codes[index] >= 0:
            if wrong_answer.keeps_hard_evidence:
                altered_evidence[name] = domain.labels[index][evidence.codes[index]]
        elif wrong_answer.keeps_soft_evidence:
            altered_evidence[name] = Likelihood(np.exp(evidence.log_likelihood(index)))
    is_unaltered = wrong_answer.alter_tables is _keep_tables and len(altered_evidence) == len(evidence.observed)
    return None if is_unaltered else altered_evidence


@lru_cache(maxsize=512)
def _create_wrong_reference(case: Case, alter_tables: Callable[[_LogFactors], list[Floats]]) -> Reference | None:
    """Return the reference of the altered model, or None if the alteration does not apply or has no effect."""
    model = case.model
    if alter_tables is _keep_tables:
        return case.reference
    if isinstance(model, BayesianNetwork) and model.continuous:
        if alter_tables is not _ignore_all_tables:
            return None
        conditionals = [model.conditionals[name] for name in model.states]
        return create_reference(BayesianNetwork([*conditionals, *(Gaussian(name, sd=1) for name in model.continuous)]))
    log_factors = list_log_factors(model)
    log_tables = alter_tables(log_factors)
    if all(map(np.array_equal, log_tables, _keep_tables(log_factors), strict=True)):
        return None
    factors = [
        Factor.from_energy([model.variables[index] for index in scope], -log_table)
        for (scope, _), log_table in zip(log_factors, log_tables, strict=True)
    ]
    return create_reference(MarkovNetwork(factors, model.states))

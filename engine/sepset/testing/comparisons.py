"""Comparison of a discrete result with an exact reference, to the accuracy that the result's `info` claims."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from sepset import queries
from sepset.data.evidence import Evidence, Likelihood
from sepset.models.base import Model
from sepset.results import Assignment, Counts, Info, Marginals
from sepset.testing.report import assert_true
from sepset.utils.typing import Floats

MAX_STANDARD_ERRORS = 5
"""The largest acceptable error of an estimate, in its standard errors."""
_EXACT_RELATIVE_TOLERANCE = 1e-8
_ROUNDING_TOLERANCE = 1e-9
_SINGLE_PRECISION_TOLERANCE = 1e-5
_MIN_RELIABLE_PROBABILITY = 1e-290
"""The probability below which a linear-space value may have lost precision to underflow."""
_MAX_UNVISITED_PROBABILITY = 0.005
"""The mass of a rare mode that correct Markov chains can miss, which their standard errors then cannot show."""
_MIN_NORMAL_COUNT = 100
"""The expected count below which a state that was drawn too rarely also has too small a standard error."""
_MAX_SAMPLE_PAIR_COUNT = 6
_LOG_QUERY_TYPES = (queries.LogPartition, queries.LogEvidence, queries.LogLikelihood)


class ExactInference(Protocol):
    """An `Inference` object with an exact backend, or a cache of one."""

    model: Model

    def run(self, query: Any) -> Any:
        """Return the exact result of an unchecked query."""


class SamplingError(AssertionError):
    """A difference that a correct randomized method also shows, with a small probability.

    `entries` identifies the numbers that differ, so that another seed can confirm the same difference.
    """

    def __init__(self, message: str, entries: Iterable[Hashable] = ()) -> None:
        super().__init__(message)
        self.entries = frozenset(entries)


def assert_matches_reference(
    query: Any, result: Any, reference: ExactInference, max_error: float = math.inf, trusts_estimate: bool = True
) -> None:
    """Raise `AssertionError` unless `result` is a correct answer to `query`, according to `reference`.

    An estimate without standard errors may be off by `max_error`. Unless `trusts_estimate`, an estimate only needs to
    be well formed and to have valid bounds.
    """
    if isinstance(query, queries.Sample):
        _compare_sample(query, result, reference, trusts_estimate)
        return
    expected = reference.run(query)
    max_error = max_error if trusts_estimate else math.inf
    if isinstance(expected, Assignment):
        _compare_assignments(query, [result], [expected], reference, max_error)
        return
    if isinstance(query, queries.Top):
        _compare_assignments(query, result, expected, reference, max_error)
        return
    info = get_info(result)
    actual_values = flatten_result(result)
    expected_values = flatten_result(expected)
    assert_true(
        actual_values.shape == expected_values.shape,
        f"expected {expected_values.size} numbers, but got {actual_values.size}",
    )
    describe = partial(describe_entry, reference.model, query)
    if info.exact:
        _compare_exact_values(actual_values, expected_values, isinstance(query, _LOG_QUERY_TYPES), describe)
        if isinstance(result, Counts):
            _assert_close(result.log_partition, expected.log_partition, "the log partition")
        return
    _assert_well_formed(reference.model, query, actual_values, expected_values)
    if isinstance(query, _LOG_QUERY_TYPES):
        assert_within_bounds(expected_values[0], info)
    if trusts_estimate:
        is_probability = isinstance(query, queries.Marginals | queries.Joint | queries.ExpectedCounts)
        _compare_estimates(actual_values, expected_values, info, max_error, describe, is_probability)


def get_info(result: Any) -> Info:
    """Return the accuracy metadata of any result."""
    return result.attrs["info"] if hasattr(result, "attrs") else result.info  # type: ignore[no-any-return]


def flatten_result(result: Any) -> Floats:
    """Copy all numeric values of any result into a one-dimensional array. A frame is read column by column."""
    if isinstance(result, Marginals | Counts):
        return np.array(result.flat)
    if isinstance(result, Assignment):
        return np.append(result.to_array().ravel(), result.log_score)
    if isinstance(result, list):
        return np.concatenate([[], *map(flatten_result, result)])
    if hasattr(result, "columns"):
        return np.concatenate([getattr(column.array, "codes", column) for _, column in result.items()], dtype=float)
    return np.array(result, np.float64).ravel()


def list_log_factors(model: Model) -> list[tuple[list[int], Floats]]:
    """Return the variable indices and the log table of each factor of a discrete model."""
    arrays = model.arrays
    scopes = [arrays.scope(factor_index) for factor_index in range(arrays.factor_count)]
    return [
        (scope.tolist(), arrays.log_table(index).reshape(arrays.sizes[scope])) for index, scope in enumerate(scopes)
    ]


def describe_entry(model: Model, query: Any, flat_index: int) -> str:
    """Name one number of the flattened result of `query`."""
    scopes = _list_result_scopes(model, query)
    if scopes is None:
        return "the value" if isinstance(query, queries.LogPartition | queries.LogEvidence) else f"entry {flat_index}"
    noun = "count" if isinstance(query, queries.RowCounts) else "probability"
    return f"the {noun} of {_format_flat_assignment(model, scopes, flat_index)}"


def assert_within_bounds(value: float, info: Info) -> None:
    """Raise `AssertionError` unless the bounds in `info` contain the exact `value`, up to rounding."""
    tolerance = _EXACT_RELATIVE_TOLERANCE * (1 + abs(value)) if math.isfinite(value) else 0
    if info.lower is not None:
        assert_true(info.lower <= value + tolerance, f"the lower bound {info.lower} is above the exact value {value}")
    if info.upper is not None:
        assert_true(info.upper >= value - tolerance, f"the upper bound {info.upper} is below the exact value {value}")


def _list_result_scopes(model: Model, query: Any) -> list[Sequence[int]] | None:
    """Return the variable indices of each table in the flattened result of `query`, if it consists of tables."""
    domain = model.domain
    if isinstance(query, queries.Marginals):
        targets = range(len(domain)) if query.variables is None else domain.get_indices(query.variables)
        return [[target] for target in targets]
    if isinstance(query, queries.Joint):
        return [domain.get_indices(query.variables)]
    if isinstance(query, queries.ExpectedCounts | queries.RowCounts):
        return [model.arrays.scope(factor_index).tolist() for factor_index in range(model.arrays.factor_count)]
    return None


def _format_flat_assignment(model: Model, scopes: Sequence[Sequence[int]], flat_index: int) -> str:
    """Format the assignment at an index into the concatenated tables over `scopes`."""
    domain = model.domain
    for scope in scopes:
        shape = domain.sizes[list(scope)]
        if flat_index < shape.prod():
            codes = np.unravel_index(flat_index, shape)
            pairs = zip(scope, codes, strict=True)
            return repr({domain.variables[index]: domain.labels[index][code] for index, code in pairs})
        flat_index -= int(shape.prod())
    raise IndexError(flat_index)


def _compare_exact_values(actual: Floats, expected: Floats, is_log_space: bool, describe: Callable[[int], str]) -> None:
    # Probabilities are compared relatively, which detects a backend that clips zeros or tiny values.
    absolute_tolerance = _ROUNDING_TOLERANCE if is_log_space else _MIN_RELIABLE_PROBABILITY
    is_close = np.isclose(actual, expected, rtol=_EXACT_RELATIVE_TOLERANCE, atol=absolute_tolerance, equal_nan=True)
    if not is_close.all():
        index = int(is_close.argmin())
        raise AssertionError(f"{describe(index)} is {actual[index]}, but the exact value is {expected[index]}")


def _assert_well_formed(model: Model, query: Any, actual: Floats, expected: Floats) -> None:
    """Check the properties that every estimate has, however inaccurate it is."""
    is_invalid = np.isnan(actual) & ~np.isnan(expected)
    if not isinstance(query, _LOG_QUERY_TYPES):
        is_invalid |= actual < 0
    if is_invalid.any():
        index = int(is_invalid.argmax())
        description = describe_entry(model, query, index)
        raise AssertionError(f"{description} is {actual[index]}, but the exact value is {expected[index]}")
    scopes = _list_result_scopes(model, query)
    if scopes and not isinstance(query, queries.RowCounts):
        table_starts = np.cumsum([0, *(model.domain.sizes[list(scope)].prod() for scope in scopes[:-1])])
        sums = np.add.reduceat(actual, table_starts)
        index = int(np.abs(sums - 1).argmax())
        names = [model.domain.variables[variable_index] for variable_index in scopes[index]]
        is_normalized = abs(sums[index] - 1) < _SINGLE_PRECISION_TOLERANCE
        assert_true(is_normalized, f"the probabilities of {names} sum to {sums[index]}, but must sum to 1")


def _compare_estimates(
    actual: Floats, expected: Floats, info: Info, max_error: float, describe: Callable[[int], str], is_probability: bool
) -> None:
    if info.stderr is None:
        tolerances = np.full(actual.shape, max_error)
    else:
        standard_errors = np.ravel(info.stderr, order="F")  # the order of `flatten_result` for a frame
        assert_true(
            standard_errors.size in (1, actual.size), f"stderr has {standard_errors.size} numbers, not {actual.size}"
        )
        tolerances = np.broadcast_to(MAX_STANDARD_ERRORS * standard_errors + _ROUNDING_TOLERANCE, actual.shape)
        if is_probability and info.ess:
            variances = np.abs(expected * (1 - expected))
            is_rare = variances * info.ess < _MIN_NORMAL_COUNT
            tolerances = np.maximum(tolerances, MAX_STANDARD_ERRORS * np.sqrt(variances / info.ess) * is_rare)
        if info.rhat is not None:
            tolerances = np.maximum(tolerances, _MAX_UNVISITED_PROBABILITY)
    with np.errstate(invalid="ignore"):
        excesses = np.abs(actual - expected) - tolerances
    is_equal = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    excesses[is_equal | (tolerances == np.inf)] = 0
    if np.all(excesses <= 0):
        return
    index = int(excesses.argmax())
    message = f"{describe(index)} is {actual[index]:.6g}, but the exact value is {expected[index]:.6g}"
    if info.stderr is not None:
        message += f", and the standard error is {standard_errors[index % standard_errors.size]:.2g}"
        raise SamplingError(message, np.flatnonzero(~(excesses <= 0)).tolist())
    raise AssertionError(
        f"{message}. The couplings are weak, so an estimate without stderr must be within {max_error:.2g}, which "
        "follows from the error of naive mean field"
    )


def _assert_close(actual: float, expected: float, description: str, tolerance: float = _ROUNDING_TOLERANCE) -> None:
    is_close = math.isclose(actual, expected, rel_tol=tolerance, abs_tol=tolerance)
    assert_true(is_close, f"{description} is {actual}, but the exact value is {expected}")


def _compare_assignments(query: Any, actual: Any, expected: Any, reference: ExactInference, max_error: float) -> None:
    """Compare two lists of assignments by recomputing each score, since ties may be broken in any way."""
    assert_true(len(actual) == len(expected), f"expected {len(expected)} assignments, but got {len(actual)}")
    distinct_assignments = {assignment.to_array().tobytes() for assignment in actual}
    assert_true(len(distinct_assignments) == len(actual), "an assignment is repeated")
    for rank, (assignment, expected_assignment) in enumerate(zip(actual, expected, strict=True), 1):
        if np.array_equal(assignment.to_array(), expected_assignment.to_array()):
            log_score = expected_assignment.log_score
        else:
            log_score = _compute_log_score(assignment, query.evidence, reference)
        if log_score == -math.inf:
            raise AssertionError(f"{dict(assignment)} has probability zero")
        if assignment.info.stderr is None and assignment.log_score != log_score:
            tolerance = _ROUNDING_TOLERANCE if assignment.info.exact else _SINGLE_PRECISION_TOLERANCE
            _assert_close(assignment.log_score, log_score, f"the log score of {dict(assignment)}", tolerance)
        allowed_loss = _ROUNDING_TOLERANCE * (1 + abs(log_score)) if assignment.info.exact else max_error
        if expected_assignment.log_score - log_score > allowed_loss:
            raise AssertionError(
                f"assignment {rank} is {dict(assignment)} with the log score {log_score}, but should be "
                f"{dict(expected_assignment)} with {expected_assignment.log_score}"
            )
    assert_within_bounds(expected[0].log_score, actual[0].info)


def _compute_log_score(assignment: Assignment, observations: Any, reference: ExactInference) -> float:
    """Return the log weight of a complete or partial assignment under the evidence."""
    domain = reference.model.domain
    codes = assignment.to_array().ravel()
    is_valid = np.all((codes >= 0) & (codes < assignment.domain.sizes))
    assert_true(is_valid, f"the state indices {codes} do not all exist")
    evidence = Evidence(domain, observations)
    combined_evidence = {
        domain.variables[index]: Likelihood(np.exp(evidence.log_likelihood(index))) for index in evidence.observed
    }
    log_likelihood = 0.0
    for name, code in zip(assignment, codes, strict=True):
        combined_evidence[name] = assignment[name]
        log_likelihood += evidence.log_likelihood(domain.get_index(name))[code]
    return float(reference.run(queries.LogPartition(combined_evidence)) + log_likelihood)


def _compare_sample(query: queries.Sample, frame: Any, reference: ExactInference, trusts_estimate: bool) -> None:
    """Check the support of a sample, and its frequencies for each factor and for some other pairs of variables."""
    model = reference.model
    sizes = model.domain.sizes
    expected_shape = (query.count, len(model.variables))
    assert_true(frame.shape == expected_shape, f"the sample has shape {frame.shape}, but should have {expected_shape}")
    codes = np.array([frame[name].array.codes for name in model.variables])
    assert_true(np.all((codes >= 0) & (codes < sizes[:, None])), "a drawn state does not exist")

    table_queries: list[Any] = [queries.Marginals(query.evidence), queries.ExpectedCounts(query.evidence)]
    for index in range(min(len(sizes) - 1, _MAX_SAMPLE_PAIR_COUNT)):
        table_queries.append(queries.Joint(list(model.variables[index : index + 2]), query.evidence))
    scopes = [scope for table_query in table_queries for scope in _list_result_scopes(model, table_query) or ()]
    expected = np.concatenate([flatten_result(reference.run(table_query)) for table_query in table_queries])
    table_starts = np.cumsum([0, *(sizes[list(scope)].prod() for scope in scopes)])
    entry_indices = np.empty((len(scopes), query.count), np.int64)
    for scope_index, scope in enumerate(map(list, scopes)):
        entry_indices[scope_index] = table_starts[scope_index] + np.ravel_multi_index(codes[scope], sizes[scope])

    # The first quarter is compared too, which detects rows that are sorted or grouped by chain.
    for row_count in (query.count, query.count // 4 + 1):
        actual = np.bincount(entry_indices[:, :row_count].ravel(), minlength=expected.size) / row_count
        tolerances = MAX_STANDARD_ERRORS * (np.sqrt(np.abs(expected * (1 - expected)) / row_count) + 1 / row_count)
        excesses = np.abs(actual - expected) - tolerances if trusts_estimate else np.zeros(expected.size)
        is_impossible = (expected == 0) & (actual > 0) & (trusts_estimate or not _may_underflow(model))
        index = int((is_impossible if is_impossible.any() else excesses).argmax())
        if is_impossible[index] or excesses[index] > 0:
            message = (
                f"the frequency of {_format_flat_assignment(model, scopes, index)} in the first {row_count} rows is "
                f"{actual[index]:.4g}, but its probability is {expected[index]:.4g}"
            )
            assert_true(not is_impossible[index], message)
            raise SamplingError(message, np.flatnonzero(excesses > 0).tolist())


def _may_underflow(model: Model) -> bool:
    """Return whether the probability of a possible state can round to zero. A stuck chain may be in such a state."""
    log_weights = model.arrays.expand_log_tables()
    return bool(np.abs(log_weights[log_weights > -np.inf]).sum() > -math.log(_MIN_RELIABLE_PROBABILITY))

"""The conformance checks of a conditional distribution, whose methods must agree with each other."""

import json
import math
import pickle
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any

import numpy as np

from sepset.errors import InvalidArgument
from sepset.inference.api import infer
from sepset.io.serialization import from_data
from sepset.models.bayesian import BayesianNetwork
from sepset.models.conditional import is_conditional, serialize_declaration
from sepset.models.density_evaluators import DensityEvaluator, PluginEvaluator
from sepset.models.markov import MarkovNetwork
from sepset.models.parent_values import ParentValues
from sepset.models.tabulation import create_evaluator, fit_conditional, is_built_in
from sepset.registry import get_registry
from sepset.testing.comparisons import MAX_STANDARD_ERRORS
from sepset.testing.draw_comparison import assert_draws_match_density
from sepset.testing.report import Declination, Report, assert_true, run_checks, run_task
from sepset.utils.typing import Floats

_ROW_COUNT = 2000
_SMALL_ROW_COUNT = 60
_PROBE_COUNT = 6
"""The number of assignments of the parents at which the draws are compared with the density."""
_DRAW_COUNT = 40_000
_ROUNDING_TOLERANCE = 1e-9
_FIT_TOLERANCE = 1e-3
"""The mean log density by which an iterative or regularized fit may miss its optimum."""


def check_conditional(conditional: Any, parents: Iterable[Any] = ()) -> Report:
    """Check that the table, the density, the draws, the fit and the stored form of a conditional agree.

    Parameters
    ----------
    conditional : Conditional or DensityConditional
        An instance whose parameters make every parent matter.
    parents : iterable of conditionals, optional
        A conditional for each of its parents, such as a `CPT` or a `Gaussian`, from which their values are drawn.

    Returns
    -------
    Report
        The checks that passed, and those for which the conditional lacks a method.

    Raises
    ------
    ConformanceError
        If any check fails, or the parents have no effect. The message lists every failure.
    InvalidArgument
        If `conditional` is not a conditional, or `parents` lacks one of its parents.

    Examples
    --------
    >>> import sepset as ss
    >>> from sepset.testing import check_conditional
    >>> fever = ss.NoisyOr("Fever", ["no", "yes"], ["Flu"], [0.9], leak=0.01)
    >>> check_conditional(fever, [ss.CPT("Flu", ["no", "yes"], [0.5, 0.5])]).failures
    {}
    """
    if isinstance(conditional, type) or not is_conditional(conditional):
        raise InvalidArgument(
            f"conditional must be an object with tabulate or compute_log_density, but got {conditional!r}."
        )
    parent_conditionals = list(parents) if isinstance(parents, Iterable) else [parents]
    defined_names = [getattr(parent, "variable", None) for parent in parent_conditionals]
    missing_names = [name for name in getattr(conditional, "parents", ()) if name not in defined_names]
    if missing_names or not all(map(is_conditional, parent_conditionals)):
        raise InvalidArgument(
            f"parents must have a conditional for each of {list(getattr(conditional, 'parents', ()))}, such as "
            f"ss.CPT(name, [0, 1], [0.5, 0.5]) or ss.Gaussian(name, sd=1), but got {parent_conditionals!r}."
        )
    class_name = type(conditional).__name__
    checker = _ConditionalChecker(conditional, parent_conditionals)
    report = Report(f"conditional {class_name}")
    checks = {
        task: partial(
            run_task, report, repr(conditional), class_name, task, repr(conditional), partial(function, checker)
        )
        for task, function in _TASKS.items()
    }
    run_checks(report, {"network": checks.pop("network")})  # every other check needs a valid network
    return run_checks(report, checks)


class _ConditionalChecker:
    """A conditional with sampled values of its parents and of its variable."""

    def __init__(self, conditional: Any, parent_conditionals: list[Any]) -> None:
        self._conditional = conditional
        self._parent_conditionals = parent_conditionals

    def check_network(self) -> None:
        """Check that a network accepts the conditional, and that its draws have valid densities."""
        assert_true(self._conditional.variable in self._network.variables, "the network lacks its variable")
        assert_true(np.all(self._log_densities > -np.inf), "it drew a value whose density is 0")

    def check_parents_matter(self) -> None:
        """Fail if the parameters make a parent irrelevant, which would hide a confusion of the parents."""
        for column, name in enumerate(self._conditional.parents):
            values = self._parents.values.copy()
            values[:, column] = np.roll(values[:, column], 1)
            log_densities = self._evaluator.compute_log_density(
                self._values, ParentValues(self._parents.states, values)
            )
            assert_true(
                np.any(log_densities != self._log_densities),
                f"the parent {name!r} has no effect. Pass a conditional with nonzero, distinct parameters, and "
                "parents that vary",
            )

    def check_rows_are_independent(self) -> None:
        """Check that the density of a row does not depend on the other rows."""
        for rows in (slice(None, None, -1), slice(3, 4)):
            actual = self._evaluator.compute_log_density(self._values[rows], self._select_parents(rows))
            self._assert_same_densities(actual, rows, "when the rows are reversed or passed alone")

    def check_draws(self) -> None:
        """Check that the draws follow the density, which is then normalized, for several assignments of the parents."""
        for parent_values, draws in self._probe_draws:

            def compute_log_density(values: Floats, parent_values: Floats = parent_values) -> Floats:
                parents = ParentValues(self._parents.states, np.tile(parent_values, (values.size, 1)))
                return self._evaluator.compute_log_density(values, parents)

            try:
                assert_draws_match_density(draws, compute_log_density)
            except AssertionError as error:
                raise AssertionError(f"given {self._format_parents(parent_values)}, {error}") from None

    def check_seeds(self) -> None:
        """Check that the generator is the only source of randomness."""
        initial_random_state = pickle.dumps(np.random.get_state())  # noqa: NPY002
        draws = self._evaluator.draw_values(self._parents, np.random.default_rng(0))
        is_state_intact = pickle.dumps(np.random.get_state()) == initial_random_state  # noqa: NPY002
        assert_true(is_state_intact, "draw_values uses NumPy's global random state. Use only rng")
        assert_true(np.array_equal(draws, self._values), "draw_values gives other values for an equal rng")

    def check_moments(self) -> None:
        """Check `compute_moments` against the draws."""
        self._require_method("compute_moments")
        for parent_values, draws in self._probe_draws:
            parents = ParentValues(self._parents.states, parent_values[None])
            [mean], [variance] = PluginEvaluator(self._conditional).compute_moments(parents)
            for name, value, terms in (("mean", mean, draws), ("variance", variance, (draws - draws.mean()) ** 2)):
                # Twice the usual margin allows for the skewness of squares and of rare counts.
                tolerance = 2 * MAX_STANDARD_ERRORS * (terms.std() / math.sqrt(terms.size) + 1 / terms.size)
                assert_true(
                    abs(value - terms.mean()) <= tolerance or math.isinf(variance),
                    f"given {self._format_parents(parent_values)}, compute_moments gives the {name} {value:.5g}, but "
                    f"that of the draws is {terms.mean():.5g}",
                )

    def check_table(self) -> None:
        """Check that `tabulate` agrees with `compute_log_density`."""
        self._require_method("tabulate")
        self._require_method("compute_log_density")
        table_evaluator = create_evaluator(self._conditional, self._parents.states)
        self._assert_same_densities(
            table_evaluator.compute_log_density(self._values, self._parents), slice(None), "in the table"
        )

    def check_factorization(self) -> None:
        """Check that `factorize` gives the distribution of `tabulate`."""
        self._require_method("factorize")
        if self._network.continuous:
            raise Declination("the network has continuous variables", "inconclusive")
        names = [*self._conditional.parents, self._conditional.variable]
        actual = infer(self._network, "elimination").joint(names).values
        expected = infer(MarkovNetwork(self._network.factors, self._network.states)).joint(names).values
        codes = np.unravel_index(np.abs(actual - expected).argmax(), actual.shape)
        assignment = {name: self._network.states[name][code] for name, code in zip(names, codes, strict=True)}
        assert_true(
            abs(actual[codes] - expected[codes]) <= _ROUNDING_TOLERANCE,
            f"factorize gives {assignment} the probability {actual[codes]:.6g}, but tabulate {expected[codes]:.6g}",
        )

    def check_fit(self) -> None:
        """Check that a fit from other parameters is at least as likely as the true parameters."""
        fitted_conditional = self._fit_rows(self._initial_conditional, slice(None), np.ones(_ROW_COUNT))
        actual = self._compute_log_densities(fitted_conditional).mean()
        expected = self._log_densities.mean()
        assert_true(
            actual >= expected - _FIT_TOLERANCE,
            f"the fit to {_ROW_COUNT} of its own draws has the mean log density {actual:.5g}, but must maximize it, "
            f"and the true parameters reach {expected:.5g}",
        )

    def check_fit_weights(self) -> None:
        """Check that a weight counts as that many rows, also if it is a fraction."""
        counts = np.where(self._values > np.median(self._values), 5, 1) + 2 * (self._values == self._values.min())
        repeated_fit = self._fit_rows(
            self._initial_conditional, np.arange(_ROW_COUNT).repeat(counts), np.full(counts.sum(), 0.5)
        )
        weighted_fit = self._fit_rows(self._initial_conditional, slice(None), counts / 2)
        expected = np.average(self._compute_log_densities(repeated_fit), weights=counts)
        actual = np.average(self._compute_log_densities(weighted_fit), weights=counts)
        assert_true(
            abs(actual - expected) <= _FIT_TOLERANCE,
            f"the fit to weighted rows has the mean log density {actual:.5g}, but that to repeated rows {expected:.5g}",
        )

    def check_fit_without_some_assignments(self) -> None:
        """Check that a fit to the rows of one assignment of the discrete parents is valid for all assignments."""
        [rows] = np.nonzero(self._parents.assignments == np.bincount(self._parents.assignments).argmax())
        fitted_conditional = self._fit_rows(self._conditional, rows, np.ones(rows.size))
        self._compute_log_densities(fitted_conditional)  # raises ModelError for NaN

    def check_serialization(self) -> None:
        """Check that the conditional survives a round trip through JSON."""
        if not is_built_in(self._conditional):
            self._require_method("to_data")
            class_name = serialize_declaration(self._conditional).get("type")
            assert_true(
                class_name in get_registry().types,
                f"the type {class_name!r} is not registered, so no file can restore it. Return it from sepset_types",
            )
        network = from_data(json.loads(json.dumps(self._network.to_data())))
        restored_conditional = network.conditionals[self._conditional.variable]
        self._assert_same_densities(self._compute_log_densities(restored_conditional), slice(None), "after from_data")

    @cached_property
    def _network(self) -> BayesianNetwork:
        return BayesianNetwork([*self._parent_conditionals, self._conditional])

    @cached_property
    def _parents(self) -> ParentValues:
        names = self._conditional.parents
        values = np.empty((_ROW_COUNT, len(names)))
        if names:
            frame = infer(BayesianNetwork(self._parent_conditionals)).sample(_ROW_COUNT, seed=0)
            for column, name in enumerate(names):
                values[:, column] = frame[name].cat.codes if name in self._network.states else frame[name]
        return ParentValues([self._network.states.get(name, ()) for name in names], values)

    @cached_property
    def _evaluator(self) -> DensityEvaluator:
        return self._create_evaluator(self._conditional)

    @cached_property
    def _values(self) -> Floats:
        return self._evaluator.draw_values(self._parents, np.random.default_rng(0))

    @cached_property
    def _log_densities(self) -> Floats:
        return self._evaluator.compute_log_density(self._values, self._parents).copy()

    @cached_property
    def _probe_draws(self) -> list[tuple[Floats, Floats]]:
        """Some assignments of the parents, each with its draws. One call draws for all of them, interleaved."""
        _, first_rows = np.unique(self._parents.values, return_index=True, axis=0)
        probe_rows = np.sort(first_rows)[:_PROBE_COUNT]
        draws = self._evaluator.draw_values(
            self._select_parents(np.tile(probe_rows, _DRAW_COUNT)), np.random.default_rng(1)
        )
        return list(zip(self._parents.values[probe_rows], draws.reshape(_DRAW_COUNT, -1).T, strict=True))

    @cached_property
    def _initial_conditional(self) -> Any:
        """A poor starting point for a fit, which is the conditional's own fit to a few rows."""
        initial_conditional = self._fit_rows(self._conditional, slice(_SMALL_ROW_COUNT), np.ones(_SMALL_ROW_COUNT))
        has_changed = np.any(self._compute_log_densities(initial_conditional) != self._log_densities)
        assert_true(has_changed, f"the fit to {_SMALL_ROW_COUNT} rows left the parameters unchanged")
        return initial_conditional

    def _create_evaluator(self, conditional: Any) -> DensityEvaluator:
        if hasattr(conditional, "compute_log_density"):
            return PluginEvaluator(conditional)
        return create_evaluator(conditional, self._parents.states)

    def _compute_log_densities(self, conditional: Any) -> Floats:
        return self._create_evaluator(conditional).compute_log_density(self._values, self._parents)

    def _select_parents(self, rows: Any) -> ParentValues:
        return ParentValues(self._parents.states, self._parents.values[rows])

    def _fit_rows(self, conditional: Any, rows: Any, weights: Floats) -> Any:
        """Call `fit_parameters`, and check that it does not modify `conditional`."""
        self._require_method("fit_parameters")
        original_log_densities = self._compute_log_densities(conditional).copy()
        fitted_conditional = fit_conditional(conditional, self._values[rows], self._select_parents(rows), weights)
        is_intact = np.array_equal(self._compute_log_densities(conditional), original_log_densities)
        assert_true(is_intact, "fit_parameters modified the conditional. Return a new object")
        return fitted_conditional

    def _require_method(self, name: str) -> None:
        if not hasattr(self._conditional, name):
            raise Declination(f"it has no {name}")

    def _format_parents(self, parent_values: Floats) -> str:
        entries = zip(self._conditional.parents, self._parents.states, parent_values.tolist(), strict=True)
        return repr({name: labels[int(value)] if labels else value for name, labels, value in entries})

    def _assert_same_densities(self, actual: Floats, rows: Any, condition: str) -> None:
        expected = self._log_densities[rows]
        index = int(np.isclose(actual, expected, _ROUNDING_TOLERANCE, _ROUNDING_TOLERANCE).argmin())
        assert_true(
            np.isclose(actual[index], expected[index], _ROUNDING_TOLERANCE, _ROUNDING_TOLERANCE),
            f"the log density of {self._values[rows][index]:g} given "
            f"{self._format_parents(self._parents.values[rows][index])} is {expected[index]}, but {actual[index]} "
            f"{condition}",
        )


_TASKS: dict[str, Callable[[_ConditionalChecker], None]] = {
    "network": _ConditionalChecker.check_network,
    "parents-matter": _ConditionalChecker.check_parents_matter,
    "independent-rows": _ConditionalChecker.check_rows_are_independent,
    "draws": _ConditionalChecker.check_draws,
    "seeds": _ConditionalChecker.check_seeds,
    "moments": _ConditionalChecker.check_moments,
    "table": _ConditionalChecker.check_table,
    "factorization": _ConditionalChecker.check_factorization,
    "serialization": _ConditionalChecker.check_serialization,
    "fit": _ConditionalChecker.check_fit,
    "fit-weights": _ConditionalChecker.check_fit_weights,
    "fit-without-some-assignments": _ConditionalChecker.check_fit_without_some_assignments,
}

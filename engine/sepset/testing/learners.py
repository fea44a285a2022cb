"""The conformance checks of a parameter learner, which must recover known models from their samples."""

import math
import pickle
import warnings
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from sepset.errors import InvalidArgument, NotConverged, TooCostly
from sepset.inference.api import infer
from sepset.learning.api import fit
from sepset.models.base import Model
from sepset.models.bayesian import BayesianNetwork
from sepset.registry import get_registry
from sepset.testing.cases import Case, CustomModels, build_custom_cases
from sepset.testing.catalog import list_cases
from sepset.testing.report import Declination, Report, assert_true, get_plugin, run_checks, run_task
from sepset.utils.typing import Floats

_CASE_NAMES = (
    "bayesian-binary",
    "bayesian-polytree",
    "noisy-or",
    "hidden-markov",
    "gaussian",
    "small-hybrid",
    "markov-binary",
    "markov-tree",
    "ising-grid",
    "potts-graph",
    "full-tree",
    "log-linear",
    "chain-graph",
)
_ROW_COUNT = 4000
_SMALL_ROW_COUNT = 40
_LOSS_PER_PARAMETER = 2.0
_MIN_LOSS_LIMIT = 0.01
"""The acceptable loss is this plus `_LOSS_PER_PARAMETER` / row count for each parameter. Maximum likelihood has 0.5."""
_DUPLICATE_COUNT = 4
_MISSING_FRACTIONS = (0.4, 0.02)


def check_learner(name: str, *, models: CustomModels = (), **options: Any) -> Report:
    """Check that a learner recovers known models from complete, weighted and incomplete samples.

    The loss of a fit is the amount by which its mean log-likelihood on new rows is below that of the true model. It
    may be four times that of maximum likelihood, plus 0.01.

    Parameters
    ----------
    name : str
        The name of the learner.
    models : iterable of Model, optional
        True models to recover in addition to the kit's own. Exact inference in them must be affordable.
    **options
        The options for `fit`.

    Returns
    -------
    Report
        The fits that the learner made and declined.

    Raises
    ------
    ConformanceError
        If any check fails, or the learner declines every model. The message lists every failure.
    InvalidArgument
        If the learner, an option or an element of `models` is invalid.
    """
    get_plugin("learner", get_registry().learners, name)
    cases = [*build_custom_cases(models), *(case for case in list_cases() if case.name in _CASE_NAMES)]
    problems = [_FitProblem(case, name, options) for case in cases]
    report = Report(f"learner {name!r}")

    def check_problems(task: str, function: Callable[[_FitProblem], None]) -> None:
        for problem in problems:
            case = problem.case
            context = f"fitting {case.source} to its sample with method={name!r}"
            run_task(report, case.name, type(case.model).__name__, task, context, partial(function, problem))

    def check_some_fit_is_accepted() -> None:
        is_accepted = any(record.task == "complete-rows" and record.status != "declined" for record in report.records)
        assert_true(is_accepted, "it fitted no model to complete rows. Pass models=[...] that it accepts.")
        statuses = {record.status for record in report.records if record.task == "complete-rows"}
        assert_true(
            statuses & {"passed", "failed"}, "no fit converged. Pass options such as iterations= or tolerance=."
        )

    checks = {task: partial(check_problems, task, function) for task, function in _TASKS.items()}
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return run_checks(report, {**checks, "accepts-something": check_some_fit_is_accepted})


class _FitProblem:
    """A true model, its samples, and the fits of one learner to them."""

    def __init__(self, case: Case, method: str, options: dict[str, Any]) -> None:
        self.case = case
        self._options: dict[str, Any] = {"method": method, "threads": 1} | options

    def check_complete_rows(self) -> None:
        """Check the fit to complete rows, and the log-likelihood that it reports."""
        self._assert_recovered(self._fitted_model, "")
        fit_info = self._fitted_model.fit_info
        if fit_info is not None and fit_info.exact and "pseudo" not in fit_info.method:
            expected = _compute_log_likelihoods(self._fitted_model, self._frame).sum()
            assert_true(
                math.isclose(fit_info.log_likelihood, expected, rel_tol=1e-6),
                f"fit_info.log_likelihood is {fit_info.log_likelihood}, but the fitted model gives {expected}",
            )

    def check_weights(self) -> None:
        """Check a fit to rows of which some are duplicated, and have weights that undo the duplication."""
        row_indices = np.arange(_ROW_COUNT).repeat(np.where(self._is_in_stratum, _DUPLICATE_COUNT, 1))
        weights = np.where(self._is_in_stratum, 1 / _DUPLICATE_COUNT, 1)[row_indices]
        fitted_model = self._fit_model(self._initial_model, self._frame.iloc[row_indices], weights=weights)
        self._assert_recovered(fitted_model, ", although the weights undo the duplication of some rows")

    def check_missing_values(self) -> None:
        """Check a fit in which values are missing at random, at a rate that depends on an observed variable."""
        rates = np.where(self._is_in_stratum, *_MISSING_FRACTIONS)
        is_missing = np.random.default_rng(0).random(self._frame.shape) < rates[:, None]
        is_missing[:, self._stratum_column] = False
        fitted_model = self._fit_model(self._initial_model, self._frame.mask(is_missing))
        remark = ", with values that are missing at random. Dropping or filling in such rows is biased"
        self._assert_recovered(fitted_model, remark, effective_row_count=_ROW_COUNT / 2)

    def check_fixed_conditionals(self) -> None:
        """Check that `fixed` keeps a conditional."""
        initial_model = self._initial_model
        if not isinstance(initial_model, BayesianNetwork) or not hasattr(initial_model.declarations[-1], "parents"):
            raise Declination("fixed= is checked only on Bayesian networks without plates")
        name = initial_model.variables[-1]
        conditional = initial_model.conditionals[name]
        if not hasattr(conditional, "tabulate"):
            raise Declination("fixed= is checked only on conditionals that have tables")
        fitted_model: Any = self._fit_model(initial_model, self._frame, fixed=[name])
        parent_states = [initial_model.states.get(parent, ()) for parent in conditional.parents]
        expected = conditional.tabulate(parent_states)
        actual = fitted_model.conditionals[name].tabulate(parent_states)
        is_kept = np.allclose(actual, expected, rtol=1e-12, atol=0)
        assert_true(is_kept, f"with fixed=[{name!r}], its table is {actual}, but was {expected}")

    def check_update(self) -> None:
        """Check that `update=True` with a few rows does not forget the previous ones."""
        if getattr(self._fitted_model.fit_info, "statistics", None) is None:
            raise Declination("its fit has no sufficient statistics")
        fitted_model = self._fit_model(self._fitted_model, self._held_out_frame[:_SMALL_ROW_COUNT], update=True)
        self._assert_recovered(fitted_model, f", after update=True with {_SMALL_ROW_COUNT} more rows")

    def check_repeatability(self) -> None:
        """Check that another run with the same seed and another number of threads gives the same model."""
        thread_count = 1 if self._options["threads"] != 1 else 3
        repeated_model = self._fit_model(self._initial_model, self._frame, threads=thread_count)
        expected = _compute_log_likelihoods(self._fitted_model, self._held_out_frame).sum()
        actual = _compute_log_likelihoods(repeated_model, self._held_out_frame).sum()
        assert_true(
            actual == expected or self._options.get("time_limit") is not None,
            f"the log-likelihood of new rows was {expected}, but is {actual} when the fit is repeated with the same "
            f"seed and threads={thread_count}",
        )

    @cached_property
    def _frame(self) -> Any:
        return infer(self.case.model).sample(_ROW_COUNT, seed=0)

    @cached_property
    def _held_out_frame(self) -> Any:
        return infer(self.case.model).sample(_ROW_COUNT, seed=1)

    @cached_property
    def _true_log_likelihood(self) -> float:
        return float(_compute_log_likelihoods(self.case.model, self._held_out_frame).mean())

    @cached_property
    def _stratum_masks(self) -> Any:
        """For each column, whether a row has its most frequent label, or a number above its median."""
        masks = []
        for name, column in self._frame.items():
            masks.append(column == column.mode()[0] if name in self.case.model.states else column > column.median())
        return np.array(masks)

    @cached_property
    def _stratum_column(self) -> int:
        """The column that divides the rows most evenly."""
        return int(np.abs(self._stratum_masks.mean(axis=1) - 0.5).argmin())

    @property
    def _is_in_stratum(self) -> Any:
        return self._stratum_masks[self._stratum_column]

    @cached_property
    def _initial_model(self) -> Model:
        """A poor starting point of the right form, which is the learner's own fit to a few rows."""
        initial_model = self._fit_model(self.case.build_model(), self._frame[:_SMALL_ROW_COUNT])
        loss = self._true_log_likelihood - _compute_log_likelihoods(initial_model, self._held_out_frame).mean()
        assert_true(abs(loss) > 1e-9, f"the fit to {_SMALL_ROW_COUNT} rows left the initial parameters unchanged")
        return initial_model

    @cached_property
    def _fitted_model(self) -> Model:
        return self._fit_model(self._initial_model, self._frame)

    def _fit_model(self, model: Model, frame: Any, **overrides: Any) -> Model:
        """Run `fit`, and check that it does not modify `model`."""
        original_tables = _serialize_tables(model)
        try:
            fitted_model: Model = fit(model, frame, **(self._options | overrides))
        except (InvalidArgument, TooCostly) as error:
            prefix, _, reason = str(error).partition(" cannot be used, because ")
            if prefix.startswith("method=") or isinstance(error, TooCostly):
                raise Declination(reason or prefix) from None
            raise
        except NotConverged:
            raise Declination("it raised NotConverged", "inconclusive") from None
        assert_true(_serialize_tables(model) == original_tables, "it modified the tables of the model that it received")
        return fitted_model

    def _assert_recovered(self, fitted_model: Model, remark: str, effective_row_count: float = _ROW_COUNT) -> None:
        parameter_count = self.case.model.count_free_parameters()
        max_loss = _MIN_LOSS_LIMIT + _LOSS_PER_PARAMETER * parameter_count / effective_row_count
        actual = _compute_log_likelihoods(fitted_model, self._held_out_frame).mean()
        assert_true(
            actual >= self._true_log_likelihood - max_loss,
            f"after {_ROW_COUNT} rows, the mean log-likelihood of new rows is {actual:.4f}, but should be within "
            f"{max_loss:.2g} of the true model's {self._true_log_likelihood:.4f}{remark}",
        )


def _compute_log_likelihoods(model: Model, frame: Any) -> Floats:
    return np.asarray(infer(model, threads=1).log_likelihood(frame), np.float64)


def _serialize_tables(model: Model) -> bytes:
    return b"" if model.continuous else pickle.dumps(model.arrays.expand_log_tables())


_TASKS: dict[str, Callable[[_FitProblem], None]] = {
    "complete-rows": _FitProblem.check_complete_rows,
    "weights": _FitProblem.check_weights,
    "missing-values": _FitProblem.check_missing_values,
    "fixed": _FitProblem.check_fixed_conditionals,
    "update": _FitProblem.check_update,
    "repeatability": _FitProblem.check_repeatability,
}

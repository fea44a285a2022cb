"""The conformance checks of a backend or sampler."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from sepset.testing import repeatability
from sepset.testing.backend_session import BackendSession
from sepset.testing.calibration import check_standard_errors
from sepset.testing.cases import CUSTOM_GROUP, CustomModels, build_custom_cases
from sepset.testing.catalog import GROUP_NAMES
from sepset.testing.report import Report, run_checks
from sepset.testing.wrong_answers import check_cases_are_informative


@dataclass(frozen=True)
class Check:
    """One conformance check of one backend. Calling it raises `AssertionError` if the backend fails.

    Parameters
    ----------
    backend : str
        The name of the backend or sampler.
    name : str
        The name of the check.
    options : dict
        The options for `infer`. `threads` defaults to 1, and `seed` to 0 if the backend accepts it.
    models : sequence, optional
        Further models, as for `check_backend`.
    """

    backend: str
    name: str
    options: dict[str, Any]
    models: Sequence[Any] = ()

    def __call__(self) -> None:
        """Run the check."""
        with _start_session(self.backend, self.options, self.models) as session:
            _CHECK_FUNCTIONS[self.name](session)

    def __repr__(self) -> str:
        return f"{self.backend}-{self.name}"


def backend_checks(backend: str, *, models: CustomModels = (), **options: Any) -> list[Check]:
    """List the conformance checks of a backend or sampler, so that each can be a separate test.

    Parameters
    ----------
    backend : str
        The name of the backend or sampler.
    models : iterable, optional
        Further models, as for `check_backend`.
    **options
        The options for `infer`.

    Returns
    -------
    list of Check
        Callable checks, for `pytest.mark.parametrize("check", backend_checks(name), ids=str)`.

    Examples
    --------
    >>> from sepset.testing import backend_checks
    >>> backend_checks("elimination")[:2]
    [elimination-accepts-something, elimination-ordinary]
    """
    models = list(models) if isinstance(models, Iterator) else models
    names = _list_check_names(has_custom_models=bool(build_custom_cases(models)))
    return [Check(backend, name, options, tuple(models)) for name in names]


def check_backend(backend: str, *, models: CustomModels = (), **options: Any) -> Report:
    """Check a backend or sampler against exact results, on every query that it accepts.

    An exact result must match to eight significant digits. An estimate must be within five of its standard errors, or
    without them, about as accurate as mean field where the couplings are weak. Bounds must hold.

    Parameters
    ----------
    backend : str
        The name of the backend or sampler.
    models : iterable of Model or of (Model, dict), optional
        Models to check in addition to the kit's own, each alone or in a pair with evidence. Exact inference in them
        must be affordable.
    **options
        The options for `infer`. `threads` defaults to 1, and `seed` to 0 if the backend accepts it.

    Returns
    -------
    Report
        What the backend answered and declined, and the wrong answers that its results rule out.

    Raises
    ------
    ConformanceError
        If any check fails, or the accepted cases are too trivial. The message lists every failure.
    InvalidArgument
        If the backend, an option or an element of `models` is invalid.
    """
    with _start_session(backend, options, models) as session:
        names = _list_check_names(has_custom_models=session.cases[0].group == CUSTOM_GROUP)
        return run_checks(session.report, {name: partial(_CHECK_FUNCTIONS[name], session) for name in names})


@contextmanager
def _start_session(backend: str, options: dict[str, Any], models: CustomModels) -> Iterator[BackendSession]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The estimate of")  # the session reads `info.converged` instead
        yield BackendSession(backend, options, build_custom_cases(models))


def _list_check_names(has_custom_models: bool) -> list[str]:
    return [name for name in _CHECK_FUNCTIONS if has_custom_models or name != CUSTOM_GROUP]


def _check_group(group: str, session: BackendSession) -> None:
    """Compare every query on the models of one group with the reference."""
    for case in session.cases:
        if case.group == group:
            for trial in session.run_case(case):
                if trial.error is not None:
                    raise trial.error


_CHECK_FUNCTIONS: dict[str, Callable[[BackendSession], None]] = {
    "accepts-something": check_cases_are_informative,
    **{group: partial(_check_group, group) for group in (*GROUP_NAMES, CUSTOM_GROUP)},
    "standard-errors": check_standard_errors,
    "seeds": repeatability.check_seeds,
    "threads": repeatability.check_thread_counts,
    "no-side-effects": repeatability.check_no_side_effects,
    "unchanged-inputs": repeatability.check_unchanged_inputs,
}

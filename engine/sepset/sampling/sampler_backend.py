"""The adapter that turns a sampler plugin into a backend."""

import math
import os
import warnings
from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from sepset import queries
from sepset.approximate.cost_estimates import FALLBACK_THRESHOLD_OPERATIONS
from sepset.errors import InvalidArgument, SepsetError, Unsupported
from sepset.models.base import Model
from sepset.models.pairwise import PairwiseMRF
from sepset.plugin import Answer, Assessment, Cost, Declined, Deferred, Sampler
from sepset.runtime.options import Options
from sepset.sampling.checked_samplers import CheckedChainStarter, CheckedDrawer, SamplerOutputError

BYTES_PER_SUM = 24
"""The memory for one quantity of one chain: a float64 in each of three windows."""

_QUERY_TYPES = (
    queries.Marginals,
    queries.Joint,
    queries.LogPartition,
    queries.Sample,
    queries.ExpectedCounts,
    queries.Trace,
)
_COMMON_OPTIONS = ("seed", "samples", "time_limit", "tolerance")
_CHAIN_OPTIONS = ("iterations", "chains")
_MAX_INDICATOR_VARIANCE = 0.25  # at a probability of 1/2
_MIN_TOLERANCE = 1e-9  # keeps the estimated number of draws finite
_ENGINE_DIRECTORY = os.path.dirname(os.path.dirname(__file__))


class SamplerBackend:
    """A backend that answers every query that the draws of a sampler can estimate.

    `portfolio` sets the internal option `is_automatic`, which means that the user did not name this sampler.
    """

    sampling = True

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self.name = sampler.name
        self.__doc__ = sampler.__doc__
        declared_options = tuple(getattr(sampler, "options", ()))
        chain_options = _CHAIN_OPTIONS if getattr(sampler, "has_chains", True) else ()
        # A sampler that declares one of these options defines its meaning and validates it.
        self._undeclared_chain_options = tuple(name for name in chain_options if name not in declared_options)
        self.options = (*_COMMON_OPTIONS, *self._undeclared_chain_options, *declared_options)
        for name in ("device", "accelerates", "require_device"):
            if hasattr(sampler, name):
                setattr(self, name, getattr(sampler, name))

    def assess(self, model: Model, query: queries.Query[Any], options: Options) -> Assessment:
        """Return the cost of the draws that `query` needs, or the reason why the sampler does not apply.

        Unless the sampler is named, its estimates cost more than those of `portfolio`, which compares it with the other
        samplers. It is then selected directly only for exact draws, or if `portfolio` declines.
        """
        if not isinstance(query, _QUERY_TYPES):
            return Declined("draws only give marginals, joints, partition functions, counts and samples")
        assess_draw = partial(self._sampler.assess, model, query, options)
        if options.backend is None and not isinstance(query, queries.Sample):
            return Deferred(
                FALLBACK_THRESHOLD_OPERATIONS, partial(self._assess_query, assess_draw, model, query, options)
            )
        return self._assess_query(assess_draw, model, query, options)

    def prepare(self, model: Model, options: Options) -> _CheckedSamplingSolver:
        """Return a solver that estimates queries from the sampler's draws."""
        drawer = self._sampler.prepare(model, options)
        is_automatic = options.backend is None or options.get("is_automatic", False)
        if hasattr(drawer, "start"):
            starter = CheckedChainStarter(drawer, model.domain.sizes, self._get_chain_count(options), is_automatic)
            return _CheckedSamplingSolver(self.name, model, starter, options)
        if not hasattr(drawer, "draw") and not hasattr(drawer, "focus"):
            raise _create_output_error(self.name, f"prepare returned {drawer!r}, which has neither draw nor start.")
        for name in self._undeclared_chain_options:
            if options.get(name) is not None and not is_automatic:
                raise InvalidArgument(
                    f"The draws of {self.name!r} are independent, so it does not take the option {name!r}. "
                    "Use samples to set their number."
                )
        return _CheckedSamplingSolver(self.name, model, CheckedDrawer(drawer), options)

    def _assess_query(
        self, assess_draw: Callable[[], Assessment], model: Model, query: Any, options: Options
    ) -> Assessment:
        """Call `assess_draw`, and convert its assessment of one draw to that of `query`."""
        chain_count = self._get_chain_count(options)
        draw_cost = self._call_assess(assess_draw, options)
        if isinstance(draw_cost, Declined):
            return draw_cost
        if isinstance(draw_cost, Deferred):
            return Deferred(draw_cost.operations, partial(self._assess_query, draw_cost.assess, model, query, options))
        if draw_cost.exact and isinstance(query, queries.Sample):
            return draw_cost
        draw_count = options.get("samples", _MAX_INDICATOR_VARIANCE / max(options.tolerance, _MIN_TOLERANCE) ** 2)
        operations = draw_cost.operations * draw_count
        if options.backend is None:
            operations += FALLBACK_THRESHOLD_OPERATIONS
        sum_bytes = BYTES_PER_SUM * (chain_count or 0) * int(model.domain.state_starts[-1])
        return Cost(operations, draw_cost.memory + sum_bytes, exact=False)

    def _call_assess(self, assess_draw: Callable[[], Assessment], options: Options) -> Assessment:
        """Return the result of `assess_draw`. Unless the sampler is named, a defect in it only causes a warning."""
        try:
            assessment = assess_draw()
            if not isinstance(assessment, Cost | Declined | Deferred):
                raise _create_output_error(
                    self.name, f"assess must return Cost or Declined, but returned {assessment!r}."
                )
        except Exception as error:
            is_defect = isinstance(error, SamplerOutputError) or not isinstance(error, SepsetError)
            if options.backend is not None or not is_defect:
                raise
            warn_about_skipped_sampler(self.name, error)
            return Declined(f"it raised {error!r}")
        return assessment

    def _get_chain_count(self, options: Options) -> int | None:
        """Return the validated option `chains`, or None if it is not set or the engine does not handle it."""
        chain_count = options.get("chains")
        if chain_count is None or "chains" not in self._undeclared_chain_options:
            return None
        if isinstance(chain_count, bool) or not isinstance(chain_count, Integral) or int(chain_count) < 1:
            raise InvalidArgument(f"chains must be an int, at least 1, but got {chain_count!r}.")
        return int(chain_count)


def warn_about_skipped_sampler(name: str, cause: Exception | str) -> None:
    """Warn that a query is answered without a sampler, because of a defect in it.

    Parameters
    ----------
    name : str
        The name of the sampler.
    cause : Exception or str
        The exception that it raised, or a clause that describes the defect.
    """
    if isinstance(cause, Exception):
        import traceback  # its import is slow, and every process loads this module

        frames = traceback.extract_tb(cause.__traceback__)
        location = "" if isinstance(cause, SepsetError) else f" at {frames[-1].filename}:{frames[-1].lineno}"
        cause = f"it raised {cause!r}{location}"
    warnings.warn(
        f"The sampler {name!r} was skipped because {cause}. Pass backend={name!r} to run it alone.",
        RuntimeWarning,
        skip_file_prefixes=(_ENGINE_DIRECTORY,),
    )


def _create_output_error(sampler_name: str, description: object) -> SamplerOutputError:
    return SamplerOutputError(f"The sampler {sampler_name!r} violates its protocol. {description}")


class SamplingSolver:
    """A solver that draws until the estimate is within the tolerance, or the budget is spent.

    It uses the drawer's Markov chains if it has `start`. Otherwise, and for log Z, it uses independent draws.

    Parameters
    ----------
    model : Model
        The model.
    drawer : Drawer or ChainStarter
        The sampler's state for `model`.
    options : Options
        The options of the call.

    Attributes
    ----------
    query_types : tuple of type
        The query classes that it answers.
    """

    query_types = _QUERY_TYPES

    def __init__(self, model: Model, drawer: Any, options: Options) -> None:
        self._model = model
        self._drawer = drawer
        self._options = options

    def answer(self, query: Any) -> Answer:
        """Estimate the answer to a query.

        Parameters
        ----------
        query : Query
            A validated query of one of `query_types`.

        Returns
        -------
        Answer
            The estimate, with its standard errors and diagnostics.

        Raises
        ------
        ImpossibleEvidence
            If constraint propagation proves the evidence impossible, unless the query is for log Z.
        NotConverged
            If no draw has nonzero probability.
        Unsupported
            If the query is for log Z and the drawer has only chains, or for a trace and it has none.
        """
        # These modules load the kernels.
        from sepset.exact.reduced_model import ReducedModel
        from sepset.sampling.importance_estimates import estimate_from_draws
        from sepset.sampling.mcmc_estimates import estimate_from_chains

        model = self._model
        drawer = self._drawer
        options = self._options
        evidence = query.evidence
        may_be_impossible = not model.normalized or bool(evidence.observed)
        if isinstance(model, PairwiseMRF) and not model.has_zeros and evidence.log_weights is None:
            may_be_impossible = False  # so its array form need not be built
        if may_be_impossible and not ReducedModel.from_evidence(model.arrays, evidence).is_feasible:
            if isinstance(query, queries.LogPartition):
                return Answer(-math.inf, stderr=0.0)
            raise evidence.impossible()

        rng = np.random.default_rng(getattr(query, "seed", options.get("seed")))
        has_chains = hasattr(drawer, "start")
        has_independent_draws = hasattr(drawer, "draw") or hasattr(drawer, "focus")
        if isinstance(query, queries.LogPartition) and not has_independent_draws:
            raise Unsupported("This sampler only runs Markov chains, which cannot estimate log Z.")
        if isinstance(query, queries.Trace) and not has_chains:
            raise Unsupported("This sampler's draws are independent, so it has no chains. Use sample, or 'gibbs'.")
        if isinstance(query, queries.LogPartition) or not has_chains:
            return estimate_from_draws(model, drawer, query, options, rng)
        if not isinstance(query, queries.ExpectedCounts):
            return estimate_from_chains(model, drawer, query, options, rng)

        # The value of `ExpectedCounts` includes log Z, which the chains cannot estimate.
        if not has_independent_draws:
            counts = estimate_from_chains(model, drawer, query, options, rng)
            return counts._replace(value=(counts.value, math.nan))
        with options.budget().allocate_fraction(0.5):
            counts = estimate_from_chains(model, drawer, query, options, rng)
        log_partition = estimate_from_draws(model, drawer, queries.LogPartition(evidence), options, rng)
        is_converged = counts.converged and log_partition.converged
        return counts._replace(value=(counts.value, log_partition.value), converged=is_converged)


class _CheckedSamplingSolver(SamplingSolver):
    """A solver for a plugin's drawer, whose errors about invalid output name the sampler."""

    def __init__(self, sampler_name: str, model: Model, drawer: CheckedDrawer, options: Options) -> None:
        super().__init__(model, drawer, options)
        self._sampler_name = sampler_name

    def answer(self, query: Any) -> Answer:
        """Estimate the answer to a validated query."""
        try:
            return super().answer(query)
        except SamplerOutputError as error:
            raise _create_output_error(self._sampler_name, error).with_traceback(error.__traceback__) from None

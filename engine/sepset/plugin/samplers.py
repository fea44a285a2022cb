"""The protocols of samplers: independent draws and Markov chains."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from sepset.plugin.assessment import Assessment
from sepset.runtime.options import Options

if TYPE_CHECKING:
    from sepset.data.evidence import Evidence
    from sepset.models.base import Model
    from sepset.queries import Query
    from sepset.utils.typing import Codes, Floats

__all__ = ["ChainStarter", "Chains", "Drawer", "Draws", "Sampler"]


class Draws(NamedTuple):
    """Independent draws that agree with the hard evidence.

    Attributes
    ----------
    codes : ndarray of shape (variable_count, draw_count)
        The state index of each variable in each draw.
    log_weights : ndarray of shape (draw_count,), optional
        The log importance weights: log(factor product * evidence likelihood / proposal probability). None if the
        draws come from the posterior itself.
    """

    codes: Codes
    log_weights: Floats | None = None


class Drawer(Protocol):
    """The state for one model of a sampler that generates independent draws.

    Attributes
    ----------
    focus : callable, optional
        `focus(evidence, targets)` returns the drawer for one query, which needs only the variables with the indices
        `targets`, or all variables if `targets` is None.
    variables : ndarray, optional
        The variable index of each row of the codes, if the rows are not all variables in order.
    log_bound : float, optional
        An upper bound on the log weights, with which rejection sampling gives exact draws.
    posterior_weights : callable, optional
        `posterior_weights(seed)` returns the log weights that some states from the posterior would have as draws.
        They show whether the proposal misses a region of the posterior. Without them, an estimate does not converge
        until `log_bound` rules that out.
    operations : float, optional
        The cost of one draw.
    least_shard : int, optional
        The smallest number of draws that justifies a call of `draw`.
    """

    def draw(self, evidence: Evidence, count: int, seed: int) -> Draws:
        """Generate draws that depend only on the arguments.

        Parameters
        ----------
        evidence : Evidence
            The checked evidence.
        count : int
            The number of draws.
        seed : int
            The seed of the random number generator.

        Returns
        -------
        Draws
            The draws, with importance weights unless they come from the posterior.
        """


class Chains(Protocol):
    """A batch of independent Markov chains that are advanced together, by one call at a time.

    Attributes
    ----------
    count : int
        The number of chains.
    operations : float
        The cost of one sweep of all the chains, in the unit of `Cost.operations`. It must be within a factor of ten of
        the nanoseconds that a sweep takes.
    call_operations : float, optional
        The fixed cost of a call of `advance`, such as launching a kernel and copying `sums` from a device. Sepset then
        makes fewer and longer calls.
    dispersed : bool, optional
        False if the chains share their initial states. They then never count as converged.
    has_mixed : bool, optional
        The result of the sampler's own test of mixing, for a slow quantity that the marginals do not reveal. The chains
        do not count as converged while it is False.
    create_sums, add_moments : callable, optional
        Methods that keep the sums for marginals on a device. `create_sums()` returns an accumulator of zeros, which
        `advance` then receives as `sums`, and whose method `fill(0)` resets it. `add_moments(segments, moments)`
        receives pairs of a list of accumulators and the number of sweeps in them. For each pair and each chain, with s
        as a state's total in those accumulators, it adds s to `moments[state, 0]` and s * s / sweep_count to
        `moments[state, 1]`.
    task_count : int, optional
        The number of threads that can share one sweep of this batch. The default is 1.
    set_pool : callable, optional
        Required if `task_count` exceeds 1. Sepset divides its threads among the batches, and calls `set_pool(pool)`
        with the `ThreadPool` that the next calls of `advance` may use. No result may depend on its thread count. On an
        executor the method is not called, and the pool must not be pickled with the batch.
    shared : tuple, optional
        The objects that all batches reference. An executor receives them once, and not with each task.
    """

    count: int
    operations: float

    def advance(self, sweeps: int, sums: Floats | None) -> None:
        """Advance every chain.

        Parameters
        ----------
        sweeps : int
            The number of sweeps.
        sums : ndarray of shape (state_count, chain_count) or None
            A C-contiguous accumulator of float64, or None during the warm-up and between recorded states. Each sweep
            adds the indicator or the conditional probability of each state to it, also for observed variables.
        """

    def codes(self) -> Codes:
        """Return the current state of every chain.

        Returns
        -------
        ndarray of shape (variable_count, chain_count)
            The state index of each variable.
        """


class ChainStarter(Protocol):
    """The state for one model of a Markov chain sampler."""

    def start(self, evidence: Evidence, seed: int) -> Iterable[Sequence[Chains]]:
        """Initialize chains at dispersed states with nonzero probability.

        Parameters
        ----------
        evidence : Evidence
            The checked evidence.
        seed : int
            The seed of the random number generator.

        Returns
        -------
        iterable of sequences of Chains
            Alternative lists of chain batches, with increasingly powerful moves. The next list is requested if the
            current chains fail to mix. If the option `chains` is set, each list must have that many chains in total.
        """


class Sampler(Protocol):
    """A backend that only generates draws, from which Sepset computes estimates and standard errors.

    Attributes
    ----------
    name : str
        The name that selects the sampler in `infer`.
    options : tuple of str, optional
        The names of its own options. Every sampler takes `seed`, `samples`, `time_limit` and `tolerance`, and one with
        chains also `iterations` and `chains`.
    has_chains : bool, optional
        False if its draws are independent. `infer` then rejects `iterations` and `chains`, instead of the first query.
    device : str, optional
        The device that it runs on, such as "cuda". Unless it is named, it is then used only if the option `device` has
        that value.
    """

    name: str

    def assess(self, model: Model, query: Query[Any], options: Options) -> Assessment:
        """Estimate the cost of one draw, or of one sweep of one chain.

        Parameters
        ----------
        model : Model
            The model.
        query : Query
            The checked query.
        options : Options
            The options of the `Inference` object.

        Returns
        -------
        Cost, Declined or Deferred
            The assessment. A cost is `exact` if the draws for a `Sample` query come from the posterior itself.
        """

    def prepare(self, model: Model, options: Options) -> Drawer | ChainStarter:
        """Create the sampler's state for a model. Each `Inference` object keeps one for all its queries.

        Parameters
        ----------
        model : Model
            The model.
        options : Options
            The options of the `Inference` object.

        Returns
        -------
        Drawer or ChainStarter
            The object that generates independent draws, or that initializes Markov chains.
        """

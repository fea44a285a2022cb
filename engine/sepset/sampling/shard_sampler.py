"""Generation of a sampler's independent draws for one query, in shards that run on threads or on an executor."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sepset.data.evidence import Evidence
from sepset.errors import NotConverged
from sepset.models.base import Model
from sepset.plugin import Draws
from sepset.runtime.budget import OPERATIONS_PER_SECOND, Budget
from sepset.runtime.options import Options
from sepset.runtime.thread_pool import ThreadPool
from sepset.sampling.importance_weights import MIN_EFFECTIVE_SAMPLE_SIZE, WeightSums
from sepset.utils.typing import Floats

if TYPE_CHECKING:
    from sepset.runtime.executors.base import RemoteHandle

# The size of a shard, which is rounded up to a power of two.
_SHARD_OPERATIONS = 1e7
_SHARD_BYTES = 2e6
_SHARDS_PER_MEMORY_LIMIT = 64
_DEFAULT_MIN_SHARD_DRAWS = 8
_MAX_SHARD_DRAWS = 1 << 14
_DEFAULT_DRAW_OPERATIONS = 4.8e3  # for a drawer without `operations`: about four million draws fit the default budget

# The cost of a call of the drawer's `posterior_weights`.
_MIN_POSTERIOR_CHECK_OPERATIONS = 5e7
_MAX_POSTERIOR_CHECK_FRACTION = 0.15  # of the remaining budget

# Tasks for an executor.
_MIN_OPERATIONS_PER_RESULT_BYTE = 10  # cheaper results are computed faster than they are transferred
_MAX_TASK_RESULT_BYTES = 3e7
_MAX_TASK_TIME_FRACTION = 0.05  # of the remaining time


class _DrawRange(NamedTuple):
    """The draws of one shard."""

    draw_count: int
    start_index: int


class ShardSampler:
    """A source of shards of draws, whose sizes and seeds do not depend on the number of threads."""

    def __init__(
        self, model: Model, drawer: Any, query: Any, options: Options, pool: ThreadPool, rng: np.random.Generator
    ) -> None:
        self.model = model
        self._drawer = drawer
        self._evidence = query.evidence
        self._pool = pool
        self._rng = rng
        self._budget = options.budget()
        self._cluster = options.cluster
        self.draw_operations: float = getattr(drawer, "operations", _DEFAULT_DRAW_OPERATIONS)
        shard_bytes = min(_SHARD_BYTES, options.memory_limit / _SHARDS_PER_MEMORY_LIMIT)
        shard_size = min(_SHARD_OPERATIONS / self.draw_operations, shard_bytes / len(model.domain))
        shard_size = max(shard_size, getattr(drawer, "least_shard", _DEFAULT_MIN_SHARD_DRAWS))
        self.shard_size = int(min(2 ** math.ceil(math.log2(shard_size)), _MAX_SHARD_DRAWS))
        self.requested_count: int | None = options.get("samples")
        self.log_bound: float | None = getattr(drawer, "log_bound", None)
        self.draw_count = 0
        self._posterior_log_weights: Floats | None = None

    @property
    def remaining_draw_count(self) -> float:
        """The number of draws that the option `samples`, or else the budget, still allows."""
        if self.requested_count is None:
            return self._budget.remaining_operations / self.draw_operations
        return self.requested_count - self.draw_count

    def generate_shards[Result](
        self, reduce_shard: Callable[[Draws], Result], result_bytes: float, max_draw_count: float | None = None
    ) -> Iterator[Result]:
        """Yield the result of `reduce_shard` for each shard. It runs where the shard is drawn.

        `result_bytes` is the approximate size of one result. `max_draw_count` replaces the budget's limit on
        operations, but not its time limit.
        """
        budget = self._budget
        if max_draw_count is None and self.requested_count:
            max_draw_count = self.requested_count - self.draw_count
        key = int(self._rng.integers(2**62))  # threads prefetch shards, so a shard cannot take its seed from `_rng`
        draw_shard = partial(_draw_shard, key, reduce_shard)
        shards = self._generate_ranges(max_draw_count)
        for draw_count, result in self._map_shards(draw_shard, shards, result_bytes, max_draw_count):
            self.draw_count += draw_count
            budget.spend_operations(draw_count * self.draw_operations)
            if max_draw_count is None or max_draw_count == math.inf:
                self._pool.advance_to(budget.used_fraction)
            else:
                self._pool.advance_to(self.draw_count / max_draw_count)
            if result is None:
                continue  # this shard ran out of time, but a later one may have finished
            yield result
            if budget.is_expired or (max_draw_count is None and budget.used_fraction >= 1):
                return

    def accumulate_weights(self, shard_sums: WeightSums, total_sums: WeightSums) -> None:
        """Add a shard to `total_sums`, and update its estimate of the posterior mass that the draws have missed.

        The draws' weights cannot reveal that mass. The drawer's `log_bound` can, or where that is too loose, the
        weights of states from the posterior.
        """
        total_sums.merge_sums(shard_sums)
        if not total_sums.is_weighted or total_sums.total_weight == 0:
            return
        log_deficit = math.inf
        if self.log_bound is not None:
            log_deficit = total_sums.estimate_log_deficit(np.array([self.log_bound]))
        if self._posterior_log_weights is None and self._needs_posterior_check(log_deficit):
            self._posterior_log_weights = np.empty(0)
            with contextlib.suppress(NotConverged), self._budget.allocate_fraction(_MAX_POSTERIOR_CHECK_FRACTION):
                self._posterior_log_weights = self._drawer.posterior_weights(int(self._rng.integers(2**62)))
        if self._posterior_log_weights is not None and self._posterior_log_weights.size:
            log_deficit = min(log_deficit, total_sums.estimate_log_deficit(self._posterior_log_weights))
        total_sums.log_deficit = log_deficit if log_deficit < math.inf else 0

    def create_zero_weight_error(self) -> NotConverged:
        """Return the error for a run in which every draw had weight 0."""
        return NotConverged(
            f"None of {self.draw_count:,} draws has nonzero probability given {self._evidence}. "
            "Increase samples or time_limit."
        )

    def _needs_posterior_check(self, log_deficit: float) -> bool:
        """Return whether `posterior_weights` is cheaper than the draws that would make `log_deficit` negligible."""
        if not hasattr(self._drawer, "posterior_weights"):
            return False
        budget = self._budget
        if budget.has_time_limit:
            final_draw_count = self.draw_count + budget.remaining_operations / self.draw_operations
            if final_draw_count <= MIN_EFFECTIVE_SAMPLE_SIZE / 2:
                return False
        extra_draw_count = self.remaining_draw_count
        if not self.requested_count:
            equivalent_draw_count = _MIN_POSTERIOR_CHECK_OPERATIONS / self.draw_operations
            extra_draw_count = min(extra_draw_count, equivalent_draw_count - self.draw_count)
        return log_deficit * MIN_EFFECTIVE_SAMPLE_SIZE > 1 + max(extra_draw_count, 0) / self.draw_count

    def _generate_ranges(self, max_draw_count: float | None) -> Iterator[_DrawRange]:
        """Yield consecutive shards until `max_draw_count` is reached or, after the first, the budget expires."""
        draw_limit = math.inf if max_draw_count is None else max_draw_count
        start_index = 0
        while start_index < draw_limit and not (start_index and self._budget.is_expired):
            yield _DrawRange(int(min(self.shard_size, draw_limit - start_index)), start_index)
            start_index += self.shard_size

    def _map_shards(
        self,
        draw_shard: Callable[..., Any],
        shards: Iterator[_DrawRange],
        result_bytes: float,
        max_draw_count: float | None,
    ) -> Iterator[Any]:
        """Yield `draw_shard` of each shard, in order.

        The first shards are drawn locally, since they may suffice. An executor's tasks then grow with the job.
        """
        cluster = self._cluster
        shard_operations = self.shard_size * self.draw_operations
        draw_local_shard = partial(draw_shard, self._drawer, self._evidence)
        if cluster is None or shard_operations < _MIN_OPERATIONS_PER_RESULT_BYTE * result_bytes:
            yield from self._pool.map(draw_local_shard, shards)
            return
        yield from self._pool.map(draw_local_shard, islice(shards, cluster.compute_task_size(0, shard_operations)))

        def generate_calls() -> Iterator[tuple[tuple[RemoteHandle], tuple[Any, ...]]]:
            while True:
                if max_draw_count is None or max_draw_count == math.inf:
                    expected_shard_count = self.draw_count / self.shard_size
                else:
                    expected_shard_count = max_draw_count / self.shard_size
                max_task_operations = _MAX_TASK_TIME_FRACTION * self._budget.remaining_seconds * OPERATIONS_PER_SECOND
                shard_count = min(
                    cluster.compute_task_size(expected_shard_count, shard_operations),
                    _MAX_TASK_RESULT_BYTES / result_bytes,
                    max_task_operations / shard_operations,
                )
                task_shards = list(islice(shards, int(max(shard_count, 1))))
                if not task_shards:
                    return
                yield (self._drawer_handle,), (draw_shard, task_shards, self._budget)

        for task_results in cluster.map(_draw_task_shards, generate_calls()):
            yield from task_results

    @cached_property
    def _drawer_handle(self) -> RemoteHandle:
        """The drawer and the evidence, which are sent to the workers once."""
        assert self._cluster is not None
        return self._cluster.store_value((self._drawer, self._evidence))


def _draw_shard[Result](
    key: int, reduce_shard: Callable[[Draws], Result], drawer: Any, evidence: Evidence, shard: _DrawRange
) -> tuple[int, Result | None]:
    """Return a shard's draw count and reduction, or (0, None) if the drawer ran out of time."""
    seed = int(np.random.SeedSequence([key, shard.start_index]).generate_state(1, np.uint64)[0] >> 1)
    draws = drawer.draw(evidence, shard.draw_count, seed)
    if not draws.codes.shape[1]:
        return 0, None
    return shard.draw_count, reduce_shard(draws)


def _draw_task_shards(
    drawer_and_evidence: tuple[Any, Evidence], draw_shard: Callable[..., Any], shards: list[_DrawRange], budget: Budget
) -> list[Any]:
    """Draw shards in sequence on a worker, until the budget expires."""
    return [draw_shard(*drawer_and_evidence, shard) for shard in shards if not budget.is_expired]

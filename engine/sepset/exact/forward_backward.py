"""The driver of the forward-backward kernels: scaled linear space where it is exact, and log space otherwise."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sepset.runtime.thread_pool import ThreadPool
from sepset.utils.numerics import log_allowing_zero
from sepset_kernels.exact import forward_backward as kernels
from sepset_kernels.exact.forward_backward import MIN_LINEAR_TRANSITION, ChainArrays
from sepset_kernels.jit import Codes, Flags, Floats
from sepset_kernels.simd import LANE_COUNT

_CHUNK_OPERATIONS = 2e8  # the work of one kernel call, after which KeyboardInterrupt is handled
_STEP_OVERHEAD_OPERATIONS = 50
_MIN_LINEAR_LOG_EMISSION = -350.0  # the product of two smaller weights could underflow
_EMPTY_MATRIX = np.empty((0, 0))
_EMPTY_VECTOR = np.empty(0)


class ForwardBackwardRunner:
    """The forward-backward and Viterbi algorithms for concatenated sequences that share one transition matrix.

    Call `run_forward` before any other method.

    Parameters
    ----------
    initial_weights : ndarray of shape (state_count,)
        The weight of each state at the start of a sequence, at most 1.
    transitions : ndarray of shape (state_count, state_count)
        The weight of the transition from the row's state to the column's, at most 1.
    log_emissions : ndarray of shape (row_count, state_count)
        Rows of log weights of the states, at most 0.
    emission_rows : int32 ndarray of shape (step_count,)
        The row of `log_emissions` for each step.
    is_sequence_start : bool ndarray of shape (step_count + 1,)
        Whether each step starts a sequence. The last entry must be True.
    """

    def __init__(
        self,
        initial_weights: Floats,
        transitions: Floats,
        log_emissions: Floats,
        emission_rows: Codes,
        is_sequence_start: Flags,
    ) -> None:
        self._transitions = transitions
        self._linear_tables = (initial_weights, transitions, transitions.T)
        self._log_emissions = log_emissions
        self._step_arrays = (emission_rows, is_sequence_start)
        self._state_count = initial_weights.size
        self._step_count = emission_rows.size
        self._normalizers = np.empty(emission_rows.size)
        self._scratch = np.zeros(3 * (initial_weights.size + LANE_COUNT))

    def run_forward(self, out: Floats, maximize: bool = False) -> float:
        """Run the forward pass.

        Parameters
        ----------
        out : ndarray of shape (step_count * state_count + LANE_COUNT,)
            Receives the forward messages. The `LANE_COUNT` entries after them are overwritten too.
        maximize : bool, default False
            Whether to maximize over the paths, as in the Viterbi algorithm, instead of summing over them.

        Returns
        -------
        float
            The log partition function, or the log weight of the best path.
        """
        self._messages = out
        log_emissions = self._log_emissions
        self._is_linear = not maximize and all(
            table.min(where=table > 0, initial=1) >= MIN_LINEAR_TRANSITION for table in self._linear_tables
        )
        if self._is_linear:
            # The first test is faster, and usually suffices.
            emissions_may_underflow = bool(
                log_emissions.min() < _MIN_LINEAR_LOG_EMISSION
                and log_emissions.min(where=log_emissions > -np.inf, initial=0) < _MIN_LINEAR_LOG_EMISSION
            )
            self._chain = self._build_chain([*self._linear_tables, np.exp(log_emissions)], 0.0)
            log_total = self._sum_over_chunks(
                lambda start, stop: kernels.run_forward_pass(
                    self._chain, start, stop, emissions_may_underflow, out, self._normalizers, self._scratch
                )
            )
            if log_total < math.inf:
                return log_total
        self._is_linear = False
        self._chain = self._build_log_chain()
        return self._sum_over_chunks(
            lambda start, stop: kernels.run_log_forward_pass(
                self._chain, start, stop, maximize, out, self._normalizers, self._scratch
            )
        )

    def run_backward(self, step_weights: Floats = _EMPTY_VECTOR, transition_counts: Floats = _EMPTY_MATRIX) -> None:
        """Run the backward pass, which replaces the forward messages in `out` by the posterior marginals.

        Parameters
        ----------
        step_weights : ndarray of shape (step_count,), optional
            A multiplier for the transition counts of each step.
        transition_counts : ndarray of shape (state_count, padded_count), optional
            The kernels' accumulator of transition counts. Use `compute_transition_counts` to obtain the counts.
        """

        def run_chunk(start: int, stop: int) -> None:
            chain = self._chain
            if self._is_linear:
                kernels.run_backward_pass(
                    chain,
                    start,
                    stop,
                    self._messages,
                    self._normalizers,
                    self._scratch,
                    step_weights,
                    transition_counts,
                )
            else:
                kernels.run_log_backward_pass(
                    chain, start, stop, self._messages, self._scratch, step_weights, transition_counts
                )

        self._sum_over_chunks(run_chunk, direction=-1)

    def compute_log_message(self, step: int) -> Floats:
        """Return the normalized forward message of one step. Call this before the backward pass.

        Parameters
        ----------
        step : int
            The index of the step.

        Returns
        -------
        ndarray of shape (state_count,)
            The logarithm of the message.
        """
        message = self._messages[step * self._state_count : (step + 1) * self._state_count]
        return log_allowing_zero(message / self._normalizers[step]) if self._is_linear else message.copy()

    def get_step_log_normalizers(self) -> Floats:
        """Return each step's term of the result of `run_forward`.

        Returns
        -------
        ndarray of shape (step_count,)
            The log normalizer of each forward message.
        """
        return np.log(self._normalizers) if self._is_linear else self._normalizers

    def compute_transition_counts(self, step_weights: Floats) -> Floats:
        """Run the backward pass, and return the expected count of each transition.

        Parameters
        ----------
        step_weights : ndarray of shape (step_count,) or (0,)
            A multiplier for the counts of each step. An empty array gives every step the weight 1.

        Returns
        -------
        ndarray of shape (state_count, state_count)
            The expected counts, from the row's state to the column's.
        """
        padded_counts = np.zeros(self._chain.transitions.shape)
        self.run_backward(step_weights, padded_counts)
        counts = padded_counts[:, : self._state_count]
        if self._is_linear:
            return np.where(self._transitions > 0, counts, 0) * self._transitions
        return counts

    def trace_paths(self, path_count: int = 1, rng: np.random.Generator | None = None) -> Codes:
        """Return paths by backward sampling, or the Viterbi path after a forward pass with `maximize`.

        Parameters
        ----------
        path_count : int, default 1
            The number of paths.
        rng : numpy.random.Generator, optional
            The source of random numbers. Without it, each step takes its best state.

        Returns
        -------
        int32 ndarray of shape (step_count, path_count)
            The states of each path.
        """
        log_chain = self._build_log_chain()
        paths = np.empty((self._step_count, path_count), np.int32)
        log_messages = self._messages
        if self._is_linear:
            log_messages = log_allowing_zero(self._messages[: self._step_count * self._state_count])

        def trace_chunk(start: int, stop: int) -> None:
            uniforms = _EMPTY_MATRIX if rng is None else rng.random((stop - start, path_count))
            kernels.trace_paths(log_chain, start, stop, log_messages, uniforms, paths, self._scratch)

        self._sum_over_chunks(trace_chunk, direction=-1, extra_operations=10.0 * self._state_count * path_count)
        return paths

    def _build_log_chain(self) -> ChainArrays:
        return self._build_chain([*map(log_allowing_zero, self._linear_tables), self._log_emissions], -np.inf)

    def _build_chain(self, tables: list[Floats], fill_value: float) -> ChainArrays:
        return ChainArrays._make([*(pad_rows(table, fill_value) for table in tables), *self._step_arrays])

    def _sum_over_chunks(
        self, run_chunk: Callable[[int, int], Any], direction: int = 1, extra_operations: float = 0
    ) -> float:
        """Return the sum of `run_chunk(start, stop)` over ranges of steps, and stop early if it becomes infinite."""
        step_operations = extra_operations + self._state_count**2 + _STEP_OVERHEAD_OPERATIONS
        chunk_size = max(int(_CHUNK_OPERATIONS / step_operations), 1)
        total = 0.0
        with ThreadPool(1, self._step_count) as progress:
            for start in range(0, self._step_count, chunk_size)[::direction]:
                total += run_chunk(start, min(start + chunk_size, self._step_count)) or 0
                if math.isinf(total):
                    break
                progress.advance(chunk_size)
        return total


def pad_rows(table: Floats, fill_value: float) -> Floats:
    """Return a copy of `table` whose last axis is padded with `fill_value` to a multiple of `LANE_COUNT`."""
    padded_count = -(-table.shape[-1] // LANE_COUNT) * LANE_COUNT
    out = np.full((*table.shape[:-1], padded_count), fill_value)
    out[..., : table.shape[-1]] = table
    return out

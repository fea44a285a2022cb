"""Exact queries about frames. Threads encode and process shards of rows, which run in blocks of `lane_count` rows."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np

from sepset import queries
from sepset.data.cases import Cases
from sepset.exact.cpu_workspace import CpuWorkspace
from sepset.exact.plan import Plan
from sepset.exact.row_outputs import RowOutputs
from sepset.exact.runner import PlanRunner, should_use_row_kernel
from sepset.exact.workspace import Workspace
from sepset.runtime.thread_pool import ThreadPool
from sepset.utils.typing import Codes, Floats
from sepset_kernels.semirings import LINEAR

_MIN_SHARD_OPERATIONS = 4e6  # large enough to amortize the dispatch to a thread
_PREFERRED_SHARD_COUNT = 64  # longer shards amortize the Python overhead of encoding each column
_MAX_SHARD_OPERATIONS = 1e8
_MAX_SHARD_CELL_COUNT = 1 << 21
_MIN_SHARD_ROW_COUNT = 1 << 10  # of a wide frame; with fewer, the overhead of each column would dominate
_SHARD_MEMORY_FRACTION = 1 / 256  # of `memory_limit`, for the codes of one shard
_MIN_SEPARATELY_ENCODED_ROW_COUNT = 1 << 13


class _Shard(NamedTuple):
    """The rows of one thread's task."""

    rows: range
    codes: Codes | None
    """(column_count, len(rows)), or None if the task encodes the rows."""


def compute_row_log_partitions(runner: PlanRunner, query: queries.RowLogPartition) -> Floats:
    """Return the log partition function under each row's evidence, with shape (row_count,)."""
    log_totals = np.empty(len(query.cases))
    _process_rows(runner, query.cases, RowOutputs(log_totals))
    return log_totals


def compute_row_posteriors(runner: PlanRunner, query: queries.PredictProba) -> Floats:
    """Return the target's posterior in each row, with shape (row_count, state_count). An impossible row gives NaN."""
    target = query.targets[0]
    posteriors = np.zeros((len(query.cases), runner.plan.variables["full_size"][target]))
    feasible_states = runner.plan.reduced_model.get_feasible_states(target)
    _process_rows(runner, query.cases, RowOutputs(posteriors=posteriors, root_states=feasible_states))
    return posteriors


def compute_row_counts(runner: PlanRunner, query: queries.RowCounts) -> tuple[Floats, Floats]:
    """Return the factors' expected counts summed over the weighted rows, and each row's log partition function."""
    output_starts = runner.plan.cell_starts
    log_totals = np.empty(len(query.cases))
    counts = np.zeros(output_starts[-1])
    row_weights = np.require(query.weights, np.float64, ["C_CONTIGUOUS", "WRITEABLE"])  # for one kernel signature
    outputs = RowOutputs(log_totals, row_weights=row_weights, output_starts=output_starts, counts=counts)
    _process_rows(runner, query.cases, outputs)
    return counts, log_totals


def get_rows_per_shard(plan: Plan) -> int:
    """Return the fewest rows that are worth a thread's task, which is a multiple of the plan's lane count."""
    return plan.lane_count * max(int(_MIN_SHARD_OPERATIONS / plan.operations), 1)


def choose_shard_size(runner: PlanRunner, cases: Cases) -> int:
    """Return the number of rows in each shard of `cases`, which is a multiple of the plan's lane count."""
    plan = runner.plan
    max_cell_count = min(_MAX_SHARD_CELL_COUNT, _SHARD_MEMORY_FRACTION * runner.limits.memory)
    max_row_count = max(max_cell_count / max(len(cases.discrete_indices), 1), _MIN_SHARD_ROW_COUNT)
    row_count = min(max(cases.planned_row_count / _PREFERRED_SHARD_COUNT, get_rows_per_shard(plan)), max_row_count)
    block_count = min(-(-row_count // plan.lane_count), _MAX_SHARD_OPERATIONS / plan.operations)
    return plan.lane_count * max(int(block_count), 1)


def _process_rows(runner: PlanRunner, cases: Cases, outputs: RowOutputs) -> None:
    """Fill `outputs` for all rows. The counts of the shards are added in their order."""
    plan = runner.plan
    is_single_block = cases.planned_row_count <= plan.lane_count
    divides_steps = runner.divides_steps or (is_single_block and not plan.is_single_call)
    uses_row_kernel = not (divides_steps or runner.uses_device_memory)
    uses_row_kernel &= should_use_row_kernel(plan, cases.planned_row_count)
    shard_size = choose_shard_size(runner, cases)
    terms_per_row = plan.term_count / plan.lane_count
    thread_count = runner.limits.threads
    run_semaphore: AbstractContextManager[object] = nullcontext()
    if runner.uses_device_memory:  # the threads that wait for the device encode further shards
        run_semaphore = threading.Semaphore(runner.max_concurrent_runs)
    elif not divides_steps:
        thread_count = runner.max_concurrent_runs

    def process_shard(shard: _Shard) -> tuple[int, Floats]:
        rows = shard.rows
        codes = cases.encode_rows(rows) if shard.codes is None else shard.codes
        shard_outputs = outputs.select_rows(rows)._replace(counts=np.zeros(outputs.counts.size))
        completed_count = _run_row_kernel(runner, codes, shard_outputs) if uses_row_kernel else 0
        if completed_count < len(rows):
            remaining_outputs = shard_outputs.select_rows(range(completed_count, len(rows)))
            with run_semaphore:
                _run_blocks(runner, codes[:, completed_count:], remaining_outputs, pool if divides_steps else None)
        return len(rows), shard_outputs.counts

    with ThreadPool(thread_count, terms_per_row * len(cases)) as pool:
        map_function = map if divides_steps else pool.map
        for row_count, shard_counts in map_function(process_shard, _iter_shards(cases, shard_size)):
            pool.advance(0 if divides_steps else terms_per_row * row_count)
            np.add(outputs.counts, shard_counts, out=outputs.counts)


def _iter_shards(cases: Cases, shard_size: int) -> Iterator[_Shard]:
    """Yield the shards. Short ones are encoded here in longer batches, and long ones by the threads that run them."""
    if shard_size >= _MIN_SEPARATELY_ENCODED_ROW_COUNT:
        for first_row in range(0, len(cases), shard_size):
            yield _Shard(range(first_row, min(first_row + shard_size, len(cases))), None)
        return
    for first_row, codes in cases.iter_batches(multiple_of=shard_size):
        for start in range(0, codes.shape[1], shard_size):
            stop = min(start + shard_size, codes.shape[1])
            yield _Shard(range(first_row + start, first_row + stop), codes[:, start:stop])


def _run_row_kernel(runner: PlanRunner, codes: Codes, outputs: RowOutputs) -> int:
    """Process rows in one kernel call as far as linear space allows, and return their number."""
    with runner.borrow_workspace(LINEAR) as workspace:
        if type(workspace) is not CpuWorkspace:
            return 0
        return workspace.run_row_blocks(np.require(codes, np.int8, ["C_CONTIGUOUS", "WRITEABLE"]), outputs)


def _run_blocks(runner: PlanRunner, codes: Codes, outputs: RowOutputs, pool: ThreadPool | None) -> None:
    """Process rows block by block, through the interface of any workspace. codes: (column_count, row_count)."""
    lane_count = runner.plan.lane_count
    block_outputs = outputs
    row_count = 0

    def iter_blocks() -> Iterator[Codes]:
        nonlocal block_outputs, row_count
        for start in range(0, codes.shape[1], lane_count):
            row_count = min(lane_count, codes.shape[1] - start)
            block_outputs = outputs.select_rows(range(start, start + row_count))
            yield runner.prepare_codes(codes[:, start : start + row_count])

    def process_current_block(workspace: Workspace) -> None:
        _process_block(workspace, row_count, block_outputs)

    for _ in runner.map_inputs(iter_blocks(), None, process_current_block, LINEAR, pool):
        pass


def _process_block(workspace: Workspace, row_count: int, outputs: RowOutputs) -> None:
    """Run the passes on a workspace's evidence, whose first `row_count` lanes are the rows of `outputs`."""
    counts = np.zeros(outputs.counts.size)  # a run that is repeated in log space must leave nothing behind
    if outputs.row_weights.size:  # a plan for counts also answers queries that need only the upward pass
        workspace.row_weights[:row_count] = outputs.row_weights
        workspace.row_weights[row_count:] = 0
        workspace.add_posteriors(outputs.output_starts, counts)
    else:
        workspace.run_upward_pass()
    log_totals, posteriors = workspace.compute_root_posterior()
    np.add(outputs.counts, counts, out=outputs.counts)
    if outputs.log_totals.size:
        outputs.log_totals[:] = log_totals[:row_count]
    if outputs.posteriors.size:
        outputs.posteriors[:, outputs.root_states] = posteriors[:, :row_count].T
        outputs.posteriors[log_totals[:row_count] == -np.inf] = np.nan

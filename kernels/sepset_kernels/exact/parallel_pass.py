"""A pass of a contraction program that several threads share.

A *job* is either a sequence of small steps, which is one task, or a large step that is divided into several. The jobs
of a *level* are independent of each other. Each level has a phase that computes the tables. Further phases follow if
copies of an adjoint must be added up, or if the result of a divided step must be rescaled.
"""

import math

import numpy as np

from sepset_kernels.exact.contraction import WHOLE_STEP, StepPart
from sepset_kernels.exact.interpreter import propagate_adjoint_bounds, run_downward_steps, run_upward_steps
from sepset_kernels.exact.rescaling import divide_entries, find_extremes, propagate_bounds, record_scale
from sepset_kernels.jit import Flags, Floats, Indices, Record, Records, create_record_dtype, get_pointer, helper, kernel
from sepset_kernels.semirings import Semiring, add_values, get_zero
from sepset_kernels.task_queue import TaskQueue, claim_task, get_claimed_task, stop_tasks

JOB_DTYPE = create_record_dtype(
    start_position=np.int64,  # its steps are steps[start_position:stop_position]
    stop_position=np.int64,
    first_task=np.int64,
    task_count=np.int64,
    index_in_level=np.int64,
    division=np.int64,  # one of the constants below
    accumulator_offset=np.int64,  # of the first task's copy of the adjoint of `b`
    rescaled_outputs=np.int64,  # written by the pass: a bit for each output that must be rescaled
)

LEVEL_DTYPE = create_record_dtype(
    start_task=np.int64,
    stop_task=np.int64,
    has_accumulators=np.bool_,
    needs_rescaling=np.bool_,  # written by the pass; initially False
)

# How a step is divided among the tasks of its job.
BY_BLOCKS = 0  # into ranges of blocks, which write no common entry
BY_BLOCKS_WITH_ACCUMULATORS = 1  # into ranges of blocks, each with its own copy of the adjoint of `b`
BY_OPERAND_B = 2  # into ranges of `b`, each with the blocks that read it

ACCUMULATOR_PADDING = 16
"""The unused entries after each copy of an adjoint, so that two tasks do not write the same cache line."""

# The phases of a level that follow its computation.
_ADD_ACCUMULATORS = 1
_FIND_EXTREMES = 2
_RESCALE = 3


@kernel(interpretable=True)  # so that it shares the compiled helpers of `run_program`
def run_parallel_pass(
    queue: TaskQueue,
    thread_index: int,
    levels: Records,
    jobs: Records,
    task_jobs: Indices,
    start_task: int,
    stop_task: int,
    is_downward: bool,
    nodes: Records,
    steps: Indices,
    offset_table: Indices,
    buffer: Floats,
    table_bounds: Records,
    log_scales: Floats,
    scratch: Floats,
    accumulators: Floats,
    extremes: Floats,
    is_out_of_range: Flags,
    semiring: Semiring,
) -> None:
    """Run the tasks from `start_task` to `stop_task`, and finish each of `levels` whose last task is among them.

    levels: (level_count,), those that have such tasks. jobs: (job_count,). task_jobs: (task_count,), job indices.
    nodes, steps, offset_table, buffer, table_bounds: as in `run_program`.
    log_scales: (most jobs in a level, lane_count), accumulated at each job's `index_in_level`.
    scratch: (thread_count, at least max_width). accumulators: (the most that a level needs,), scratch.
    extremes: (most tasks in a level, 2, lane_count, 2), scratch: those of each task's range of each output.
    is_out_of_range: (1,), set if linear space could underflow or overflow.
    """
    for level in levels:
        first_task = level.start_task if level.start_task > start_task else start_task
        task_count = (level.stop_task if level.stop_task < stop_task else stop_task) - first_task
        while claim_task(queue, thread_index, task_count):
            task = first_task + get_claimed_task(queue, thread_index)
            job = jobs[task_jobs[task]]
            job_steps = steps[job.start_position : job.stop_position]
            is_whole = job.task_count == 1
            task_index = task - job.first_task
            part = WHOLE_STEP if is_whole else _get_step_part(job, task_index, nodes, job_steps[0], is_downward)
            job_scales = log_scales[job.index_in_level]
            if is_downward:
                b_size = nodes[nodes[job_steps[0]].operand_b].size
                start = job.accumulator_offset + task_index * (b_size + ACCUMULATOR_PADDING)
                accumulator = accumulators[start : start + b_size * (job.division == BY_BLOCKS_WITH_ACCUMULATORS)]
                is_in_range = run_downward_steps(
                    nodes,
                    job_steps,
                    offset_table,
                    buffer,
                    table_bounds,
                    job_scales,
                    scratch[thread_index],
                    part,
                    is_whole,
                    accumulator,
                    semiring,
                )
            else:
                is_in_range = run_upward_steps(
                    nodes,
                    job_steps,
                    offset_table,
                    buffer,
                    table_bounds,
                    job_scales,
                    scratch[thread_index],
                    part,
                    is_whole,
                    semiring,
                )
            if not is_in_range:
                is_out_of_range[0] = True
                stop_tasks(queue)
            elif task_index == 0 and not is_whole:
                job.rescaled_outputs = _propagate_output_bounds(
                    nodes, job_steps[0], table_bounds, is_downward, semiring
                )
                if job.rescaled_outputs:
                    level.needs_rescaling = True

        for phase in range(_ADD_ACCUMULATORS, _RESCALE + 1):
            is_needed = level.has_accumulators if phase == _ADD_ACCUMULATORS else level.needs_rescaling
            if not is_needed or level.stop_task > stop_task:
                continue
            while claim_task(queue, thread_index, level.stop_task - level.start_task):
                task = level.start_task + get_claimed_task(queue, thread_index)
                job = jobs[task_jobs[task]]
                step_index = steps[job.start_position]
                if phase != _ADD_ACCUMULATORS:
                    job_extremes = extremes[job.first_task - level.start_task :]
                    _rescale_outputs(
                        job,
                        task - job.first_task,
                        phase,
                        is_downward,
                        nodes,
                        step_index,
                        buffer,
                        table_bounds,
                        log_scales[job.index_in_level],
                        job_extremes,
                        semiring,
                    )
                elif job.division == BY_BLOCKS_WITH_ACCUMULATORS:
                    b = nodes[nodes[step_index].operand_b]
                    _add_accumulators(job, task - job.first_task, b, accumulators, buffer, semiring)


@helper
def _get_task_range(count: int, job: Record, task_index: int) -> tuple[int, int]:
    """Return the start and stop of a task's share of `count` items."""
    return count * task_index // job.task_count, count * (task_index + 1) // job.task_count


@helper
def _get_step_part(job: Record, task_index: int, nodes: Records, step_index: int, is_downward: bool) -> StepPart:
    step = nodes[step_index]
    b = nodes[step.operand_b]
    b_block_size = step.outer_size * step.summed_size * (step.width if step.is_elementwise else 1)
    if job.division == BY_OPERAND_B:
        start, stop = _get_task_range(b.size // b_block_size, job, task_index)
        return 0, step.block_count, start * b_block_size, stop * b_block_size
    start, stop = _get_task_range(step.block_count, job, task_index)
    if job.division == BY_BLOCKS and is_downward and b.needs_adjoint:
        return start, stop, start * b_block_size, stop * b_block_size
    return start, stop, 0, b.size


@helper
def _propagate_output_bounds(
    nodes: Records, step_index: int, table_bounds: Records, is_downward: bool, semiring: Semiring
) -> int:
    """Derive the bounds of a step's outputs, and return `rescaled_outputs`.

    The outputs are the step's values, or in the downward pass the adjoints of `a` and of `b`.
    """
    step = nodes[step_index]
    if is_downward:
        rescales_a = propagate_adjoint_bounds(nodes, step_index, step.operand_a, table_bounds, semiring)
        rescales_b = propagate_adjoint_bounds(nodes, step_index, step.operand_b, table_bounds, semiring)
        return rescales_a + 2 * rescales_b
    a_bounds = table_bounds[step.operand_a]
    b_bounds = table_bounds[step.operand_b]
    return 1 if propagate_bounds(table_bounds[step_index], a_bounds, b_bounds, step.summed_size, semiring) else 0


@helper
def _add_accumulators(
    job: Record, task_index: int, b: Record, accumulators: Floats, buffer: Floats, semiring: Semiring
) -> None:
    """Write a task's range of the adjoint of `b`, as the sum of all tasks' copies in their order."""
    start, stop = _get_task_range(b.size, job, task_index)
    adjoint = get_pointer(buffer, b.adjoint_offset + start)
    for entry in range(stop - start):
        total = get_zero(semiring)
        for copy_index in range(job.task_count):
            copy_offset = job.accumulator_offset + copy_index * (b.size + ACCUMULATOR_PADDING)
            total = add_values(semiring, total, accumulators[np.uint64(copy_offset + start + entry)])
        adjoint[entry] = total


@helper
def _rescale_outputs(
    job: Record,
    task_index: int,
    phase: int,
    is_downward: bool,
    nodes: Records,
    step_index: int,
    buffer: Floats,
    table_bounds: Records,
    log_scales: Floats,
    extremes: Floats,
    semiring: Semiring,
) -> None:
    """Find the extremes of a task's range of each output, or in the next phase rescale that range.

    log_scales: (lane_count,), accumulated. extremes: as in `run_parallel_pass`, from the job's first task on.
    """
    for output in range(2):
        if not job.rescaled_outputs >> output & 1:
            continue
        node_index = step_index
        if is_downward:
            node_index = nodes[step_index].operand_b if output else nodes[step_index].operand_a
        node = nodes[node_index]
        table = get_pointer(buffer, node.adjoint_offset if is_downward else node.value_offset)
        lane_count = node.lane_count
        start, stop = _get_task_range(node.size // lane_count, job, task_index)
        for lane in range(lane_count):
            first_entry = start * lane_count + lane
            if phase == _FIND_EXTREMES:
                minimum, maximum = find_extremes(table, first_entry, stop * lane_count, lane_count, semiring)
                extremes[task_index, output, lane, 0] = minimum
                extremes[task_index, output, lane, 1] = maximum
                continue
            minimum = math.inf
            maximum = -math.inf
            for other_task in range(job.task_count):
                other_minimum = extremes[other_task, output, lane, 0]
                other_maximum = extremes[other_task, output, lane, 1]
                minimum = other_minimum if other_minimum < minimum else minimum
                maximum = other_maximum if other_maximum > maximum else maximum
            divide_entries(table, first_entry, stop * lane_count, lane_count, minimum, maximum, semiring)
            if task_index == 0:
                bounds = table_bounds[node_index + nodes.size * is_downward]
                record_scale(node, lane, minimum, maximum, bounds, log_scales, semiring)

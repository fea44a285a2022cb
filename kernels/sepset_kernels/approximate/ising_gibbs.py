"""Single-site Gibbs sampling of binary pairwise (Ising) models.

The odds of a variable are a product of precomputed weights, so no update needs an exponential:

    P(x = 1) / P(x = 0) = exp(field / T) * product, over the neighbors in state 1, of exp(coupling / T)
"""

from typing import NamedTuple

from sepset_kernels.approximate.factor_graph import GraphArrays
from sepset_kernels.approximate.gibbs import MarginalAccumulator, ReplicaArrays
from sepset_kernels.approximate.tile_schedules import TileSchedule, split_repeat_count
from sepset_kernels.jit import Bits, Codes, Floats, Indices, get_pointer, kernel, llvm_inline, numba_inline
from sepset_kernels.simd import LANE_COUNT, Vector, as_floats, broadcast_scalar, load_vector, select_lanes, store_vector
from sepset_kernels.simd_math import GENERATOR_WORD_COUNT, exp, generate_uniform_vector, select_max
from sepset_kernels.task_queue import TaskQueue, claim_task, get_claimed_task

MAX_COUPLING_SUM = 300.0
"""The limit on the sum of one variable's absolute couplings divided by the temperature. It keeps the odds finite."""
_MAX_LOG_WEIGHT = MAX_COUPLING_SUM + 100  # a field of this size determines its variable, whatever the neighbors
_CHUNK_VARIABLE_COUNT = 1024  # the states of a chunk stay in the cache for both of its passes


class IsingArrays(NamedTuple):
    """An Ising model in the order of a sweep. Each variable has an entry for its field, and one for each coupling."""

    entry_starts: Indices
    """(variable_count + 1,): the start of the entries of each position in the sweep."""
    state_offsets: Codes
    """(entry_count,): the variable of each field and the neighbor of each coupling, times `LANE_COUNT`."""
    log_weights: Floats
    """(entry_count,), padded to a multiple of `LANE_COUNT`: the fields and couplings."""


@kernel(interpretable=True)
def fill_ising_entries(
    queue: TaskQueue,
    thread_index: int,
    graph: GraphArrays,
    order: Indices,
    tile_starts: Indices,
    out: IsingArrays,
    max_coupling_sums: Floats,
) -> None:
    """Fill the entries of `out` from a binary pairwise graph. `out.entry_starts` is given.

    order: (variable_count,), the variable at each position. tile_starts: (tile_count + 1,).
    max_coupling_sums: (tile_count,), written: the largest sum of one variable's absolute couplings in each tile.
    """
    while claim_task(queue, thread_index, max_coupling_sums.size):
        tile = get_claimed_task(queue, thread_index)
        max_coupling_sum = 0.0
        for position in range(tile_starts[tile], tile_starts[tile + 1]):
            variable = order[position]
            entry_index = out.entry_starts[position]
            field = graph.log_unaries[2 * variable + 1] - graph.log_unaries[2 * variable]
            coupling_sum = 0.0
            for incidence_index in range(graph.incidence_starts[variable], graph.incidence_starts[variable + 1]):
                factor = graph.factors[graph.incident_factors[incidence_index]]
                slot = graph.incident_slots[incidence_index]
                table = get_pointer(graph.log_tables, factor.offset)
                coupling = factor.multiplier * (table[3] - table[2] - table[1] + table[0])
                field += factor.multiplier * (table[2 - slot % 2] - table[0])
                coupling_sum += abs(coupling)
                entry_index += 1
                out.log_weights[entry_index] = coupling
                out.state_offsets[entry_index] = LANE_COUNT * graph.slot_variables[slot ^ 1]
            out.log_weights[out.entry_starts[position]] = field
            out.state_offsets[out.entry_starts[position]] = LANE_COUNT * variable
            max_coupling_sum = max(max_coupling_sum, coupling_sum)
        max_coupling_sums[tile] = max_coupling_sum


@kernel
def run_ising_sweeps(
    queue: TaskQueue,
    thread_index: int,
    model: IsingArrays,
    schedule: TileSchedule,
    replicas: ReplicaArrays,
    weights: Floats,
    repeat_count: int,
    accumulator: MarginalAccumulator,
) -> None:
    """Run `schedule` `repeat_count` times in every chain, updating `replicas` and `accumulator.sums`.

    weights: scratch shaped like `model.log_weights`.
    """
    variable_count = model.entry_starts.size - 1
    tile_count = schedule.tile_starts.size - 1
    phase_starts = schedule.phase_starts
    pass_count, sweeps_per_visit = split_repeat_count(schedule, repeat_count)
    for replica in range(len(replicas.states)):
        codes = get_pointer(replicas.states, replica * variable_count * LANE_COUNT)
        should_accumulate = replica == 0 and accumulator.sums.size > 0
        temperature = replicas.temperatures[replica]
        if replica == 0 or temperature != replicas.temperatures[replica - 1]:
            while claim_task(queue, thread_index, tile_count):
                task = get_claimed_task(queue, thread_index)
                start = task * (weights.size // LANE_COUNT) // tile_count * LANE_COUNT
                stop = (task + 1) * (weights.size // LANE_COUNT) // tile_count * LANE_COUNT
                for offset in range(start, stop, LANE_COUNT):
                    log_weights = load_vector(model.log_weights, offset) * (1 / temperature)
                    log_weights = select_max(log_weights, broadcast_scalar(-_MAX_LOG_WEIGHT))
                    log_weights = select_lanes(log_weights < _MAX_LOG_WEIGHT, log_weights, _MAX_LOG_WEIGHT)
                    store_vector(weights, offset, exp(log_weights))
        for _ in range(pass_count):
            for phase in range(phase_starts.size - 1):
                while claim_task(queue, thread_index, phase_starts[phase + 1] - phase_starts[phase]):
                    task = phase_starts[phase] + get_claimed_task(queue, thread_index)
                    for visit in range(schedule.task_starts[task], schedule.task_starts[task + 1]):
                        tile = schedule.visits[visit]
                        _sweep_tile(
                            model,
                            weights,
                            schedule.tile_starts[tile],
                            schedule.tile_starts[tile + 1],
                            sweeps_per_visit,
                            get_pointer(replicas.generators, tile * GENERATOR_WORD_COUNT),
                            should_accumulate,
                            accumulator,
                            codes,
                        )


@numba_inline
def _sweep_tile(
    model: IsingArrays,
    weights: Floats,
    tile_start: int,
    tile_stop: int,
    sweep_count: int,
    generator: Bits,
    should_accumulate: bool,
    accumulator: MarginalAccumulator,
    codes: Codes,
) -> None:
    """Update the variables at the positions `tile_start:tile_stop`, `sweep_count` times.

    weights: (entry_count,). codes: (variable_count, LANE_COUNT), updated.
    """
    for _ in range(sweep_count):
        for chunk_start in range(tile_start, tile_stop, _CHUNK_VARIABLE_COUNT):
            chunk_stop = min(chunk_start + _CHUNK_VARIABLE_COUNT, tile_stop)
            # Consecutive variables are often neighbors, and that data dependency would stall the pipeline.
            for parity in range(2):
                for position in range(chunk_start + parity, chunk_stop, 2):
                    entry_start = get_pointer(model.entry_starts, position)[0]
                    entry_count = get_pointer(model.entry_starts, position)[1] - entry_start
                    state_offsets = get_pointer(model.state_offsets, entry_start)
                    state_offset = state_offsets[0]
                    odds = _compute_odds(get_pointer(weights, entry_start), state_offsets, entry_count, codes)
                    is_zero = generate_uniform_vector(generator) * (1.0 + odds) < 1.0
                    store_vector(codes, state_offset, select_lanes(is_zero, 0, 1))
                    if should_accumulate:
                        first_row = get_pointer(accumulator.state_starts, state_offset // LANE_COUNT)[0]
                        sums = get_pointer(accumulator.sums, first_row * LANE_COUNT)
                        zero_probability = 1.0 / (1.0 + odds)
                        store_vector(sums, 0, load_vector(sums, 0) + zero_probability)
                        store_vector(sums, LANE_COUNT, load_vector(sums, LANE_COUNT) + odds * zero_probability)


@llvm_inline
def _compute_odds(weights: Floats, state_offsets: Codes, entry_count: int, codes: Codes) -> Vector:
    """Return the conditional odds of state 1 of a variable in each chain.

    weights, state_offsets: (entry_count,), the variable's entries. codes: (variable_count, LANE_COUNT).
    """
    odds = broadcast_scalar(weights[0])
    entry_index = entry_count
    while entry_index > 1:
        entry_index -= 1
        neighbor_state = as_floats(load_vector(codes, state_offsets[entry_index]))
        odds *= neighbor_state * weights[entry_index] + (1.0 - neighbor_state)
    return odds

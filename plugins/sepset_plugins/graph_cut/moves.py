"""Alpha-expansion and alpha-beta swap (Boykov, Veksler and Zabih, 2001), for energies with more than two labels."""

import math

import numpy as np

from sepset.toolkit import Budget
from sepset_plugins.graph_cut.flow_network import LabelMoves, MinCutSolver

_OPERATIONS_PER_MOVE = 1e5
_OPERATIONS_PER_VISIT = 20
_MIN_RELATIVE_GAIN = 1e-13  # a smaller decrease of the energy may be a rounding error
_NODES_PER_BATCH = 1 << 22  # over the moves between two checks of the operation limit


def build_expansions(label_count: int) -> LabelMoves:
    """Return one cycle of expansion moves, in each of which any node may switch to one label.

    The labels come in bit-reversed order, so consecutive ones are far apart and later moves relabel fewer nodes.
    """
    bit_count = label_count.bit_length()
    label_order = sorted(range(label_count), key=lambda label: f"{label:0{bit_count}b}"[::-1])
    source_labels = np.tile(np.arange(label_count, dtype=np.int32), (label_count, 1))
    sink_labels = np.array(label_order, np.int32).repeat(label_count).reshape(label_count, label_count)
    return LabelMoves(source_labels, sink_labels)


def build_swaps(label_count: int) -> LabelMoves:
    """Return one cycle of swap moves, in each of which a node may switch to the label that is paired with its own.

    Each move has all the pairs whose indices differ in the same bits, so its pairs are disjoint. Distant labels come
    first, which removes outliers early.
    """
    labels = np.arange(label_count, dtype=np.int32)
    bit_masks = np.arange((1 << (label_count - 1).bit_length()) - 1, 0, -1, dtype=np.int32)
    paired_labels = bit_masks[:, None] ^ labels
    paired_labels = np.where(paired_labels < label_count, paired_labels, labels)
    return LabelMoves(np.minimum(labels, paired_labels), np.maximum(labels, paired_labels))


MOVE_BUILDERS = {"expansion": build_expansions, "swap": build_swaps}


def run_move_cycles(
    cut_solver: MinCutSolver, label_count: int, move_type: str, budget: Budget, max_cycles: int | None
) -> None:
    """Repeat a cycle of moves until none lowers the energy, or until `max_cycles` or the budget is exhausted.

    Only a time limit interrupts the first cycle, since each move must be tried once.
    """
    min_gain = _MIN_RELATIVE_GAIN * abs(cut_solver.compute_energy())
    cycle = MOVE_BUILDERS[move_type](label_count)
    cycle_length = len(cycle.source_labels)
    max_move_count = math.inf if max_cycles is None else max_cycles * cycle_length
    max_batch_size = max(_NODES_PER_BATCH // cut_solver.labels.size, 1)
    move_count = 0
    stall_count = 0  # consecutive moves without a gain
    while stall_count < cycle_length and move_count < max_move_count:
        if budget.is_expired or (move_count >= cycle_length and budget.used_fraction >= 1):
            return
        batch_size = int(min(max_batch_size, cycle_length - stall_count, max_move_count - move_count))
        move_indices = np.arange(move_count, move_count + batch_size) % cycle_length
        batch = LabelMoves(cycle.source_labels[move_indices], cycle.sink_labels[move_indices])
        previous_visit_count = cut_solver.visit_count
        gains = cut_solver.run_moves(batch, min_gain, budget)
        visit_count = cut_solver.visit_count - previous_visit_count
        budget.spend_operations(_OPERATIONS_PER_MOVE * gains.size + _OPERATIONS_PER_VISIT * visit_count)
        move_count += gains.size
        for gain in gains.tolist():
            stall_count = 0 if gain else stall_count + 1

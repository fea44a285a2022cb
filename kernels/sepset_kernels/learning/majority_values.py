"""The majority value of a continuous variable in each cell, by the weighted Boyer-Moore majority vote.

A cell is one assignment of discrete parents. A first pass over the rows elects a candidate, and a second pass counts
its cases. `vote_states` has one row for each cell, with the three columns below.
"""

from sepset_kernels.approximate.factor_graph import GraphArrays
from sepset_kernels.jit import Codes, Floats, Indices, kernel, llvm_inline

CANDIDATE_COLUMN = 0
VOTES_COLUMN = 1
COUNT_COLUMN = 2


@kernel(interpretable=True)
def run_factor_vote_pass(
    graph: GraphArrays,
    value_indices: Indices,
    codes: Codes,
    values: Floats,
    case_counts: Floats,
    vote_states: Floats,
    is_counting_pass: bool,
) -> None:
    """Run one pass over each factor's last variable, in the rows in which all its variables are observed.

    value_indices: (variable_count,), each variable's row of values: (continuous_count, row_count).
    codes: (variable_count, row_count). case_counts: (row_count,).
    vote_states: (gaussian_parameter_count, 3), updated in place; a cell's index is its offset in the flat table.
    """
    for factor in graph.factors:
        column = value_indices[graph.slot_variables[factor.scope_stop - 1]]
        for row in range(case_counts.size):
            offset = factor.offset
            code_bits = 0
            for slot in range(factor.scope_start, factor.scope_stop):
                code = codes[graph.slot_variables[slot], row]
                offset += code * graph.slot_strides[slot]
                code_bits |= code
            if code_bits >= 0:
                _record_vote(vote_states, offset, values[column, row], case_counts[row], is_counting_pass)


@kernel(interpretable=True)
def run_group_vote_pass(
    groups: Indices,
    variables: Indices,
    value_indices: Indices,
    codes: Codes,
    values: Floats,
    case_counts: Floats,
    vote_states: Floats,
    is_counting_pass: bool,
) -> None:
    """Run one pass over the observed values of each of `variables`, within groups of rows.

    groups, case_counts: (row_count,). variables: (selected_count,). value_indices: (variable_count,).
    codes: (variable_count, row_count). values: (continuous_count, row_count).
    vote_states: (selected_count * group_count, 3), updated in place.
    """
    group_count = len(vote_states) // variables.size
    for index in range(variables.size):
        variable = variables[index]
        column = value_indices[variable]
        for row in range(case_counts.size):
            if codes[variable, row] >= 0:
                _record_vote(
                    vote_states,
                    index * group_count + groups[row],
                    values[column, row],
                    case_counts[row],
                    is_counting_pass,
                )


@llvm_inline
def _record_vote(vote_states: Floats, cell_index: int, value: float, weight: float, is_counting_pass: bool) -> None:
    """Update one row of vote_states: (cell_count, 3) with a weighted value."""
    signed_weight = weight if value == vote_states[cell_index, CANDIDATE_COLUMN] else -weight
    if is_counting_pass:
        vote_states[cell_index, COUNT_COLUMN] += max(signed_weight, 0.0)
    else:
        votes = vote_states[cell_index, VOTES_COLUMN] + signed_weight
        vote_states[cell_index, CANDIDATE_COLUMN] = value if votes < 0 else vote_states[cell_index, CANDIDATE_COLUMN]
        vote_states[cell_index, VOTES_COLUMN] = abs(votes)

"""Reduction of a model before planning: barren variables, arc consistency and disconnected components.

Factors are given as in the array form: `scope_starts` is (factor_count + 1,) and `scope_variables` is (slot_count,).
"""

import math

from sepset_kernels.exact.program import RETAINED
from sepset_kernels.jit import Codes, Flags, Floats, Indices, Record, Records, get_pointer, helper, kernel, numba_inline


@kernel(interpretable=True)
def initialize_variables(
    sizes: Indices,
    codes: Codes,
    log_weights: Floats,
    include_all: bool,
    variables: Records,
    feasible_states: Indices,
    state_mask: Flags,
) -> bool:
    """Fill each variable's record, and list the states that the evidence allows. Return False if a variable has none.

    Variables with evidence are included. With `include_all`, every variable is included and needs its marginal.

    sizes: (variable_count,). codes: empty, or (variable_count,). log_weights: empty, or (state_count,).
    variables: (variable_count + 1,), zeros, written. feasible_states, state_mask: (state_count,), written.
    """
    start = 0
    is_feasible = True
    for variable_index in range(sizes.size):
        variable = variables[variable_index]
        variable.start = start
        variable.full_size = sizes[variable_index]
        variable.column = variable_index
        code = codes[variable_index] if codes.size else -1
        for state in range(sizes[variable_index]):
            log_weight = log_weights[start + state] if log_weights.size else 0.0
            variable.has_indicator |= log_weight != 0
            state_mask[start + state] = (log_weight > -math.inf) & ((code < 0) | (code == state))
            feasible_states[start + variable.size] = state
            variable.size += state_mask[start + state]
        variable.is_included = include_all | variable.has_indicator | (code >= 0)
        variable.needs_marginal = include_all
        is_feasible &= variable.size > 0
        start += sizes[variable_index]
    row_variable = variables[sizes.size]
    row_variable.size = 1
    row_variable.phase = RETAINED
    return is_feasible


@kernel(interpretable=True)
def prune_barren_variables(
    scope_starts: Indices,
    scope_variables: Indices,
    children: Indices,
    variables: Records,
    factor_mask: Flags,
    stack: Indices,
) -> None:
    """Include all variables and factors except the barren ones, which sum to 1 and affect no included variable.

    children: (factor_count,), the variable over which each factor sums to 1, or -1.
    variables: (variable_count,); `is_included` is extended, and `link` is set to the variable's conditional.
    factor_mask: (factor_count,), written. stack: (factor_count + 1,), scratch.
    """
    for variable in variables:
        variable.link = -1
    for factor in range(children.size):
        if children[factor] >= 0:
            variables[children[factor]].link = factor
    for variable in variables:
        variable.is_included |= variable.link < 0
    stack_size = 0
    for factor in range(children.size):
        factor_mask[factor] = children[factor] < 0 or variables[children[factor]].is_included
        stack[stack_size] = factor
        stack_size += factor_mask[factor]
    while stack_size:
        stack_size -= 1
        factor = stack[stack_size]
        for slot in range(scope_starts[factor], scope_starts[factor + 1]):
            variable = variables[scope_variables[slot]]
            if not variable.is_included:
                variable.is_included = factor_mask[variable.link] = True
                stack[stack_size] = variable.link
                stack_size += 1


@kernel(interpretable=True)
def enforce_arc_consistency(
    scope_starts: Indices,
    scope_variables: Indices,
    table_starts: Indices,
    log_tables: Floats,
    variables: Records,
    factor_mask: Flags,
    feasible_states: Indices,
    state_mask: Flags,
    has_zeros: Flags,
    support_mask: Flags,
    scratch: Indices,
) -> bool:
    """Remove the states that some factor does not support, by generalized AC-3. Return False if none is left.

    table_starts, factor_mask: (factor_count,). log_tables: (entry_count,).
    variables: (variable_count + 1,); `size` is updated, and `link` heads the list of the variable's slots.
    feasible_states, state_mask: (state_count,), updated.
    has_zeros: (factor_count,), written: whether a factor has a zero among the remaining states.
    support_mask: (state_count,), all False, scratch. scratch: (2 * factor_count + 2 * slot_count,).
    """
    factor_count = factor_mask.size
    slot_count = scope_variables.size
    queue = get_pointer(scratch, 0)  # a ring buffer
    is_queued = get_pointer(scratch, factor_count)
    next_slots = get_pointer(scratch, 2 * factor_count)
    slot_factors = get_pointer(scratch, 2 * factor_count + slot_count)
    for variable in variables:
        variable.link = -1
    dequeued_count = enqueued_count = 0
    for factor in range(factor_count):
        is_queued[factor] = has_zeros[factor] = factor_mask[factor]
        queue[enqueued_count] = factor
        enqueued_count += is_queued[factor]
        # The range is empty for an excluded factor.
        for slot in range(scope_starts[factor], scope_starts[factor + 1] * factor_mask[factor]):
            variable = variables[scope_variables[slot]]
            next_slots[slot] = variable.link
            slot_factors[slot] = factor
            variable.link = slot
    while dequeued_count < enqueued_count:
        factor = queue[dequeued_count % factor_count]
        dequeued_count += 1
        arity = scope_starts[factor + 1] - scope_starts[factor]
        scope = get_pointer(scope_variables, scope_starts[factor])
        log_table = get_pointer(log_tables, table_starts[factor])
        is_feasible, has_zeros[factor] = _find_supported_states(
            log_table, scope, arity, variables, state_mask, support_mask
        )
        if not is_feasible:
            return False
        for axis in range(arity):
            variable = variables[scope[axis]]
            has_changed = _remove_unsupported_states(variable, state_mask, support_mask, feasible_states)
            slot = variable.link if has_changed else -1
            while slot >= 0:
                adjacent_factor = slot_factors[slot]
                if has_zeros[adjacent_factor] and not is_queued[adjacent_factor]:
                    is_queued[adjacent_factor] = 1
                    queue[enqueued_count % factor_count] = adjacent_factor
                    enqueued_count += 1
                slot = next_slots[slot]
        is_queued[factor] = 0
    return True


@numba_inline
def _find_supported_states(
    log_table: Floats, scope: Indices, arity: int, variables: Records, state_mask: Flags, support_mask: Flags
) -> tuple[bool, bool]:
    """Set `support_mask` at the states of each feasible nonzero entry of a factor.

    Returns whether any feasible entry is nonzero, and whether any is zero. The variables' `tag` holds the multi-index
    of the current table row.

    log_table: (the product of the scope's full sizes,). scope: (arity,). Others: as in `enforce_arc_consistency`.
    """
    if arity == 0:
        return log_table[0] > -math.inf, False
    for axis in range(arity):
        variables[scope[axis]].tag = 0
    last_variable = variables[scope[arity - 1]]
    has_nonzero = has_zero = False
    row_offset = 0
    while True:
        is_row_feasible = True
        row_has_nonzero = False
        for axis in range(arity - 1):
            is_row_feasible &= state_mask[variables[scope[axis]].start + variables[scope[axis]].tag]
        for state in range(last_variable.full_size * is_row_feasible):
            is_feasible = state_mask[last_variable.start + state]
            is_nonzero = log_table[row_offset + state] > -math.inf
            support_mask[last_variable.start + state] |= is_feasible & is_nonzero
            row_has_nonzero |= is_feasible & is_nonzero
            has_zero |= is_feasible & (not is_nonzero)
        row_offset += last_variable.full_size
        has_nonzero |= row_has_nonzero
        carry = 1
        for axis in range(arity - 2, -1, -1):
            variable = variables[scope[axis]]
            support_mask[variable.start + variable.tag] |= row_has_nonzero
            variable.tag += carry
            carry = variable.tag == variable.full_size
            variable.tag *= 1 - carry
        if carry:
            return has_nonzero, has_zero


@numba_inline
def _remove_unsupported_states(
    variable: Record, state_mask: Flags, support_mask: Flags, feasible_states: Indices
) -> bool:
    """Restrict `variable` to its supported states, clear `support_mask`, and return whether a state was removed.

    state_mask, support_mask, feasible_states: (state_count,), updated.
    """
    previous_size = variable.size
    variable.size = 0
    for state in range(variable.full_size):
        state_index = variable.start + state
        state_mask[state_index] = support_mask[state_index]
        support_mask[state_index] = False
        feasible_states[variable.start + variable.size] = state
        variable.size += state_mask[state_index]
    return variable.size < previous_size  # type: ignore[no-any-return]


@kernel(interpretable=True)
def prune_disconnected_components(
    scope_starts: Indices, scope_variables: Indices, variables: Records, factor_mask: Flags, has_zeros: Flags
) -> None:
    """Exclude the components that evidence separates from the targets, unless their zeros could contradict it.

    Components are found by union-find: `link` is a variable's parent, and a root's `tag` is 1 if it is needed.

    variables: (variable_count + 1,); `is_included` is updated. factor_mask: (factor_count,), updated.
    has_zeros: (factor_count,), from `enforce_arc_consistency`.
    """
    for variable_index in range(variables.size):
        variables[variable_index].link = variable_index
        variables[variable_index].tag = 0
    for factor in range(factor_mask.size):
        factor_root = -1
        for slot in range(scope_starts[factor], scope_starts[factor + 1] * factor_mask[factor]):
            if variables[scope_variables[slot]].size > 1:
                root = _find_root(variables, scope_variables[slot])
                factor_root = root if factor_root < 0 else factor_root
                variables[root].link = factor_root
                variables[factor_root].tag |= variables[root].tag | has_zeros[factor]
    for variable_index in range(variables.size):
        variables[_find_root(variables, variable_index)].tag |= variables[variable_index].needs_marginal
    for variable_index in range(variables.size):
        variables[variable_index].is_included &= variables[_find_root(variables, variable_index)].tag > 0
    for factor in range(factor_mask.size):
        is_connected = False
        for slot in range(scope_starts[factor], scope_starts[factor + 1] * factor_mask[factor]):
            variable = variables[scope_variables[slot]]
            is_connected |= variable.is_included and variable.size > 1
        factor_mask[factor] &= is_connected


@helper
def _find_root(variables: Records, variable_index: int) -> int:
    """Return the root of a variable's component, and shorten the links in `variables` by path halving."""
    while variables[variable_index].link != variable_index:
        variables[variable_index].link = variables[variables[variable_index].link].link
        variable_index = variables[variable_index].link
    return variable_index

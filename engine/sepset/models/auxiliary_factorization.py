"""Factorizing compact conditionals, such as noisy-MAX, into small tables over hidden auxiliary variables."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import Any

from sepset.errors import ModelError, TooCostly
from sepset.models.causal_independence import CompactConditional
from sepset.models.conditional import Conditional
from sepset.runtime.resources import get_usable_memory
from sepset.utils.formatting import format_byte_size
from sepset.utils.typing import Labels, Name

ALWAYS_AVAILABLE_BYTES = 2**27
"""An amount of memory that any machine is assumed to have, so that it needs no check."""
_MIN_CONDITIONAL_BYTES = 500
"""A lower bound on the size of the Python objects of one conditional."""
_FLOAT_BYTES = 8


def estimate_factorized_bytes(
    variable_count: int, conditional_groups: Iterable[tuple[Conditional, Sequence[Labels], int]]
) -> int:
    """Return a lower bound on the memory of a network after `factorize_conditionals`.

    Each of `conditional_groups` is a conditional, the labels of its parents, and the number of variables that share it.
    The factorized network has an object for each variable, and a table for each parent of a compact conditional.
    """
    byte_count = variable_count * _MIN_CONDITIONAL_BYTES
    for conditional, parent_states, member_count in conditional_groups:
        if isinstance(conditional, CompactConditional):
            object_bytes = _MIN_CONDITIONAL_BYTES * len(parent_states)
            table_bytes = _FLOAT_BYTES * sum(map(len, parent_states)) * len(conditional.states) ** 2
            byte_count += member_count * (object_bytes + table_bytes)
    return byte_count


def require_factorization_memory(required_bytes: int) -> None:
    """Raise `TooCostly` if a factorized network of `required_bytes` cannot fit in memory."""
    if required_bytes > ALWAYS_AVAILABLE_BYTES and required_bytes > get_usable_memory():
        raise TooCostly(
            f"With its noisy-OR and noisy-MAX conditionals factorized, this network would take over "
            f"{format_byte_size(required_bytes)}, but {format_byte_size(get_usable_memory())} is available. "
            "Use smaller plates, or conditionals with fewer states."
        )


def factorize_conditionals(conditionals: Mapping[Name, Conditional]) -> list[Conditional]:
    """Return a conditional for each variable in order, followed by one for each auxiliary variable."""
    original_conditionals = []
    auxiliary_conditionals = []
    variable_indices = {name: index for index, name in enumerate(conditionals)}
    unused_names = (name for name in map("helper {}".format, count()) if name not in conditionals)
    for conditional in conditionals.values():
        if not hasattr(conditional, "factorize"):
            original_conditionals.append(conditional)
            continue
        ordered_parents = sorted(conditional.parents, key=variable_indices.__getitem__)
        parent_states = {name: conditionals[name].states for name in ordered_parents}
        factorization = list(conditional.factorize(parent_states, unused_names.__next__))
        _require_valid_factorization(conditional, factorization)
        for factor in factorization:
            if factor.variable == conditional.variable:
                original_conditionals.append(factor)
            else:
                auxiliary_conditionals.append(factor)
    return original_conditionals + auxiliary_conditionals


def _require_valid_factorization(conditional: Conditional, factorization: Sequence[Any]) -> None:
    """Raise `ModelError` if the result of a plugin's `factorize` breaks the contract of `Conditional`."""
    output_states = [factor.states for factor in factorization if factor.variable == conditional.variable]
    allowed_parents = {*conditional.parents, *(factor.variable for factor in factorization)}
    has_valid_parents = all(allowed_parents.issuperset(factor.parents) for factor in factorization)
    if output_states != [conditional.states] or not has_valid_parents:
        raise ModelError(
            f"factorize must give {conditional.variable!r} exactly one conditional, with the same states, "
            "and use only its parents and auxiliary variables."
        )

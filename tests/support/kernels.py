"""Finding the kernels, and comparing their interpreted and compiled forms."""

import contextlib
import importlib
import pkgutil
from collections import Counter

import numpy as np
from numpy.testing import assert_array_equal

import sepset_kernels
from sepset_kernels.dispatch import Kernel
from sepset_kernels.interpretation import NotInterpretedError, Transaction
from sepset_kernels.interpreted_arrays import BudgetExhaustedError, StepBudget


def list_kernels():
    """Return all kernels for the CPU."""
    kernels = {}
    for module in pkgutil.walk_packages(sepset_kernels.__path__, "sepset_kernels."):
        if not module.name.startswith("sepset_kernels.cuda."):
            for value in vars(importlib.import_module(module.name)).values():
                if isinstance(value, Kernel):
                    kernels[repr(value)] = value
    return list(kernels.values())


def assert_values_equal(actual, expected, description):
    """Compare scalars, arrays or nested tuples of them. Uninitialized memory may hold NaN, which counts as equal."""
    if isinstance(expected, tuple):
        for index, (actual_item, expected_item) in enumerate(zip(actual, expected, strict=True)):
            assert_values_equal(actual_item, expected_item, f"{description}[{index}]")
    elif isinstance(expected, np.ndarray) and expected.dtype.names:
        for name in expected.dtype.names:
            assert_array_equal(actual[name], expected[name], f"{description}.{name}")
    else:
        assert_array_equal(actual, expected, description)


def call_both_forms(kernel, arguments, budget):
    """Call the compiled form, and check that the interpreted one has the same result and effects on copied arguments.

    Return the result, and whether the call was small enough for the interpreter.
    """
    try:
        copied_arguments = Transaction(arguments, budget).copied_arguments
        interpreted_result = kernel.interpreted_function.run(copied_arguments, budget)
    except (BudgetExhaustedError, NotInterpretedError) as error:
        if not isinstance(error.__cause__ or error, BudgetExhaustedError):
            raise
        return kernel.dispatcher(*arguments), False
    result = kernel.dispatcher(*arguments)
    assert_values_equal(interpreted_result, result, f"the result of {kernel}")
    assert_values_equal(copied_arguments, arguments, f"the arguments of {kernel}")
    return result, True


@contextlib.contextmanager
def compare_interpretable_kernels(steps_per_call, steps_per_signature):
    """Run each call of an interpretable kernel in both forms, and yield the number of comparisons for each kernel."""
    kernels = [kernel for kernel in list_kernels() if kernel.is_interpretable]
    comparison_counts = Counter(dict.fromkeys(kernels, 0))
    used_steps = Counter()

    def install_comparison(kernel):
        def call_kernel(*arguments):
            signature = (kernel, *map(type, arguments))  # tells the semirings apart
            if used_steps[signature] > steps_per_signature:
                return kernel.dispatcher(*arguments)
            budget = StepBudget(steps_per_call)
            result, was_compared = call_both_forms(kernel, arguments, budget)
            comparison_counts[kernel] += was_compared
            used_steps[signature] += steps_per_call - max(budget.remaining_steps, 0)
            return result

        kernel.__call__ = call_kernel

    original_calls = [kernel.__call__ for kernel in kernels]
    for kernel in kernels:
        install_comparison(kernel)
    try:
        yield comparison_counts
    finally:
        for kernel, original_call in zip(kernels, original_calls, strict=True):
            kernel.__call__ = original_call

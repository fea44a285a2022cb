"""Interpreted kernels: their agreement with compiled ones, their transactions, and the policy that selects them."""

import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from sepset.toolkit import create_generator_state
from sepset_kernels import JitDisabledError, dispatch
from sepset_kernels.dispatch import Kernel
from sepset_kernels.interpretation import InterpretedFunction, NotInterpretedError
from sepset_kernels.interpreted_arrays import StepBudget
from sepset_kernels.jit import create_record_dtype, get_pointer, helper, kernel
from sepset_kernels.random import generate_random_bits, generate_uniform
from sepset_kernels.simd import (
    LANE_COUNT,
    as_floats,
    broadcast_scalar,
    gather_vector,
    get_lane_indices,
    load_vector,
    select_lanes,
    store_vector,
)
from sepset_kernels.simd_math import exp, generate_normal_vectors, log, reduce_sum
from sepset_kernels.task_queue import claim_task, create_task_queue, get_claimed_task
from tests.support.kernels import call_both_forms

ITEM_DTYPE = create_record_dtype(weight=np.float64, count=np.int32, is_marked=np.bool_, key=np.uint64)


@helper
def mark_item(item, value):
    item.is_marked = value
    item.count += item.is_marked + item.is_marked  # NumPy's Booleans would add up to True


@kernel(interpretable=True)
def evaluate_scalar_operations(values, codes, items, out):
    total = 0.0
    for i in range(values.size):
        total += values[i] * values[i] + 0.1  # neither fused nor reordered
        out[i, 0] = math.log(values[i])
        out[i, 1] = math.exp(1000 * values[i])
        out[i, 2] = codes[i] * codes[i]  # exceeds int32
        row = out[i]
        row[3] = generate_uniform(items[i].key, i) + np.int32(codes[i] * 3)
        items[i].key = generate_random_bits(items[i].key, i)
        items[i].weight = codes[i] // 7
        mark_item(items[i], i)
    return total


@kernel(interpretable=True)
def evaluate_vector_operations(values, generator_state, out):
    x = load_vector(values, 0)
    original_x = x
    x += 1.0
    first_normal, second_normal = generate_normal_vectors(generator_state)
    reversed_indices = (LANE_COUNT - 1) - get_lane_indices()
    store_vector(out, 0, log(exp(original_x)) / x)
    store_vector(out, LANE_COUNT, select_lanes((first_normal < 0.0) & (x > 1.0), second_normal, -1.0))
    store_vector(out, 2 * LANE_COUNT, gather_vector(get_pointer(values, 1), reversed_indices))
    store_vector(out, 3 * LANE_COUNT, as_floats((broadcast_scalar(-5) >> 1) + reversed_indices))
    return reduce_sum(x)


def add_previous(source, target):
    for i in range(target.size):
        target[i] += source[i]


def divide_values(values, divisors):
    for i in range(values.size):
        values[i] /= divisors[i]


def count_tasks(queue, thread_index, counts):
    while claim_task(queue, thread_index, counts.size):
        counts[get_claimed_task(queue, thread_index)] += 1


def increment_forever(values):
    while True:
        values[0] += 1


def interpret(function, *arguments, step_count=10_000):
    return InterpretedFunction(function).run(arguments, StepBudget(step_count))


def test_scalar_operations_give_the_same_bits_in_both_forms():
    generator = np.random.default_rng(0)
    values = np.append([0.0, -1.0, 2.0], generator.random(97))
    codes = generator.integers(-(2**31), 2**31, values.size, np.int32)
    items = np.zeros(values.size, ITEM_DTYPE)
    items["key"] = generator.integers(2**64, size=values.size, dtype=np.uint64)
    out = np.zeros((values.size, 4))
    _, was_compared = call_both_forms(evaluate_scalar_operations, (values, codes, items, out), StepBudget(100_000))
    assert was_compared
    assert (out[0, 0], out[2, 1]) == (-math.inf, math.inf)


def test_vector_operations_give_the_same_bits_in_both_forms():
    generator = np.random.default_rng(0)
    arguments = (generator.normal(size=LANE_COUNT + 1), create_generator_state(generator), np.zeros((4, LANE_COUNT)))
    _, was_compared = call_both_forms(evaluate_vector_operations, arguments, StepBudget(100_000))
    assert was_compared


@pytest.mark.once
class TestTransaction:
    def test_overlapping_and_strided_arguments_share_memory(self):
        values = np.ones((5, 2))
        interpret(add_previous, values[:-1, 1], values[1:, 1])
        assert_array_equal(values.T, [[1, 1, 1, 1, 1], [1, 2, 3, 4, 5]])

    def test_exception_leaves_arguments_unchanged(self):
        values = np.ones(3)
        with pytest.raises(NotInterpretedError):
            interpret(divide_values, values, np.array([2.0, 2.0, 0.0]))
        assert_array_equal(values, 1)

    def test_unbounded_loop_is_abandoned(self):
        values = np.zeros(1)
        with pytest.raises(NotInterpretedError):
            interpret(increment_forever, values)
        assert values[0] == 0

    def test_read_only_and_float32_arguments_are_refused(self):
        for target in (np.broadcast_to(1.0, 2), np.ones(2, np.float32)):
            with pytest.raises(NotInterpretedError):
                interpret(add_previous, np.ones(2), target)

    def test_commit_keeps_concurrent_writes_to_other_elements(self):
        values = np.zeros(2)

        def write_both_elements(copied_values, write_original):
            copied_values[0] = 1
            write_original(1, 2)

        interpret(write_both_elements, values, values.__setitem__)
        assert_array_equal(values, [1, 2])

    def test_only_a_private_task_queue_is_interpreted(self):
        counts = np.zeros(3, np.int64)
        interpret(count_tasks, create_task_queue(1), 0, counts)
        with pytest.raises(NotInterpretedError):
            interpret(count_tasks, create_task_queue(2), 0, counts)
        assert_array_equal(counts, 1)


@pytest.mark.once
class TestDispatch:
    @pytest.fixture
    def create_kernel(self, monkeypatch, tmp_path):
        """Return a function that defines a kernel as a new process would, after numba's import, with one cache."""
        monkeypatch.setattr(dispatch, "_is_compilation_required", False)
        monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
        monkeypatch.setattr("sepset_kernels.compilation.get_dispatcher", get_new_dispatcher)
        return lambda function: Kernel(function, is_interpretable=True)

    def test_loop_of_small_calls_switches_to_machine_code(self, create_kernel):
        add_values = create_kernel(add_previous)
        totals = np.zeros((4, 10))

        def add_repeatedly(total):
            for _ in range(200):
                add_values(np.ones(10), total)

        add_values(np.ones(10), totals[0])
        assert not add_values.dispatcher.signatures
        with ThreadPoolExecutor(4) as executor:
            list(executor.map(add_repeatedly, totals))
        assert_array_equal(totals[:, 0], [201, 200, 200, 200])
        assert add_values.__call__ is add_values.dispatcher

    def test_repeated_processes_compile_and_then_load(self, create_kernel):
        compiled_flags = []
        for _ in range(12):
            add_values = create_kernel(add_previous)
            add_values(np.ones(1000), np.ones(1000))
            compiled_flags.append(bool(add_values.dispatcher.signatures))
        assert compiled_flags == sorted(compiled_flags)
        assert (compiled_flags[0], compiled_flags[-1]) == (False, True)
        assert add_values.dispatcher.stats.cache_hits

    def test_division_by_zero_is_repeated_compiled(self, create_kernel):
        values = np.ones(3)
        create_kernel(divide_values)(values, np.array([2.0, 4.0, 0.0]))
        assert_array_equal(values, [0.5, 0.25, math.inf])

    def test_disabled_jit_interprets_without_limit_or_raises(self, create_kernel, monkeypatch):
        monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
        values = np.ones(30_000)
        create_kernel(add_previous)(values[:-1], values[1:])
        assert values[-1] == values.size
        with pytest.raises(JitDisabledError, match="add_previous"):
            Kernel(add_previous, is_interpretable=False)(values, values)


def get_new_dispatcher(function, is_interpretable):
    from sepset_kernels.compilation import _create_dispatcher

    return _create_dispatcher.__wrapped__(function, is_interpretable)


def test_kernel_is_pickled_by_name():
    assert pickle.loads(pickle.dumps(evaluate_scalar_operations)) is evaluate_scalar_operations

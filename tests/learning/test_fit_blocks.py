"""Fits that are divided into blocks of rows or segments of a chain equal undivided ones, on any number of threads."""

from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sepset as ss
from sepset.data.sharded_data import ShardedData
from sepset.data.training_data import TrainingData
from sepset.learning.expectation import hmm
from sepset.learning.expectation.distinct_rows import RowKeyLayout, find_incomplete_rows, merge_row_sets
from sepset.learning.expectation.resolution import measure_grids
from sepset.plugin import Options
from sepset.runtime.shards.executor import ExecutorShards
from sepset_kernels.learning.resolution import GRID_DECIMAL_SCALE, GRID_STEP
from tests.learning.test_fit_partitions import HYBRID_EDGES, assert_same_fit, generate_hybrid_frame, sample_students

pytestmark = pytest.mark.filterwarnings("ignore:The fit has not converged")


def divide_rows(monkeypatch):
    for name, value in {
        "data.sharded_data._OPERATIONS_PER_BLOCK": 1,
        "data.sharded_data._MIN_OPERATIONS_PER_RESULT_ENTRY": 0,
        "data.sharded_data._MIN_BLOCK_ROWS": 50,
        "data.training_data._BYTES_PER_TASK": 1,
        "data.training_data._MIN_ROWS_PER_TASK": 70,
        "data.column_types._MIN_THREADED_ROWS": 0,
        "learning.expectation.resolution._SEED_ROWS": 2,
        "learning.expectation.gaussian_missing._EQUATIONS_PER_TASK": 1,
    }.items():
        monkeypatch.setattr(f"sepset.{name}", value)


@pytest.mark.parametrize(
    ("structure", "frame"),
    [
        pytest.param(ss.examples.student().graph, sample_students(), id="counting"),
        pytest.param(ss.examples.student().graph, sample_students(0.2), id="missing labels"),
        pytest.param(HYBRID_EDGES, generate_hybrid_frame(), id="regressions"),
        pytest.param(HYBRID_EDGES, generate_hybrid_frame(0.1), id="missing numbers"),
    ],
)
def test_fit_in_blocks_is_independent_of_threads(structure, frame, monkeypatch):
    options = {"weights": np.linspace(1, 2, len(frame)), "iterations": 3}
    expected_model = ss.fit(structure, frame, **options)
    divide_rows(monkeypatch)
    models = [ss.fit(structure, frame, threads=thread_count, **options) for thread_count in (1, 2, 7)]
    assert models[0].to_data() == models[1].to_data() == models[2].to_data()
    assert_same_fit(models[0], expected_model, 1e-7)


@pytest.mark.once
def test_counting_uses_executor_only_for_dense_graph(monkeypatch):
    divide_rows(monkeypatch)
    monkeypatch.setattr("sepset.runtime.executors.base.MIN_TASK_OPERATIONS", 0)
    monkeypatch.setattr("sepset.data.sharded_data._MIN_OPERATIONS_PER_SENT_BYTE", 2)
    sent_block_counts = []
    from_values = ExecutorShards.from_values

    def record_blocks(blocks, cluster):
        sent_block_counts.append(len(blocks))
        return from_values(blocks, cluster)

    monkeypatch.setattr(ExecutorShards, "from_values", record_blocks)
    frame = pd.DataFrame(np.random.default_rng(0).integers(2, size=(200, 12)))
    dense_graph = ss.Structure(undirected=combinations(frame, 2))
    options = {"method": "pseudo-likelihood", "iterations": 1, "weights": np.linspace(1, 2, 200)}
    with ThreadPoolExecutor(2) as executor:
        ss.fit([(0, 1), (1, 2)], frame, executor=executor)
        assert not sent_block_counts
        model = ss.fit(dense_graph, frame, executor=executor, **options)
    assert sent_block_counts == [4]
    assert model.to_data() == ss.fit(dense_graph, frame, **options).to_data()


def test_grids_of_blocks_merge_to_common_divisor(monkeypatch):
    divide_rows(monkeypatch)
    steps = np.arange(150)
    columns = {
        "coarse blocks": np.repeat([0.6, 0.4, 0.9], 50) * steps,
        "late start": np.where(steps < 50, np.nan, 3 * steps + (steps >= 100)),
        "late noise": np.where(steps < 149, steps, np.pi),
    }
    domain = ss.BayesianNetwork([ss.Gaussian(name) for name in columns]).domain
    rows = TrainingData.from_input(domain, pd.DataFrame(columns))
    grids = measure_grids(ShardedData.from_rows(rows, Options({})))[:, [GRID_STEP, GRID_DECIMAL_SCALE]]
    assert_allclose(grids, [[0.1, 10], [1, 1], [-1, -1]])


@pytest.mark.once
def test_distinct_rows_match_sorting_with_several_keys():
    rng = np.random.default_rng(0)
    sizes = rng.integers(1, 9, 60)
    codes = np.tile(rng.integers(-1, sizes)[:, None], 300).astype(np.int8)
    codes[0] = -1
    variables = rng.integers(1, sizes.size, 300)
    codes[variables, np.arange(300)] = rng.integers(-1, sizes[variables])
    layout = RowKeyLayout.from_sizes(sizes, np.ones(sizes.size, np.bool_))
    assert len(layout.key_slices) > 2
    rows = merge_row_sets([find_incomplete_rows(block, np.ones(100), layout) for block in np.split(codes, 3, axis=1)])
    expected_codes, expected_weights = np.unique(codes, axis=1, return_counts=True)
    order = np.lexsort(rows.codes[::-1])
    assert_array_equal(rows.codes[:, order], expected_codes)
    assert_array_equal(rows.weights[order], expected_weights)


STEP_COUNT = 1200


def build_hmm(transitions, emission=None):
    emission = emission or ss.CPT("Symbol", range(3), [[0.999, 0.001, 0], [0.01, 0.99, 0]], ["State"])
    conditionals = [ss.CPT("State", range(2), transitions, ["State[t-1]"]), emission]
    return ss.BayesianNetwork([ss.Plate("t", STEP_COUNT, conditionals, first=[ss.CPT("State", range(2), [0.9, 0.1])])])


@pytest.fixture
def step_ranges(monkeypatch):
    """Shorten the segments of chains, and record the range of each pass."""
    monkeypatch.setattr(hmm, "_OPERATIONS_PER_SEGMENT", 1)
    monkeypatch.setattr(hmm, "_MIN_SEGMENT_STEPS", 200)
    monkeypatch.setattr(hmm, "_MIN_HALO_STEPS", 25)
    monkeypatch.setattr(hmm, "_MAX_HALO_FRACTION", 1)
    ranges = []
    run_range = hmm.ForwardBackwardPlan._run_range

    def record_range(self, log_tables, transitions, step_range):
        ranges.append(step_range)
        return run_range(self, log_tables, transitions, step_range)

    monkeypatch.setattr(hmm.ForwardBackwardPlan, "_run_range", record_range)
    return ranges


@pytest.mark.parametrize(
    ("model", "missing_steps", "halos"),
    [
        pytest.param(build_hmm([[0.7, 0.3], [0.4, 0.6]]), slice(0), {50}, id="fast mixing"),
        pytest.param(build_hmm([[0.8, 0.2], [0.15, 0.85]]), slice(120, 280), {50, 200}, id="gap at a border"),
        pytest.param(build_hmm([[0.999, 0.001], [0, 1]]), slice(0), {0}, id="absorbing state"),
        pytest.param(
            build_hmm([[0.7, 0.3], [0.4, 0.6]], ss.Gaussian("Symbol", ["State"], intercept=[0, 1], sd=[0.02, 0.5])),
            slice(0),
            {50},
            id="Gaussians in log space",
        ),
    ],
)
def test_segments_of_chain_match_undivided_chain(model, missing_steps, halos, step_ranges, monkeypatch):
    symbols = np.random.default_rng(0).integers(2, size=STEP_COUNT).astype(float)
    symbols[missing_steps] = np.nan
    options = {"restarts": 0, "iterations": 1, "fixed": ["State"]}
    models = [ss.fit(model, {"Symbol": symbols}, threads=thread_count, **options) for thread_count in (1, 2, 7)]
    assert halos <= {step_range.halo_stop - step_range.stop for step_range in step_ranges if step_range.start == 0}
    assert models[0].to_data() == models[1].to_data() == models[2].to_data()
    monkeypatch.setattr(hmm, "_MIN_SEGMENT_COUNT", np.inf)
    expected_model = ss.fit(model, {"Symbol": symbols}, **options)
    assert_same_fit(models[0], expected_model)
    assert_allclose(models[0].fit_info.statistics.counts, expected_model.fit_info.statistics.counts, 1e-10, 1e-10)


def test_segments_detect_impossible_symbol(step_ranges):
    symbols = np.zeros(STEP_COUNT, int)
    symbols[777] = 2
    with pytest.raises(ss.ImpossibleEvidence):
        ss.fit(build_hmm([[0.7, 0.3], [0.4, 0.6]]), {"Symbol": symbols}, fixed=["Symbol"], restarts=0)
    assert len(step_ranges) > 6

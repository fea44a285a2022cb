"""The asv suite keeps up with what is registered, and its base classes work for any plugin."""

import inspect
import runpy

import pytest

import sepset as ss
from benchmarks.suite import files, plugins
from sepset import benchmarking
from sepset.registry import get_registry
from sepset.testing import plugged_in
from tests.sampling.independent_chains import IndependentChains, IndependentSampler

pytestmark = pytest.mark.once


def create_benchmark(base_class, *names, **attributes):
    return type("Benchmark", (base_class,), {"names": names, **attributes})()


def test_asv_suite_covers_every_format():
    assert sorted(files.ModelFiles.params) == sorted(get_registry().formats)


def test_asv_suite_times_plugin_without_an_edit():
    sampler = IndependentSampler()
    with plugged_in(sampler):
        benchmark = runpy.run_path(plugins.__file__)["Backends"]()
        assert sorted(benchmark.params[0]) == sorted(get_registry().backends)
        benchmark.setup("independent", "tiny-grid-marginals")
        sampler.calls.clear()
        benchmark.setup("independent", "tiny-grid-marginals")
        benchmark.time_answer("independent", "tiny-grid-marginals")
        assert 32 * sum(sampler.calls) == 3200
        with pytest.raises(NotImplementedError, match="draws only give"):
            benchmark.setup("independent", "tiny-grid-mpe")


def test_base_classes_are_abstract_so_that_asv_ignores_them():
    base_names = [name for name in benchmarking.__all__ if name.endswith("Benchmark")]
    assert [inspect.isabstract(getattr(benchmarking, name)) for name in base_names] == [True] * 4
    assert not inspect.isabstract(plugins.Learners)


def test_invalid_output_fails_instead_of_skipping():
    sampler = IndependentSampler(type("Chains", (IndependentChains,), {"advance": lambda *_: None}))
    with plugged_in(sampler), pytest.raises(ss.Unsupported, match="violates its protocol"):
        create_benchmark(benchmarking.BackendBenchmark, "independent").setup("independent", "tiny-grid-marginals")


def test_misspelled_names_and_options_fail_instead_of_skipping():
    with pytest.raises(ss.InvalidArgument, match="no learner 'emm'"):
        create_benchmark(benchmarking.LearnerBenchmark, "emm").setup("emm", "network")
    benchmark = create_benchmark(benchmarking.BackendBenchmark, "gibbs", options={"chain": 8})
    with pytest.raises(ss.InvalidArgument, match="option 'chain'"):
        benchmark.setup("gibbs", "tiny-grid-marginals")
    with pytest.raises(ss.InvalidArgument, match="list of names"):
        type("Benchmark", (benchmarking.ScoreBenchmark,), {"names": "bic"})


def test_learning_benchmarks_pass_name_and_skip_refusals():
    model = ss.examples.sprinkler()
    frame = benchmarking.sample_cases(model, 500, 0)
    learners = create_benchmark(
        benchmarking.LearnerBenchmark, workloads={"own": benchmarking.Workload(lambda: (model, frame))}
    )
    learners.setup("em", "own")
    assert learners.run_job().fit_info.rows == 500
    with pytest.raises(NotImplementedError, match="pseudo-likelihood"):
        learners.setup("pseudo-likelihood", "own")
    searches = create_benchmark(benchmarking.SearchBenchmark, workloads={"own": benchmarking.Workload(lambda: frame)})
    searches.setup("chow-liu", "own")
    assert len(searches.run_job().edges) == 3
    with pytest.raises(NotImplementedError, match="bdeu"):
        create_benchmark(benchmarking.ScoreBenchmark).setup("bdeu", "gaussian")


def test_count_workload_has_dependent_counts():
    frame = benchmarking.ScoreBenchmark.workloads["counts"].inputs
    assert set(frame.dtypes.astype(str)) == {"int64"}
    assert frame.min(axis=None) == 0
    assert frame["v0"].corr(frame["v1"]) > 0.2

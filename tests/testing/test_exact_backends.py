"""The kit detects each defect that is planted in an exact backend, and passes the backend without it."""

import math
import re
from types import SimpleNamespace

import networkx as nx
import numpy as np
import pandas as pd
import pytest

import sepset
import sepset as ss
from sepset import queries
from sepset.plugin import Answer, Cost, Declined
from sepset.testing import ConformanceError, backend_checks, build_model, check_backend
from sepset.testing.catalog import list_cases
from sepset.testing.comparisons import flatten_result
from sepset.testing.source_text import format_query
from sepset.toolkit import Evidence
from sepset_plugins.enumeration import EnumerationSolver
from tests.testing.registration import register_object, run_backend_check

pytestmark = pytest.mark.once

REUSED_BUFFER = np.zeros(1000)


class AlteredBackend:
    """A backend that answers one query type with `answer_function(solver, query)`, on the models that it accepts."""

    name = "altered"

    def __init__(self, query_type, answer_function, accepts=lambda model, query: True, is_exact=True):
        self._query_type = query_type
        self._answer_function = answer_function
        self._accepts = accepts
        self._is_exact = is_exact

    def assess(self, model, query, options):
        if type(query) is not self._query_type:
            return Declined("it answers one query type")
        if model.domain.sizes.size > 12 or not self._accepts(model, query):
            return Declined("the model is outside its domain")
        return Cost(1, 1, self._is_exact)

    def prepare(self, model, options):
        solver = SimpleNamespace(model=model, options=options, cache={}, solve=EnumerationSolver(model).answer)
        return SimpleNamespace(answer=lambda query: self._answer_function(solver, query))


def register_backend(*arguments, **options):
    return register_object("sepset_backends", AlteredBackend(*arguments, **options))


def solve_with_arrays(solver, query, **fields):
    """Answer `query` for a copy of the model in which some fields of the array form are replaced."""
    return EnumerationSolver(
        SimpleNamespace(arrays=solver.model.arrays._replace(**fields), domain=solver.model.domain)
    ).answer(query)


def solve_exactly(solver, query):
    return solver.solve(query)


def drop_loop_closing_factors(solver, query):
    arrays = solver.model.arrays
    components = nx.utils.UnionFind()
    multipliers = arrays.multipliers.copy()
    for factor_index in range(arrays.factor_count):
        scope = arrays.scope(factor_index).tolist()
        if len({components[index] for index in scope}) < len(scope):
            multipliers[factor_index] = 0
        components.union(*scope)
    return solve_with_arrays(solver, query, multipliers=multipliers)


def assume_sorted_scopes(solver, query):
    """Read a table as transposed whenever its scope is not in the order of the variables."""
    arrays = solver.model.arrays
    sorted_scopes = [np.sort(arrays.scope(factor_index)) for factor_index in range(arrays.factor_count)]
    return solve_with_arrays(solver, query, scope_variables=np.concatenate(sorted_scopes))


def ignore_multipliers(solver, query):
    return solve_with_arrays(solver, query, multipliers=np.ones(solver.model.arrays.factor_count))


def round_tables_to_single_precision(solver, query):
    log_tables = solver.model.arrays.log_tables
    return solve_with_arrays(solver, query, log_tables=log_tables.astype(np.float32).astype(float))


def ignore_soft_evidence(solver, query):
    query.evidence.log_weights = None
    return solver.solve(query)


def normalize_likelihoods(solver, query):
    return solver.solve(query) - query.evidence.max_log_weight


def cache_by_observed_variables(solver, query):
    key = (query.targets, (query.evidence.codes >= 0).tobytes())
    if key not in solver.cache:
        solver.cache[key] = solver.solve(query)
    return solver.cache[key].copy()


def ignore_variables_without_factors(solver, query):
    is_unused = np.isin(np.arange(len(solver.model.domain)), solver.model.arrays.scope_variables, invert=True)
    return solver.solve(query) - np.log(solver.model.domain.sizes[is_unused]).sum()


def clip_zeros(solver, query):
    return np.maximum(solver.solve(query), 1e-200)


def simulate_underflow(solver, query):
    log_partition = solver.solve(query)
    return log_partition if log_partition > -745 else -math.inf


def ignore_impossible_evidence(solver, query):
    try:
        return solver.solve(query)
    except ss.ImpossibleEvidence:
        return solver.solve(query.replace(evidence=Evidence(solver.model.domain)))


def sort_targets(solver, query):
    return solver.solve(query.replace(targets=tuple(sorted(query.targets))))


def return_second_best(solver, query):
    return solver.solve(queries.Top(2, query.evidence))[-1]


def misreport_score(solver, query):
    second_best_codes, _ = return_second_best(solver, query)
    _, best_log_score = solver.solve(query)
    return second_best_codes, best_log_score


def project_mpe(solver, query):
    codes, _ = solver.solve(queries.MPE(query.evidence))
    target_evidence = query.evidence.copy_with_codes(list(query.targets), codes)
    log_likelihood = sum(query.evidence.log_likelihood(target)[codes[target]] for target in query.targets)
    return codes[list(query.targets)], solver.solve(queries.LogPartition(target_evidence)) + log_likelihood


def store_codes_in_bytes(solver, query):
    return solver.solve(query).astype(np.uint8)


def ignore_seed(solver, query):
    return solver.solve(query.replace(seed=None))


def use_constant_seed(solver, query):
    return solver.solve(query.replace(seed=7))


def sample_variables_independently(solver, query):
    return np.random.default_rng(query.seed).permuted(solver.solve(query), axis=1)


def sort_rows(solver, query):
    codes = solver.solve(query)
    return codes[:, np.lexsort(codes)]


def split_draws_by_thread(solver, query):
    counts = map(len, np.array_split(range(query.count), solver.options.threads))
    seeds = np.random.default_rng(query.seed).integers(2**31, size=solver.options.threads)
    shards = [solver.solve(query.replace(count=count, seed=seed)) for count, seed in zip(counts, seeds, strict=True)]
    return np.hstack(shards)


def use_global_random_state(solver, query):
    np.random.random()  # noqa: NPY002
    return solver.solve(query)


def keep_generator_between_queries(solver, query):
    rng = solver.cache.setdefault(query.seed, np.random.default_rng(query.seed))
    return solver.solve(query.replace(seed=int(rng.integers(2**31))))


def modify_model(solver, query):
    solver.model.arrays.multipliers[0] *= 1 + 1e-13
    return solver.solve(query)


def reuse_result_buffer(solver, query):
    values = solver.solve(query)
    REUSED_BUFFER[: values.size] = values
    return REUSED_BUFFER[: values.size]


def report_false_bound(solver, query):
    return Answer(solver.solve(query), lower=solver.solve(query) + 0.1, converged=False, exact=False)


def raise_unexpected_error(solver, query):
    raise ZeroDivisionError


DEFECTS = [
    (queries.Marginals, drop_loop_closing_factors, "ordinary", "the probability of"),
    (queries.LogPartition, assume_sorted_scopes, "pairwise", "exact value"),
    (queries.Marginals, ignore_multipliers, "pairwise", "exact value"),
    (queries.Marginals, round_tables_to_single_precision, "ordinary", "exact value"),
    (queries.Marginals, ignore_soft_evidence, "ordinary", "Likelihood"),
    (queries.LogPartition, normalize_likelihoods, "ordinary", "Likelihood"),
    (queries.Marginals, cache_by_observed_variables, "ordinary", "exact value"),
    (queries.LogPartition, ignore_variables_without_factors, "disconnected", "exact value"),
    (queries.Marginals, clip_zeros, "zeros", "is 1e-200, but the exact value is 0"),
    (queries.LogPartition, simulate_underflow, "extreme-weights", "is -inf"),
    (queries.Marginals, ignore_impossible_evidence, "impossible-evidence", "did not raise ImpossibleEvidence"),
    (queries.Joint, sort_targets, "ordinary", "exact value"),
    (queries.MPE, return_second_best, "ordinary", "but should be"),
    (queries.MPE, misreport_score, "ordinary", "the log score of"),
    (queries.MarginalMAP, project_mpe, "ordinary", "but should be"),
    (queries.Sample, store_codes_in_bytes, "large", "the frequency of"),
    (queries.Sample, ignore_seed, "seeds", "under the same seed"),
    (queries.Sample, use_constant_seed, "seeds", "same for seed=0 and seed=1"),
    (queries.Sample, sample_variables_independently, "ordinary", "the frequency of"),
    (queries.Sample, sort_rows, "ordinary", "in the first 501 rows"),
    (queries.Sample, split_draws_by_thread, "threads", "with threads=3"),
    (queries.Sample, keep_generator_between_queries, "no-side-effects", "when it is repeated"),
    (queries.MPE, use_global_random_state, "seeds", "global random state"),
    (queries.MPE, modify_model, "unchanged-inputs", "modified model.arrays"),
    (queries.Marginals, reuse_result_buffer, "no-side-effects", "after later queries"),
    (queries.LogPartition, report_false_bound, "ordinary", "the lower bound"),
    (queries.MPE, raise_unexpected_error, "ordinary", "raised ZeroDivisionError"),
]


@pytest.mark.parametrize(
    ("query_type", "answer_function", "check_name", "message"), DEFECTS, ids=[row[1].__name__ for row in DEFECTS]
)
def test_check_detects_defect_and_passes_correct_twin(query_type, answer_function, check_name, message):
    with register_backend(query_type, answer_function), pytest.raises(AssertionError, match=re.escape(message)):
        run_backend_check("altered", check_name)
    with register_backend(query_type, solve_exactly):
        run_backend_check("altered", check_name)


def is_ferromagnetic_ising(model, query):
    if not isinstance(model, ss.PairwiseMRF) or model.pair_energy.shape != (2, 2) or model.has_zeros:
        return False
    [[first_diagonal, upper], [lower, second_diagonal]] = model.pair_energy
    return first_diagonal == second_diagonal < upper == lower and np.all(model.weights > 0)


def is_tree(model, query):
    return nx.is_tree(model.to_markov().graph)


def is_binary(model, query):
    return np.all(model.domain.sizes == 2)


def has_only_unary_factors(model, query):
    return np.all(np.diff(model.arrays.scope_starts) == 1)


@pytest.mark.parametrize(
    ("accepts", "min_model_count", "answer_function"),
    [
        (is_ferromagnetic_ising, 8, drop_loop_closing_factors),
        (is_tree, 8, assume_sorted_scopes),
        (is_binary, 20, drop_loop_closing_factors),
        (has_only_unary_factors, 3, ignore_soft_evidence),
    ],
)
def test_backend_with_narrow_domain_receives_informative_cases(accepts, min_model_count, answer_function):
    with register_backend(queries.LogPartition, solve_exactly, accepts):
        report = check_backend("altered")
    assert len({record.case for record in report.records if record.status == "passed"}) >= min_model_count
    assert "the model is outside its domain" in str(report)
    with register_backend(queries.LogPartition, answer_function, accepts), pytest.raises(ConformanceError):
        check_backend("altered")


def is_symmetric_problem(model, query):
    return isinstance(model, ss.PairwiseMRF) and not model.unary_energy.any() and not query.evidence.observed


@pytest.mark.parametrize("accepts", [is_symmetric_problem, lambda model, query: False])
def test_check_rejects_backend_whose_cases_are_trivial(accepts):
    with (
        register_backend(queries.Marginals, solve_exactly, accepts),
        pytest.raises(AssertionError, match=r"only 0 cases .* Pass models=\[\.\.\.\]"),
    ):
        run_backend_check("altered", "accepts-something")


class Ring(ss.MarkovNetwork):
    """A model class that the kit does not know."""


def is_ring(model, query):
    return isinstance(model, Ring)


def test_custom_models_are_checked_with_generated_or_given_evidence():
    ring = Ring([ss.Factor([index, (index + 1) % 4], [[3, 1], [2, 5]]) for index in range(4)])
    with register_backend(queries.Marginals, solve_exactly, is_ring):
        report = check_backend("altered", models=[ring])
    assert {record.case for record in report.records if record.status == "passed"} == {"models[0]"}
    with (
        register_backend(queries.Marginals, drop_loop_closing_factors, is_ring),
        pytest.raises(AssertionError, match=r"ss.infer\(models\[0\]\[0\], .*evidence=\{1: 0\}"),
    ):
        run_backend_check("altered", "custom-models", models=iter([(ring, {1: 0})]))


def test_custom_evidence_may_have_arrays_for_plates():
    model = build_model("gaussian-hidden-markov")
    evidence = {"Level": [0.1, None, 2.0], "State[1]": ss.OneOf(["a", "c"])}
    report = check_backend("forward-backward", models=[(model, evidence)])
    assert ("models[0]", "BayesianNetwork", "Marginals", "passed", "") in report.records


def test_failure_names_values_and_code_that_reproduces_them():
    with register_backend(queries.LogPartition, normalize_likelihoods, has_only_unary_factors):
        with pytest.raises(ConformanceError, match=r"fails 2 of 17 checks.\nordinary: LogPartition on") as error_info:
            check_backend("altered")
        pattern = r"LogPartition on (\S+) .* the value is (\S+), but the exact value is (\S+)\.\n +Reproduce: (.*)"
        name, actual, expected, code = re.search(pattern, error_info.value.report.failures["ordinary"]).groups()
        namespace = {"ss": ss, "sepset": sepset, "pd": pd}
        assert eval(code, namespace) == float(actual)
    assert eval(code.replace("'altered'", "'junction-tree'"), namespace) == pytest.approx(float(expected))
    assert isinstance(build_model(name), ss.Model)


def test_source_text_of_every_query_gives_same_result():
    [case] = [case for case in list_cases() if case.name == "markov-pairwise"]
    inference = ss.infer(case.model)
    assert "ss.OneOf" in format_query(case.list_queries(0)[0])
    for query in case.list_queries(0):
        rebuilt_query = eval(format_query(query), {"ss": ss, "pd": pd})
        np.testing.assert_array_equal(
            flatten_result(inference.run(rebuilt_query)), flatten_result(inference.run(query))
        )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: check_backend("junction_tree"), "Did you mean 'junction-tree'"),
        (lambda: check_backend("junction-tree", samples=10), "takes the option 'samples'"),
        (lambda: check_backend("gibbs", chains=3), "chains must be"),
        (lambda: check_backend("junction-tree", models=ss.examples.asia()), r"Write models=\[model\]"),
        (lambda: backend_checks("junction-tree", models=["asia.bif"]), r"models\[0\] must be a model"),
        (lambda: build_model("ising_grid"), "Did you mean 'ising-grid'"),
    ],
)
def test_kit_rejects_invalid_argument(function, message):
    with pytest.raises(ss.InvalidArgument, match=message):
        function()

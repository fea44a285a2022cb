"""Noisy-OR, noisy-MAX and deterministic conditionals, and a plugin's conditional with `factorize`."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sepset as ss
from benchmarks.workloads import generate_diagnosis_network
from sepset.exact.elimination_order import find_greedy_order
from sepset.exact.output_spec import OutputSpec
from sepset.exact.plan import create_variable_records
from sepset.exact.reduced_model import ReducedModel
from tests.support.models import COMPILED_BACKENDS, assert_same_answers, build_serialized_copies

UNIFORM_ROOT = ss.CPT("A", [0, 1], [0.5, 0.5])


def build_bernoulli_roots(root_count, probability):
    return [ss.CPT(index, [0, 1], [1 - probability, probability]) for index in range(root_count)]


def build_seventy_parent_network():
    noisy_or = ss.NoisyOr("Y", ["off", "on"], range(70), [0.1] * 70)
    return ss.BayesianNetwork([*build_bernoulli_roots(70, 0.1), noisy_or])


@pytest.mark.parametrize(
    "backend", [None, *COMPILED_BACKENDS, "loopy-bp", "ancestral", "gibbs", "mini-bucket", "portfolio"]
)
def test_noisy_or_with_seventy_parents_gives_marginals(backend):
    marginals = ss.infer(build_seventy_parent_network(), backend, seed=0).marginals()
    tolerance = 1e-8 if marginals.info.exact else 0.02
    assert len(marginals) == 71
    assert marginals["Y"]["on"] == pytest.approx(0.50516134, abs=tolerance)


def test_noisy_or_with_seventy_parents_supports_other_queries():
    inference = ss.infer(build_seventy_parent_network())
    assert inference.marginals({"Y": "off"}, 3)[3][1] == pytest.approx(0.09 / 0.99)
    assert inference.mpe({"Y": "off"}).log_score == pytest.approx(70 * np.log(0.9))
    assert list(inference.sample(5, {"Y": "on"})) == [*range(70), "Y"]
    assert inference.predict_proba(pd.DataFrame({0: [1]}), "Y")["off"][0] == pytest.approx(0.9 * 0.99**69)
    assert inference.explain().backend in COMPILED_BACKENDS
    assert build_seventy_parent_network().parameter_count().free == 141
    with pytest.raises(ss.TooCostly, match="'Y'"):
        inference.expected_counts()


def test_noisy_or_preserves_precision_of_tiny_probabilities():
    model = ss.BayesianNetwork([*build_bernoulli_roots(3, 0.5), ss.NoisyOr("Y", [0, 1], range(3), [1e-30] * 3)])
    assert ss.infer(model).log_evidence({"Y": 1}) == pytest.approx(np.log(1.5e-30))
    assert model.factors[-1].values[1, 1, 1, 1] == pytest.approx(3e-30, rel=1e-12, abs=0)


@pytest.mark.parametrize("seed", range(5))
def test_compact_conditionals_match_dense_tables(seed):
    rng = np.random.default_rng(seed)
    roots = [ss.CPT(name, range(size), rng.dirichlet([1] * size)) for name, size in zip("ABC", (2, 3, 2), strict=True)]
    leak = rng.dirichlet([5, 1, 1])
    effects = [rng.dirichlet([1] * 3, size) for size in (2, 2, 3)]
    noisy_max_table = np.zeros((2, 2, 3, 3))
    for c_code, a_code, b_code, *caused_codes in product(range(2), range(2), range(3), *[range(3)] * 4):
        rows = (leak, effects[0][c_code], effects[1][a_code], effects[2][b_code])
        probability = np.prod([row[code] for row, code in zip(rows, caused_codes, strict=True)])
        noisy_max_table[c_code, a_code, b_code, max(caused_codes)] += probability
    noisy_or_table = np.zeros((3, 2, 2))
    noisy_or_table[..., 0] = 0.95 * np.outer([1, 0.7, 0.2], [1, 0.4])
    noisy_or_table[..., 1] = 1 - noisy_or_table[..., 0]
    compact_conditionals = [
        ss.NoisyMax("M", range(3), ["C", "A", "B"], effects, leak),
        ss.NoisyOr("O", [0, 1], ["M", "A"], {"A": 0.6, "M": {1: 0.3, 2: 0.8}}, leak=0.05),
        ss.Deterministic("D", [False, True], lambda b_label, o_label: b_label > o_label, ["B", "O"]),
    ]
    dense_conditionals = [
        ss.CPT("M", range(3), noisy_max_table, ["C", "A", "B"]),
        ss.CPT("O", [0, 1], noisy_or_table, ["M", "A"]),
        ss.CPT("D", [False, True], np.eye(2)[[0, 0, 1, 0, 1, 1]], ["B", "O"]),
    ]
    model = ss.BayesianNetwork(roots + compact_conditionals)
    reference_model = ss.BayesianNetwork(roots + dense_conditionals)
    for model_copy in (model, *build_serialized_copies(model)):
        assert_same_answers(model_copy, reference_model, {"O": ss.Likelihood([1, 4]), "C": 1})
    counts = ss.infer(model).expected_counts({"D": True})
    reference_counts = ss.infer(reference_model).expected_counts({"D": True})
    assert_allclose(counts.flat, reference_counts.flat)


@pytest.mark.parametrize("highest_first", [False, True])
def test_noisy_max_with_many_states_multiplies_cumulative_distributions(highest_first):
    leak, *effect = np.random.default_rng(0).dirichlet(np.ones(40), 3)
    noisy_max = ss.NoisyMax("G", range(40), ["A"], [effect], leak, highest_first=highest_first)
    step = -1 if highest_first else 1
    cumulative_rows = noisy_max.tabulate([(0, 1)])[:, ::step].cumsum(axis=1)
    assert_allclose(cumulative_rows, leak[::step].cumsum() * np.array(effect)[:, ::step].cumsum(axis=1))


def compute_failure_probabilities(finding, causes):
    """Return the probability that each of `causes`, and lastly the leak, fails to turn the noisy-OR `finding` on."""
    probabilities = np.ones(len(causes) + 1, np.longdouble)
    cause_indices = [*map(causes.index, finding.parents), len(causes)]
    probabilities[cause_indices] = 1 - np.array([*finding.strengths, finding.leak], np.longdouble)
    return probabilities


def test_diagnosis_network_matches_quickscore():
    """Quickscore applies inclusion-exclusion to the subsets of the positive findings."""
    model, evidence = generate_diagnosis_network()
    causes = [f"c{index}" for index in range(500)]
    priors = np.array([model.conditionals[name].tabulate([])[0] for name in causes], np.longdouble)
    failures = {name: compute_failure_probabilities(model.conditionals[name], causes) for name in evidence}
    negative_failures = np.prod([failures[name] for name, label in evidence.items() if label == "no"], axis=0)
    positive_failures = np.array([failures[name] for name, label in evidence.items() if label == "yes"])
    evidence_probability = 0
    joint_probabilities = 0
    for subset_mask in product([False, True], repeat=len(positive_failures)):
        subset_failures = negative_failures * positive_failures[list(subset_mask)].prod(axis=0)
        cause_terms = priors[:, 0] + priors[:, 1] * subset_failures[:500]
        signed_weight = (-1) ** sum(subset_mask) * subset_failures[500] * cause_terms.prod()
        evidence_probability = evidence_probability + signed_weight
        joint_probabilities = joint_probabilities + signed_weight * priors[:, 1] * subset_failures[:500] / cause_terms
    marginals = ss.infer(model).marginals(evidence, causes)
    assert marginals.info.exact
    assert_allclose(marginals.to_array()[:, 1], (joint_probabilities / evidence_probability).astype(float), rtol=1e-5)


def test_diagnosis_network_with_high_treewidth_is_partitioned():
    model, evidence = generate_diagnosis_network(cause_count=90, finding_count=120, positive_count=3, negative_count=10)
    inference = ss.infer(model, memory_limit=1e8)
    assert inference.explain(ss.queries.Marginals(evidence)).backend == "in parts"
    marginals = inference.marginals(evidence)
    samples = inference.sample(4000, evidence, seed=0)
    assert marginals.info.exact
    assert samples.attrs["info"].exact
    for name in model.variables[::15]:
        assert_allclose(marginals[name].values, inference.marginals(evidence, [name])[name].values)
    assert_allclose((samples == "yes").mean(), marginals.to_array()[:, 1], atol=0.035)
    findings = list(model.variables[:89:-1])
    assert_allclose(inference.marginals(evidence, findings).to_array(), marginals.to_array()[:89:-1])
    finding_samples = inference.sample(4000, evidence, variables=findings, seed=1)
    assert_allclose((finding_samples == "yes").mean(), marginals.to_array()[:89:-1, 1], atol=0.035)


def test_greedy_order_stops_early_only_above_entry_limit(monkeypatch):
    network, _ = generate_diagnosis_network(cause_count=250, finding_count=2000, negative_count=1)
    reduced_model = ReducedModel.from_array_form(network.auxiliary_model.arrays)

    def find_order(max_entry_count):
        monkeypatch.setattr("sepset.exact.elimination_order.MAX_ENTRY_COUNT", max_entry_count)
        return find_greedy_order(reduced_model, create_variable_records(reduced_model, OutputSpec()))

    complete_order = find_order(1e100)
    abandoned_order = find_order(1e6)
    assert find_order(complete_order.entry_count).is_complete
    assert not abandoned_order.is_complete
    assert abandoned_order.search_operations < complete_order.search_operations / 2


def test_noisy_or_rejects_parent_with_on_before_off():
    parent = ss.CPT("Test", ["positive", "negative"], [0.1, 0.9])
    with pytest.raises(ss.ModelError, match="by label"):
        ss.BayesianNetwork([parent, ss.NoisyOr("Worry", ["no", "yes"], ["Test"], [0.9])])


def test_deterministic_reports_labels_at_which_function_fails():
    with pytest.raises(ss.ModelError, match=r"'Copy' fails at the labels \(0,\)"):
        ss.BayesianNetwork([UNIFORM_ROOT, ss.Deterministic("Copy", [0, 1], lambda: 0, ["A"])])


class ParityConditional:
    """A plugin's conditional, whose variable is the sum of its binary parents modulo 2."""

    states = (0, 1)

    def __init__(self, variable, parents):
        self.variable = variable
        self.parents = tuple(parents)

    def tabulate(self, parent_states):
        return np.eye(2)[[sum(labels) % 2 for labels in product(*parent_states)]]

    def factorize(self, parents, new_name):
        accumulator, *middle_parents, last_parent = parents
        for parent in middle_parents:
            auxiliary_name = new_name()
            yield ss.Deterministic(auxiliary_name, [0, 1], int.__xor__, [accumulator, parent])
            accumulator = auxiliary_name
        yield ss.Deterministic(self.variable, [0, 1], int.__xor__, [accumulator, last_parent])

    def to_data(self):
        return {"type": "Parity", "variable": self.variable, "parents": list(self.parents)}


def test_plugin_conditional_is_factorized():
    # The name "helper 3" would collide with that of an auxiliary variable.
    model = ss.BayesianNetwork([*build_bernoulli_roots(100, 0.01), ParityConditional("helper 3", range(100))])
    assert ss.infer(model).marginals()["helper 3"][0] == pytest.approx((1 + 0.98**100) / 2)
    small_model = ss.BayesianNetwork([*build_bernoulli_roots(4, 0.3), ParityConditional("P", range(4))])
    assert_same_answers(small_model, small_model.to_markov(), {"P": 1})


def build_network_with_child(child):
    return ss.BayesianNetwork([UNIFORM_ROOT, child])


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: ss.NoisyOr("Y", ["yes", "no"], ["A"], [0.5]), "off and then on"),
        (lambda: ss.NoisyOr("Y", [0, 1], ["A"], [0.5, 0.5]), "1 parents"),
        (lambda: ss.NoisyOr("Y", [0, 1], ["A"], [1.5]), "from 0 to 1"),
        (lambda: ss.NoisyOr("Y", [0, 1], ["A"], [0.5], leak=np.nan), "from 0 to 1"),
        (
            lambda: ss.BayesianNetwork([*ss.examples.asia().declarations, ss.NoisyOr("Y", [0, 1], ["tub"], [0.5])]),
            "'yes': 0.5",
        ),
        (lambda: build_network_with_child(ss.NoisyOr("Y", [0, 1], ["A"], [{2: 0.5}])), "not a state of 'A'"),
        (lambda: build_network_with_child(ss.NoisyMax("Y", [0, 1], ["A"], [{1: [0.5, 0.9]}])), "A=1 sums to 1.4"),
        (lambda: build_network_with_child(ss.Deterministic("Y", [0, 1], lambda label: 2 * label, ["A"])), r"\(1,\)"),
        (
            lambda: ss.BayesianNetwork(
                [*build_bernoulli_roots(70, 0.5), ss.Deterministic("Y", [0, 1], max, range(70))]
            ),
            "Split",
        ),
    ],
)
def test_compact_conditional_rejects_invalid_input(invalid_call, message):
    with pytest.raises(ss.ModelError, match=message):
        invalid_call()

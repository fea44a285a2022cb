"""Plates, compared with the equivalent unrolled networks."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sepset as ss
from benchmarks.workloads import generate_hmm, generate_hmm_tables
from sepset.testing.comparisons import assert_matches_reference
from sepset.testing.gaussian_reference import compute_dense_posterior
from tests.support.models import assert_same_answers, build_serialized_copies

RNG = np.random.default_rng(0)
BINARY_LABELS = [0, 1]
INITIAL_CPT = ss.CPT("X", BINARY_LABELS, [0.3, 0.7])
TRANSITION_CPT = ss.CPT("X", BINARY_LABELS, [[0.9, 0.1], [0.2, 0.8]], ["X[t-1]"])


def draw_stochastic_table(*shape):
    return RNG.dirichlet(np.ones(shape[-1]), shape[:-1])


def build_chain(step_count, *output_conditionals):
    plate = ss.Plate("t", step_count, [TRANSITION_CPT, *output_conditionals], first=[INITIAL_CPT])
    return ss.BayesianNetwork([plate])


def test_crossed_and_nested_plates_match_unrolled_network():
    year_table = draw_stochastic_table(2)
    difficulty_table = draw_stochastic_table(2, 2)
    ability_table = draw_stochastic_table(2)
    grade_table = draw_stochastic_table(2, 2, 3)
    year_cpt = ss.CPT("Year", BINARY_LABELS, year_table)
    course_plate = ss.Plate("course", 2, [ss.CPT("Hard", BINARY_LABELS, difficulty_table, ["Year"])])
    grade_plate = ss.Plate("course", 2, [ss.CPT("Grade", list("abc"), grade_table, ["Able", "Hard"])])
    student_plate = ss.Plate("student", 3, [ss.CPT("Able", BINARY_LABELS, ability_table), grade_plate])
    model = ss.BayesianNetwork([course_plate, year_cpt, student_plate])

    unrolled_cpts = [ss.CPT(f"Hard[{course}]", BINARY_LABELS, difficulty_table, ["Year"]) for course in range(2)]
    unrolled_cpts.append(year_cpt)
    unrolled_cpts += [ss.CPT(f"Able[{student}]", BINARY_LABELS, ability_table) for student in range(3)]
    for student, course in np.ndindex(3, 2):
        parents = [f"Able[{student}]", f"Hard[{course}]"]
        unrolled_cpts.append(ss.CPT(f"Grade[{student},{course}]", list("abc"), grade_table, parents))
    reference_model = ss.BayesianNetwork(unrolled_cpts)

    evidence = {"Grade[0,1]": "a", "Grade[2,0]": "c", "Grade[2,1]": "b"}
    assert model.variables == reference_model.variables
    assert set(model.graph.edges) == set(reference_model.graph.edges)
    rebuilt_model = ss.BayesianNetwork(model.conditionals.values())
    for equivalent_model in (model, *build_serialized_copies(model), rebuilt_model, model.to_markov()):
        assert_same_answers(equivalent_model, reference_model, evidence)
    array_evidence = {"grade": [[None, "a"], [None, np.nan], ["C", None]], "Grade[2, 1]": "b"}
    marginals = ss.infer(model).marginals(array_evidence, ["Able", "Grade"])
    expected = ss.infer(reference_model).marginals(evidence)
    assert_allclose(marginals["Able"].values, [expected[f"Able[{student}]"].values for student in range(3)])
    assert_allclose(marginals["Grade"].to_pandas().loc[(1, 0)], expected["Grade[1,0]"].values)
    assert marginals["Grade"][1, -1]["b"] == pytest.approx(expected["Grade[1,1]"]["b"])
    assert ss.infer(model).mpe(evidence)["Grade"][2].tolist() == ["c", "b"]
    assert model.by_index(ss.infer(model).sample(4, evidence), "Grade")[:, 2].tolist() == [["c", "b"]] * 4
    assert model.independent("Able", "Hard")
    assert not model.independent("Able[0]", "Able[1]", given="Grade")
    assert model.parameter_count().free == 1 + 2 + 1 + 8


def test_plate_supports_long_lags_noisy_or_and_fixed_indices():
    first_order_table = draw_stochastic_table(2, 2)
    second_order_table = draw_stochastic_table(2, 2, 2)
    end_table = draw_stochastic_table(2, 2)
    repeated_conditionals = [
        ss.CPT("X", BINARY_LABELS, second_order_table, ["X[t-2]", "Y[t - 1]"]),
        ss.NoisyOr("Y", BINARY_LABELS, ["X", "X[0]", "G"], [0.5, 0.2, 0.7]),
    ]
    initial_conditionals = [
        ss.CPT("X", BINARY_LABELS, first_order_table, ["X[t-1]"]),
        INITIAL_CPT,
        ss.Deterministic("Y", BINARY_LABELS, lambda label: 1 - label, ["X"]),
    ]
    unplated_cpts = [ss.CPT("G", BINARY_LABELS, [0.4, 0.6]), ss.CPT("End", BINARY_LABELS, end_table, ["Y[3]"])]
    model = ss.BayesianNetwork([ss.Plate("t", 4, repeated_conditionals, initial_conditionals), *unplated_cpts])
    unrolled_conditionals = [
        ss.CPT("X[0]", BINARY_LABELS, [0.3, 0.7]),
        ss.CPT("X[1]", BINARY_LABELS, first_order_table, ["X[0]"]),
    ]
    unrolled_conditionals += [
        ss.CPT(f"X[{step}]", BINARY_LABELS, second_order_table, [f"X[{step - 2}]", f"Y[{step - 1}]"]) for step in (2, 3)
    ]
    unrolled_conditionals += [ss.CPT("Y[0]", BINARY_LABELS, [[0, 1], [1, 0]], ["X[0]"])]
    unrolled_conditionals += [
        ss.NoisyOr(f"Y[{step}]", BINARY_LABELS, [f"X[{step}]", "X[0]", "G"], [0.5, 0.2, 0.7]) for step in (1, 2, 3)
    ]
    for model_copy in (model, *build_serialized_copies(model)):
        assert_same_answers(
            model_copy, ss.BayesianNetwork(unrolled_conditionals + unplated_cpts).to_markov(), {"End": 1}
        )
    assert ss.infer(model).marginals({"Y": [0, None, 1, 1]})["X"].values[0, 1] == 1


def test_do_sets_single_members():
    model = build_chain(4)
    for intervened_model in (
        model.do({"X[2]": 1}),
        model.do({"X": [None, None, 1, None]}),
        model.do({"X[2]": 0}).do({"X[2]": 1}),
    ):
        assert_allclose(
            ss.infer(build_serialized_copies(intervened_model)[1]).marginals()["X"].values[:, 1], [0.7, 0.59, 1, 0.8]
        )
    assert ss.infer(model.do({"X": 0})).mpe()["X"].tolist() == [0] * 4


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(("state_count", "step_count"), [(1, 3), (3, 4), (9, 2), (3, 1)])
def test_forward_backward_matches_enumeration_for_every_query(state_count, step_count, has_zeros, monkeypatch):
    monkeypatch.setattr("sepset.exact.forward_backward._CHUNK_OPERATIONS", 1)
    is_log_space_forced = has_zeros and step_count == 4
    monkeypatch.setattr("sepset.exact.forward_backward.MIN_LINEAR_TRANSITION", 2 if is_log_space_forced else 1e-60)
    transitions = draw_stochastic_table(state_count, state_count)
    if has_zeros:
        transitions = np.triu(transitions)
    transitions = transitions / transitions.sum(1, keepdims=True)
    outputs = [ss.CPT(name, BINARY_LABELS, draw_stochastic_table(state_count, 2), ["S"]) for name in "AB"]
    conditionals = [outputs[0], ss.CPT("S", range(state_count), transitions, ["S[t-1]"]), outputs[1]]
    initial_cpt = ss.CPT("S", range(state_count), draw_stochastic_table(state_count))
    model = ss.BayesianNetwork([ss.Plate("t", step_count, conditionals, [initial_cpt])])
    inference = ss.infer(model, "forward-backward")
    reference_inference = ss.infer(model, "enumeration")
    partial_evidence = {"A": [1, 0, None, 1][:step_count]}
    soft_evidence = {"A[0]": ss.Likelihood([0.2, 3]), f"S[{step_count - 1}]": ss.OneOf([0, state_count - 1]), "B[0]": 1}
    state_evidence = {"S[0]": 0, "B": np.ones(step_count, int)}
    for evidence in (None, partial_evidence, soft_evidence, state_evidence):
        queries = [ss.queries.Marginals(evidence, names) for names in (None, "S", ["B", "S[0]"])]
        queries += [ss.queries.LogEvidence(evidence), ss.queries.MPE(evidence), ss.queries.Sample(2000, evidence, 0)]
        for query in queries:
            assert_matches_reference(query, inference.run(query), reference_inference)


@pytest.mark.parametrize("state_count", [4, 21])
def test_forward_backward_matches_junction_tree_on_long_chain(state_count):
    model = generate_hmm(*generate_hmm_tables(state_count), 3000)
    evidence = {"Symbol": RNG.integers(16, size=3000)}
    inference = ss.infer(model)
    reference_inference = ss.infer(model, "junction-tree")
    assert inference.marginals(evidence).info.backend == "forward-backward"
    assert_allclose(inference.marginals(evidence).flat, reference_inference.marginals(evidence).flat, atol=1e-12)
    assert inference.log_evidence(evidence) == pytest.approx(reference_inference.log_evidence(evidence))
    assert inference.mpe(evidence).log_score == pytest.approx(reference_inference.mpe(evidence).log_score)


def test_forward_backward_handles_odds_outside_float_range():
    model = generate_hmm([0.3, 0.7], np.eye(2), [[0.9, 0.1], [0.1, 0.9]], 1000)
    inference = ss.infer(model, "forward-backward")
    evidence = {"Symbol": np.arange(1000) // 500}
    assert_allclose(inference.marginals(evidence)["State"].values, [[0.3, 0.7]] * 1000)
    assert inference.log_evidence(evidence) == pytest.approx(-1203.972804)
    assert inference.mpe(evidence)["State"].all()
    assert inference.log_evidence({"State[0]": 0, "State[999]": 1}) == -np.inf
    with pytest.raises(ss.ImpossibleEvidence):
        inference.marginals({"State[0]": 0, "State[999]": 1})


@pytest.mark.parametrize("backend", ["forward-backward", "gaussian"])
def test_nested_plates_with_gaussian_outputs_match_dense_posterior(backend):
    conditionals = [TRANSITION_CPT, ss.Gaussian("Y", ["X"], intercept=[0, 3], sd=[1, 0.05])]
    model = ss.BayesianNetwork([ss.Plate("run", 2, [ss.Plate("t", 3, conditionals, [INITIAL_CPT])])])
    values = np.array([[0.2, np.nan, 3.01], [3.0, 9.0, np.nan]])
    member_evidence = {
        f"Y[{run},{step}]": value for (run, step), value in np.ndenumerate(values) if not np.isnan(value)
    }
    reference = compute_dense_posterior(model, member_evidence)
    inference = ss.infer(model, backend)
    for evidence in ({"Y": values}, {"Y": np.ma.masked_invalid(values)}, {"Y": pd.DataFrame(values)}):
        marginals = inference.marginals(evidence)
        assert_allclose(marginals["X"].values.reshape(6, 2), list(reference.discrete_marginals.values()), atol=1e-12)
        assert_allclose(
            [marginals["Y"].mean.ravel(), marginals["Y"].sd.ravel() ** 2],
            [reference.mean, np.diag(reference.cov)],
            atol=1e-9,
        )
    assert inference.log_evidence({"Y": values}) == pytest.approx(reference.log_density)
    assert inference.marginals({"Y": values}, ["Y[1,2]", "X[0,0]"])["Y[1,2]"].mean == pytest.approx(reference.mean[-1])
    samples = model.by_index(inference.sample(20_000, {"Y": values}, seed=0), "Y")
    assert_allclose(samples.mean(axis=0).ravel(), reference.mean, atol=0.05)


def test_gaussian_chain_matches_dense_kalman_smoother():
    conditionals = [ss.Gaussian("X", ["X[t-1]"], weights=[0.5], sd=0.3), ss.Gaussian("Y", ["X"], weights=[2])]
    short_model = ss.BayesianNetwork([ss.Plate("t", 60, conditionals, [ss.Gaussian("X")])])
    long_model = ss.BayesianNetwork([ss.Plate("t", 20_000, conditionals, [ss.Gaussian("X")])])
    values = np.where(np.arange(20_000) % 10_000 < 20, RNG.normal(size=20_000), np.nan)
    reference = compute_dense_posterior(short_model, {f"Y[{step}]": values[step] for step in range(20)})
    marginals = ss.infer(long_model).marginals({"Y": values})
    assert_allclose(marginals["X"].mean[:60], reference.mean[:60], atol=1e-12)
    assert_allclose(marginals["X"].sd[:60] ** 2, np.diag(reference.cov)[:60], atol=1e-12)


def test_do_sets_all_members():
    output_cpt, replacement_cpt = (ss.CPT("Y", BINARY_LABELS, draw_stochastic_table(2, 2), ["X"]) for _ in range(2))
    model = build_chain(3, output_cpt).do({"Y[1]": 0})
    alternating_cpt = ss.CPT("X", BINARY_LABELS, [[0, 1], [1, 0]], ["X[t-1]"])
    assert_same_answers(model.do({"Y": replacement_cpt}), build_chain(3, replacement_cpt), {"Y[1]": 1})
    assert_allclose(ss.infer(model.do({"X": {1: 1}})).marginals()["X"].values[:, 1], 1)
    assert_allclose(ss.infer(model.do({"X": 0, "X[2]": 1})).marginals()["X"].values[:, 1], [0, 0, 1])
    assert_allclose(ss.infer(model.do({"X": alternating_cpt})).marginals()["X"].values[:, 1], [0.7, 0.3, 0.7])
    assert len(build_chain(10**7, output_cpt).do({"X": 1}).declarations) == 1


@pytest.mark.parametrize("backend", ["forward-backward", "junction-tree"])
def test_soft_evidence_array_matches_evidence_on_members(backend):
    inference = ss.infer(build_chain(3, ss.CPT("Y", range(3), draw_stochastic_table(2, 3), ["X"])), backend)
    state_weights = draw_stochastic_table(3, 2)
    output_weights = draw_stochastic_table(3, 3)
    for array_evidence, member_evidence in (
        (
            {"X": ss.Likelihood(state_weights)},
            {f"X[{index}]": ss.Likelihood(row) for index, row in enumerate(state_weights)},
        ),
        (
            {"Y": ss.Likelihood(output_weights)},
            {f"Y[{index}]": ss.Likelihood(row) for index, row in enumerate(output_weights)},
        ),
        ({"Y": [ss.OneOf([0, 2]), None, 1]}, {"Y[0]": ss.OneOf([0, 2]), "Y[2]": 1}),
    ):
        reference_inference = ss.infer(inference.model, "enumeration")
        assert_allclose(inference.marginals(array_evidence).flat, reference_inference.marginals(member_evidence).flat)
        assert inference.mpe(array_evidence).log_score == pytest.approx(
            reference_inference.mpe(member_evidence).log_score
        )


def test_small_noisy_or_in_plate_is_not_unrolled():
    model = build_chain(10**5, ss.NoisyOr("Y", BINARY_LABELS, ["X"], [0.8], leak=0.1))
    assert ss.infer(model).explain().backend == "forward-backward"
    assert "conditionals" not in vars(model)


def test_plate_marginal_gives_quantiles_by_index():
    marginal = ss.infer(build_chain(3, ss.Gaussian("Y", ["X"], intercept=[0, 4]))).marginals({"Y": [1, None, None]})[
        "Y"
    ]
    assert_allclose(marginal.quantile([0.1, 0.9])[0], 1)
    assert_allclose(marginal[-1].cdf(marginal.quantile([0.1, 0.9])[2]), [0.1, 0.9])
    with pytest.raises(IndexError, match="no member at 3"):
        marginal[3]


def test_frame_columns_match_plate_members():
    frame = pd.DataFrame({"X[0]": [0, 1], "x[2]": [None, 1]})
    assert_array_equal(ss.infer(build_chain(3)).predict(frame, "X[1]"), [0, 1])


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: ss.BayesianNetwork([ss.Plate("t", 3, [TRANSITION_CPT])]), "first="),
        (lambda: ss.BayesianNetwork([ss.Plate("t", 3, [INITIAL_CPT, INITIAL_CPT])]), "two distributions"),
        (
            lambda: ss.BayesianNetwork([ss.Plate("t", 3, [INITIAL_CPT]), ss.CPT("Y", BINARY_LABELS, np.eye(2), ["X"])]),
            r"'X\[0\]'",
        ),
        (
            lambda: ss.BayesianNetwork([ss.Plate("t", 3, [INITIAL_CPT]), ss.Plate("t", 4, [ss.Gaussian("Y")])]),
            "two sizes",
        ),
        (lambda: ss.BayesianNetwork([ss.Plate("t", 10**6, [ss.Plate("s", 10**6, [INITIAL_CPT])])]), "limit"),
        (lambda: build_chain(3, ss.CPT("Y", BINARY_LABELS, np.eye(2), ["X[t+1]"])), "minus a lag"),
        (lambda: build_chain(3, ss.CPT("Y", BINARY_LABELS, np.eye(2), ["X[3]"])), "t < 3"),
        (
            lambda: build_chain(3, ss.CPT("Y", BINARY_LABELS, draw_stochastic_table(2, 2, 2), ["X", "X[1]"])),
            r"'Y\[1\]'.*twice",
        ),
        (lambda: build_chain(3, ss.CPT("Y", BINARY_LABELS, np.eye(2), ["Y[t]"])), "cycle"),
        (lambda: build_chain(3, ss.CPT("Y", BINARY_LABELS, np.eye(2), ["Y[1]"])), "cycle|twice"),
        (lambda: build_chain(3).do({"X[0]": ss.CPT("X[0]", BINARY_LABELS, np.eye(2), ["X[2]"])}), "cycle"),
        (lambda: ss.Plate("t", 0, [INITIAL_CPT]), "at least 1"),
        (lambda: ss.infer(build_chain(3)).marginals({"X": [0, 1]}), r"shape \(3,\)"),
        (lambda: ss.infer(build_chain(3)).marginals({"X": np.array([0, 1, -1])}), r"-1 is not a state of 'X\[2\]'"),
        (lambda: ss.Plate("t", 3, []), "empty"),
        (lambda: build_chain(3).do({"X": [[1, 0], [1]]}), "shape"),
        (lambda: ss.infer(build_chain(3)).marginals({"X": ss.Likelihood([1, 2])}), r"\(3, 2\)"),
        (lambda: ss.infer(build_chain(3)).marginals({"X[0]": ss.Likelihood([[1], [2]])}), "2 x 1 weights"),
        (lambda: ss.infer(build_chain(3)).marginals({"X": pd.Series([0, 1, 1], [2, 0, 1])}), "by position"),
        (lambda: ss.infer(build_chain(3)).marginals({"X": [0, 1, 1], "X[1]": 0}), "twice"),
        (lambda: ss.infer(build_chain(3)).marginals({"X[3]": 0}), r"'X\[0\]' to 'X\[2\]'"),
        (lambda: ss.infer(build_chain(3)).log_likelihood(pd.DataFrame({"X": [0, 1, 1]})), "entire plate"),
    ],
)
def test_plate_rejects_invalid_input(invalid_call, message):
    with pytest.raises((ss.ModelError, ss.EvidenceError), match=message):
        invalid_call()

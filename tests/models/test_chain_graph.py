"""Chain graphs: the normalization of components, and their separation criterion."""

import numpy as np
import pytest

import sepset as ss
from sepset.testing import random_evidence
from tests.support.models import assert_same_answers, build_random_chain_graph, build_serialized_copies

ROOT_COUNT = 21


def build_component(variables, *scopes, table=((1, 2), (3, 4))):
    return ss.Component(list(variables), [ss.Factor(list(scope), table) for scope in scopes])


def build_noisy_or_of_all_roots(variable):
    return ss.NoisyOr(variable, [0, 1], range(ROOT_COUNT), [0.5] * ROOT_COUNT)


def build_component_of_all_roots(variable):
    return build_component([variable], *([variable, root] for root in range(ROOT_COUNT)))


def build_bipartite_chain_graph(build_child):
    roots = [ss.CPT(root, [0, 1], [0.5, 0.5]) for root in range(ROOT_COUNT)]
    return ss.ChainGraph([*roots, *map(build_child, range(ROOT_COUNT, 40))])


@pytest.mark.parametrize("seed", range(8))
def test_chain_graph_normalizes_each_component_for_each_parent_assignment(seed):
    model = build_random_chain_graph(seed, 0.6)
    axes = list(range(6))
    joint_table = 1
    for component in model.parts:
        einsum_arguments = []
        for name in axes:
            einsum_arguments += [np.ones(len(model.states[name])), [name]]
        for factor in component.factors:
            einsum_arguments += [factor.values, list(factor.variables)]
        component_table = np.einsum(*einsum_arguments, axes)
        joint_table = joint_table * component_table / component_table.sum(component.variables, keepdims=True)
    reference_model = ss.MarkovNetwork([ss.Factor(axes, joint_table)])
    for model_copy in (model, *build_serialized_copies(model)):
        assert_same_answers(model_copy, reference_model, random_evidence(model, seed))


def test_component_with_extreme_energies_preserves_parent_prior():
    factors = [ss.Factor.from_energy(["A", "C"], [[0, 1], [5000, 5001]]), ss.Factor(["C", "D"], np.eye(2))]
    component = ss.Component(["C", "D"], factors)
    prior = ss.CPT("A", ["no", "yes"], [0.3, 0.7])
    model = ss.ChainGraph([component, prior, ss.Deterministic("E", [0, 1], int, ["D"])])
    marginals = ss.infer(model).marginals()
    assert (marginals["A"]["yes"], marginals["E"][0]) == pytest.approx((0.7, 0.73105858))
    assert model.parameter_count().free == 1 + 4 + 2


def test_chain_graph_uses_lauritzen_wermuth_frydenberg_separation():
    component = build_component("CD", "AC", "CD", "BD", table=np.array([[2, 1], [1, 3]]))
    model = ss.ChainGraph([ss.CPT("A", [0, 1], [0.5, 0.5]), ss.CPT("B", [0, 1], [0.5, 0.5]), component])
    assert model.independent("A", "B")
    assert model.independent("C", "B", given=["A", "D"])
    assert not model.independent("A", "B", given=["C", "D"])
    assert [step.connection_type for step in model.active_path("A", "B", given="D").steps] == ["v-structure"] * 2
    assert not model.independent("C", "B", given="A")


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (
            lambda: ss.ChainGraph([build_component("AB", "AB", "CA"), build_component("C", "BC")]),
            "partially directed cycle",
        ),
        (lambda: ss.ChainGraph([build_component("B", "AB")]), "'A' is in no part"),
        (lambda: ss.ChainGraph([build_component("AB", "AB"), build_component("B", "AB")]), "'B' occurs more than once"),
        (lambda: build_component("C", "AB"), "cancel"),
        (
            lambda: ss.ChainGraph([build_component("AB", "AB"), build_component("C", "AC", table=[[1, 1], [0, 0]])]),
            "{'A': 1}",
        ),
        (lambda: ss.ChainGraph([ss.Gaussian("X")]), "discrete"),
        (lambda: build_bipartite_chain_graph(build_noisy_or_of_all_roots), "33,554,432 entries"),
        (lambda: build_bipartite_chain_graph(build_component_of_all_roots), "33,554,432 entries"),
    ],
)
def test_chain_graph_rejects_invalid_input(invalid_call, message):
    with pytest.raises(ss.ModelError, match=message):
        invalid_call()

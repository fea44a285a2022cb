"""A network keeps a plugin's conditional, or raises an error: it never becomes a table unnoticed."""

import pickle
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sepset as ss
from sepset.data.domain import VariableType
from sepset.plugin import Cost, ParentValues, hookimpl
from sepset.testing import plugged_in
from tests.support.densities import Exponential, NoisyCopy, Poisson, Softmax, build_poisson_hmm, sepset_types

pytestmark = pytest.mark.once

ROOT = ss.CPT("A", [0, 1], [0.25, 0.75])
COPY_NETWORK = ss.BayesianNetwork([ROOT, NoisyCopy("B", ("A",))])
COUNT_NETWORK = ss.BayesianNetwork([ROOT, ss.Gaussian("X"), Poisson("N", ["A", "X"], [0.1, 0.9], [0.5])])


class TableSubclass(ss.CPT):
    pass


def test_conditional_without_to_data_is_kept_and_cannot_be_saved(tmp_path):
    for model in (COPY_NETWORK, pickle.loads(pickle.dumps(COPY_NETWORK)), COPY_NETWORK.do({"A": 1})):
        assert model.conditionals["B"] == NoisyCopy("B", ("A",))
    plated_model = ss.BayesianNetwork([ss.Plate("i", 2, COPY_NETWORK.declarations)])
    for model in (COPY_NETWORK, plated_model, ss.BayesianNetwork(plated_model.conditionals.values())):
        with pytest.raises(ss.FormatError, match="The NoisyCopy of 'B' has no to_data"):
            ss.write(model, tmp_path / "model.sepset")
    ss.write(COPY_NETWORK, tmp_path / "model.bif")
    assert_allclose(ss.read(tmp_path / "model.bif").tables[1], COPY_NETWORK.tables[1])


def test_subclass_is_not_saved_as_its_base():
    model = ss.BayesianNetwork([TableSubclass("A", [0, 1], [0.5, 0.5])])
    assert type(pickle.loads(pickle.dumps(model)).conditionals["A"]) is TableSubclass
    with pytest.raises(ss.Unsupported, match="would be read back as its base class CPT"):
        model.to_data()


def test_chain_graph_rejects_plugin_conditional():
    with pytest.raises(ss.ModelError, match="would lose the NoisyCopy of 'B'"):
        ss.ChainGraph(COPY_NETWORK.declarations)


@pytest.mark.parametrize("model", [COUNT_NETWORK, build_poisson_hmm(3)])
def test_density_network_is_saved_only_with_its_plugin(model, tmp_path):
    path = tmp_path / "model.sepset"
    with pytest.raises(ss.FormatError, match="'Poisson' could not be read back"):
        ss.write(model, path)
    with plugged_in(sepset_types):
        ss.write(model, path)
        assert ss.read(path).to_data() == model.to_data()
    with pytest.raises(ss.FormatError, match="No installed plugin defines the type 'Poisson'"):
        ss.read(path)
    restored_model = pickle.loads(pickle.dumps(model))
    assert restored_model.to_data() == model.to_data()
    assert restored_model.domain.get_type(len(model.domain) - 1) is VariableType.COUNT


@pytest.mark.parametrize("suffix", ["bif", "dsc", "net", "xdsl", "xmlbif", "uai"])
def test_other_formats_reject_densities(suffix, tmp_path):
    with pytest.raises(ss.FormatError, match="'N'"):
        ss.write(COUNT_NETWORK, tmp_path / f"model.{suffix}")


def test_density_network_is_described_and_drawn():
    assert COUNT_NETWORK.domain.types.tolist() == [VariableType.DISCRETE, VariableType.CONTINUOUS, VariableType.COUNT]
    assert COUNT_NETWORK.parameter_count().free == 1 + 2 + 3
    marginals = ss.infer(COUNT_NETWORK).marginals({"X": 0.0, "A": 0})
    assert "1.10517" in repr(marginals)
    assert "1.11 ± 1.05" in COUNT_NETWORK.draw(marginals=marginals)._repr_svg_()
    with pytest.raises(ss.Unsupported, match="the Poisson of 'N' has only a density"):
        COUNT_NETWORK.tables  # noqa: B018
    with pytest.raises(ss.Unsupported, match="the Exponential of 'W' is unknown"):
        ss.BayesianNetwork([Exponential("W")]).parameter_count()


class UnnormalizedSoftmax(Softmax):
    def compute_log_density(self, values, parents):
        return np.zeros(len(parents))


@dataclass
class DensityWithoutDraws:
    variable = "Y"
    states = parents = ()
    compute_log_density = Exponential.compute_log_density


@pytest.mark.parametrize(
    ("child", "message"),
    [
        (Poisson, "the class Poisson itself"),
        (Poisson("Y", ["A"], [1, 2, 3]), "intercept of 'Y' must be one finite number or 2"),
        (DensityWithoutDraws(), "has no 'draw_values'"),
        (Softmax("Y", ["a", "b"]), "must be a tuple"),
        (UnnormalizedSoftmax("Y", ("a", "b")), "sum to 2"),
    ],
)
def test_network_rejects_invalid_density(child, message):
    with pytest.raises(ss.ModelError, match=message):
        ss.BayesianNetwork([ROOT, child])


def test_parent_values_index_assignments_with_last_parent_fastest():
    parents = ParentValues([("a", "b"), (), (0, 1, 2)], [[1, 0.5, 2], [0, -1, 1]])
    assert (parents.assignments.tolist(), parents.assignment_count) == ([5, 1], 6)
    assert parents.continuous.tolist() == [[0.5], [-1]]
    with pytest.raises(ss.InvalidArgument, match="shape"):
        ParentValues([()], [1.0])


class VariableCount(ss.queries.Query):
    sums_out_auxiliaries = True


class UnflaggedVariableCount(VariableCount):
    pass


class CountingBackend:
    """Answers with the number of variables of the model that it receives."""

    name = "variable-count"

    def assess(self, model, query, options):
        return Cost(1, 1, exact=True)

    def prepare(self, model, options):
        return SimpleNamespace(answer=lambda query: len(model.domain))

    @hookimpl
    def sepset_backends(self):
        return [self]


def test_query_flag_selects_the_auxiliary_model():
    causes = [ss.CPT(index, [0, 1], [0.9, 0.1]) for index in range(6)]
    model = ss.BayesianNetwork([*causes, ss.NoisyOr("Y", [0, 1], range(6), [0.5] * 6)])
    with plugged_in(CountingBackend()):
        inference = ss.infer(model, "variable-count")
        assert inference.run(VariableCount()) == len(model.auxiliary_model.domain) > 7
        assert inference.run(UnflaggedVariableCount()) == 7

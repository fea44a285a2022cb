"""Writing the formats of other programs, and agreement with those programs on the files that they wrote."""

import re
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sepset as ss
from tests.plugins.test_bif import assert_matches_pyagrum
from tests.support.sample_files import XDSL_SAMPLE

pytestmark = pytest.mark.once

NAMED_FORMAT_SUFFIXES = [".dsc", ".net", ".xdsl", ".xmlbif"]
BINARY_ROOT = ss.CPT("A", ["a0", "a1"], [0.25, 0.75])


@pytest.fixture
def round_trip_model(tmp_path):
    def write_and_read_model(model, suffix):
        ss.write(model, tmp_path / f"again{suffix}")
        return ss.read(tmp_path / f"again{suffix}")

    return write_and_read_model


@pytest.fixture
def pyagrum():
    return pytest.importorskip("pyagrum")


def collect_parameters(model):
    """Return each parameter, keyed by its variable, the assignment of the discrete parents and its column."""
    parameters = {}
    table_indices = model.network_arrays.conditional_indices
    for (name, conditional), table_index in zip(model.conditionals.items(), table_indices, strict=True):
        discrete_parents = [parent for parent in conditional.parents if parent in model.states]
        parent_states = [[(str(parent), str(label)) for label in model.states[parent]] for parent in discrete_parents]
        for assignment, row in zip(product(*parent_states), model.tables[table_index].tolist(), strict=True):
            for column, value in zip(conditional.states or range(9), row, strict=False):
                parameters[str(name), frozenset(assignment), str(column)] = value
    return parameters


def assert_same_distributions(first_model, second_model, tolerance=0.0):
    assert collect_parameters(first_model) == pytest.approx(collect_parameters(second_model), rel=0, abs=tolerance)


def build_noisy_max_network(parent_count, **options):
    rng = np.random.default_rng(0)
    roots = []
    for index in range(parent_count):
        state_count = 2 + index % 2
        roots.append(ss.CPT(index, [*"xyz"[:state_count]], rng.dirichlet([1] * state_count)))
    effects = [{"y": rng.dirichlet([1] * 3)} for _ in roots]
    noisy_max = ss.NoisyMax("G", [0, 1, 2], range(parent_count), effects, [0.5, 0.25, 0.25], **options)
    return ss.BayesianNetwork([ss.CPT("H", [0, 1], rng.dirichlet([1, 1], (2, 3)), [0, "G"]), noisy_max, *roots])


@pytest.mark.parametrize("suffix", NAMED_FORMAT_SUFFIXES)
def test_formats_round_trip_special_characters(round_trip_model, suffix):
    labels = ["a b", "a_b", "<b>x</b>", '5"', "100%", "{;}", "//", "a\\", "是", "否", "a\nb", "&amp;", 0]
    labels += ["sepset_name", "default"]
    rows = np.random.default_rng(0).dirichlet(np.ones(2), len(labels))
    nodes = [ss.CPT(name, [0, 1], rows, ["dog-out"]) for name in ["dog_out", "node", "年龄", "体重", 7]]
    model = ss.BayesianNetwork([*nodes, ss.CPT("dog-out", labels, np.eye(len(labels))[0])])
    restored_model = round_trip_model(model, suffix)
    assert_same_distributions(model, restored_model)
    assert restored_model.states["dog-out"] == tuple(map(str, labels))


@pytest.mark.parametrize("suffix", [".dsc", ".net", ".xdsl"])
def test_formats_keep_name_changed_by_other_program(tmp_path, suffix):
    path = tmp_path / f"model{suffix}"
    ss.write(ss.BayesianNetwork([ss.CPT("a b", [0, 1], [0.5, 0.5])]), path)
    path.write_text(path.read_text().replace("a_b", "other"))
    assert ss.read(path).variables == ("other",)


@pytest.mark.parametrize("suffix", NAMED_FORMAT_SUFFIXES)
def test_formats_round_trip_compact_conditionals_and_plates(round_trip_model, suffix):
    plate = ss.Plate("t", 3, [ss.NoisyOr("B", [0, 1], ["A"], [0.9], 0.1)])
    deterministic_node = ss.Deterministic("F", [0, 1], lambda a, b: int(a == "a1" or b), ["A", "B[2]"])
    for model in (
        ss.BayesianNetwork([BINARY_ROOT, plate, deterministic_node]),
        build_noisy_max_network(3),
        build_noisy_max_network(3, highest_first=True),
        build_noisy_max_network(9),
    ):
        assert_same_distributions(model, round_trip_model(model, suffix), 1e-15)


@pytest.mark.parametrize("suffix", [".dsc", ".xdsl"])
def test_formats_keep_noisy_max_with_large_table(round_trip_model, suffix):
    model = build_noisy_max_network(60)
    expected = ss.infer(model).marginals({"H": 1})
    actual = ss.infer(round_trip_model(model, suffix)).marginals({"H": 1})
    for name, label in [("G", 0), ("G", 2), (0, "y"), (59, "y")]:
        assert actual[name][label] == pytest.approx(expected[name][label], rel=1e-12)


@pytest.mark.parametrize("suffix", [".sepset", *NAMED_FORMAT_SUFFIXES])
def test_formats_round_trip_noisy_max_with_many_states(round_trip_model, suffix):
    noisy_max = ss.NoisyMax("G", range(400), ["A"], [{"a1": np.full(400, 1 / 400)}], highest_first=True)
    probabilities = (
        ss.infer(round_trip_model(ss.BayesianNetwork([BINARY_ROOT, noisy_max]), suffix)).marginals()["G"].values
    )
    assert_allclose(probabilities, 0.75 / 400 + 0.25 * np.eye(400)[-1])


@pytest.mark.parametrize("suffix", [".xdsl", ".xmlbif"])
def test_xml_formats_round_trip_namespace_like_names(round_trip_model, suffix):
    model = ss.BayesianNetwork([ss.CPT("xmlns" + "u" * 300, ['xmlns="' + "u" * 300, "other"], [0.25, 0.75])])
    assert round_trip_model(model, suffix).states == model.states


def test_xdsl_round_trips_noisy_max(tmp_path, round_trip_model):
    (tmp_path / "test.xdsl").write_text(XDSL_SAMPLE)
    model = ss.read(tmp_path / "test.xdsl")
    restored_model = round_trip_model(model, ".xdsl")
    assert type(restored_model.conditionals["C"]) is ss.NoisyMax
    assert restored_model.states == model.states
    assert_same_distributions(model, restored_model)


@pytest.mark.parametrize("suffix", [".net", ".xdsl"])
def test_formats_round_trip_gaussians_exactly(round_trip_model, suffix):
    rng = np.random.default_rng(0)
    parents = ["A", "x 1", "B", "Z"]
    intercept, sd, *weights = rng.normal(size=(4, 2, 3)) * 1e-7
    nodes = [ss.Gaussian("Y", parents, intercept=intercept, weights=weights, sd=abs(sd)), ss.Gaussian("x 1", sd=0)]
    model = ss.BayesianNetwork(
        [*nodes, BINARY_ROOT, ss.CPT("B", [0, 1, 2], [0.2, 0.3, 0.5]), ss.Gaussian("Z", sd=1e-90)]
    )
    assert_same_distributions(model, round_trip_model(model, suffix))


@pytest.mark.parametrize(
    ("model", "suffixes", "message"),
    [
        (ss.examples.misconception(), NAMED_FORMAT_SUFFIXES, "only Bayesian networks"),
        (ss.BayesianNetwork([ss.Gaussian("X")]), [".bif", ".dsc", ".xmlbif"], "no continuous variables, such as 'X'"),
        (build_noisy_max_network(60), [".bif", ".net", ".xmlbif"], "full table of 'G'"),
        (
            ss.BayesianNetwork([ss.CPT("A", [1, "1"], [0.5, 0.5])]),
            NAMED_FORMAT_SUFFIXES,
            "cannot distinguish 1 from '1'",
        ),
        (ss.BayesianNetwork([ss.CPT("\0", [0, 1], [0.5, 0.5])]), NAMED_FORMAT_SUFFIXES, "cannot represent"),
        (ss.BayesianNetwork([ss.CPT("A", [" a", "a"], [0.5, 0.5])]), [".xmlbif"], "cannot represent"),
        (ss.BayesianNetwork([ss.CPT("A", ["on"], [1])]), [".xdsl"], "at least two"),
    ],
)
def test_write_rejects_unrepresentable_models(round_trip_model, model, suffixes, message):
    for suffix in suffixes:
        with pytest.raises(ss.FormatError, match=f"Cannot write .*{message}"):
            round_trip_model(model, suffix)


@pytest.mark.parametrize("suffix", [".net", ".bifxml"])
def test_written_files_give_same_marginals_in_pyagrum(tmp_path, pyagrum, suffix):
    for model in (
        ss.examples.student(),
        build_noisy_max_network(3),
        ss.BayesianNetwork([ss.CPT("A", ["<5", "5+"], [1e-9, 1])]),
    ):
        path = tmp_path / f"ours{suffix}"
        ss.write(model, path)
        pyagrum_inference = pyagrum.LazyPropagation(pyagrum.loadBN(str(path)))
        for name, marginal in ss.infer(model).marginals().items():
            identifier = f"x{name}" if isinstance(name, int) and suffix != ".bifxml" else str(name)
            assert_allclose(pyagrum_inference.posterior(identifier).toarray(), marginal.values, atol=1e-7)


def test_xdsl_writes_last_parent_fastest(tmp_path):
    """In pyAgrum the first parent changes fastest, so it cannot serve as a reference."""
    ss.write(ss.examples.student(), tmp_path / "ours.xdsl")
    tokens = (tmp_path / "ours.xdsl").read_text().split()
    assert "<parents>I D</parents> <probabilities>0.3 0.4 0.3 0.05 0.25 0.7 0.9" in " ".join(tokens)


@pytest.mark.filterwarnings("ignore:The BIF file gives no probabilities")
@pytest.mark.filterwarnings("ignore:.*A row of 'OtherCarCost' sums to")
def test_published_files_round_trip_through_every_format(data, round_trip_model):
    paths = [path for path in sorted(data.glob("formats/*/*")) if path.suffix not in (".evid", ".query")]
    for path in paths:
        if path.parent.name == "xmlbif" and path.name.startswith("javabayes"):
            with pytest.raises(ss.FormatError, match=r"not well-formed XML.*JavaBayes"):
                ss.read(path)
            continue
        model = ss.read(path)
        if isinstance(model, ss.BayesianNetwork) and path.stat().st_size < 10**4:
            for suffix in [".net", ".xdsl"] if model.continuous else NAMED_FORMAT_SUFFIXES:
                assert_same_distributions(model, round_trip_model(model, suffix), 1e-15)
    assert len(paths) == 54


def test_published_files_match_pyagrum(data, tmp_path, pyagrum):
    for path in [*data.glob("formats/net/*"), *data.glob("formats/xmlbif/[acw]*"), *data.glob("formats/xdsl/*")]:
        # pyAgrum reads no DOCTYPE or comments in a table, and reverses the order of GeNIe's parents.
        text = re.sub(r"(?s)<!DOCTYPE.*?\]>|<!--.*?-->", "", path.read_text())
        text = re.sub("(?<=<parents>)[^<]*", lambda match: " ".join(match[0].split()[::-1]), text)
        text = re.sub(r'(<node id="(\w+)">\s*<name>)[^<]*', r"\1\2", text)  # It uses captions as names.
        if not re.search("<noisymax|<deterministic|continuous node", text):  # It reads none of these nodes.
            converted_path = tmp_path / path.name.replace(".xml", ".bifxml")
            converted_path.write_text(text)
            assert_matches_pyagrum(pyagrum.loadBN(str(converted_path)), ss.read(path))


def test_published_files_match_their_bif_versions(data):
    for path in [*data.glob("formats/dsc/bnlearn_*"), data / "formats/net/bnlearn_alarm.net"]:
        assert_same_distributions(
            ss.read(path), ss.read(data / f"bn/discrete/{path.stem.removeprefix('bnlearn_')}.bif.gz"), 1e-7
        )


def test_xdsl_noisy_max_matches_table_from_genie(data):
    assert_same_distributions(
        *(ss.read(data / f"formats/xdsl/krzysztof_CancerOR2{name_suffix}.xdsl") for name_suffix in ("", "_CPT")), 1e-15
    )


def test_xdsl_noisy_max_follows_smile_manual(data):
    """Rows follow the strengths, so Bad comes before Medium. The child takes the first state of any cause."""
    neutral_effect = [0, 0, 1]
    leak = [0.005, 0.015, 0.98]
    smoker_effects = [[0.23, 0.25, 0.52], [0.11, 0.14, 0.75], neutral_effect]
    diet_effects = [[0.04, 0.63, 0.33], neutral_effect, [0.13, 0.22, 0.65]]
    causes = product(
        smoker_effects, [[0.25, 0.55, 0.2], neutral_effect], [[0.15, 0.66, 0.19], neutral_effect], diet_effects, [leak]
    )
    expected = np.zeros((36, 3))
    for (row, cause_distributions), cause_states in product(enumerate(causes), product(range(3), repeat=5)):
        expected[row, min(cause_states)] += np.prod(
            [distribution[state] for distribution, state in zip(cause_distributions, cause_states, strict=True)]
        )
    assert_allclose(ss.read(data / "formats/xdsl/krzysztof_CancerMAX.xdsl").tables[-1], expected, atol=1e-14)


def test_xdsl_reads_deterministic_node_with_last_parent_fastest(data):
    """Only in that order does the runoff increase with the rainfall."""
    model = ss.read(data / "formats/xdsl/aries_FloodSourceCurveNumber.xdsl")
    assert model.factors[model.variables.index("Runoff")].values.argmax(axis=2).T.tolist() == [[1, 1, 4, 4, 4]] * 2


def test_hugin_reads_published_gaussians(data):
    model = ss.read(data / "formats/net/amidst_IS.net")
    assert_array_equal(model.tables[model.variables.index("D")], [[2, 1, 2], [0.5, 2**0.5, 1.5]])

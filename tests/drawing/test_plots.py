"""Results as HTML tables and as plots."""

import io
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import sepset as ss
from sepset.plugin import Mixture
from sepset.results import Assignment, Info, Marginals, Ranking, Traces
from sepset.results.densities import Density
from tests.support.drawings import SPECIAL_CHARACTER_NAMES, build_binary_cpt, build_hybrid_network

pytestmark = pytest.mark.once

STUDENT_INFERENCE = ss.infer(ss.examples.student())
EVIDENCE = {"L": "l0", "S": "s1"}
EXACT_INFO = Info("", True)


@pytest.fixture
def ax():
    return pytest.importorskip("matplotlib.figure").Figure().subplots()


def parse_html_table(result):
    return [[cell.text or "" for cell in row] for row in ElementTree.fromstring(result._repr_html_()).iter("tr")]


def get_texts(labels):
    return [label.get_text() for label in labels]


def build_grid_domain(*shape):
    return ss.PairwiseMRF.grid(np.zeros(shape), np.eye(shape[-1])).domain


def test_html_tables_match_text_output():
    hybrid_inference = ss.infer(build_hybrid_network())
    plate_marginals = ss.infer(ss.BayesianNetwork([ss.Plate("i", 3, [build_binary_cpt("X")])])).marginals()
    results = [
        STUDENT_INFERENCE.marginals(EVIDENCE),
        STUDENT_INFERENCE.joint(["I", "G"]),
        STUDENT_INFERENCE.mpe(),
        STUDENT_INFERENCE.top(3),
        plate_marginals["X"],
    ]
    results += [ss.examples.student().factors[2], ss.Factor.from_energy(["A"], [5000, 0])]
    for result in (
        *results,
        hybrid_inference.marginals(),
        hybrid_inference.marginals()["Heat"],
        hybrid_inference.joint(["Heat", "Reading"]),
    ):
        rows = [" ".join(row).split() for row in parse_html_table(result)]
        assert rows == [line.split() for line in repr(result).splitlines() if not line.startswith("log score -")]
    assert parse_html_table(ss.examples.student().active_path("D", "I", "G"))[1] == [
        "G",
        "v-structure",
        "it is observed",
    ]


def test_counts_and_explanations_render_as_tables():
    counts = STUDENT_INFERENCE.expected_counts(EVIDENCE)
    explanation = STUDENT_INFERENCE.explain()
    rows = parse_html_table(counts)[1:]
    assert [float(row[2]) for row in rows] == pytest.approx(counts.flat, abs=1e-6)
    assert ["2", "I=i1, D=d0, G=g3", f"{counts[2].values[1, 0, 2]:.6g}"] in rows
    assert dict(parse_html_table(explanation)[1:]) == explanation.verdicts


def test_html_tables_escape_labels():
    model = ss.BayesianNetwork([ss.CPT(name, [name], [1]) for name in SPECIAL_CHARACTER_NAMES])
    assert parse_html_table(ss.infer(model).marginals())[1:] == [[name, name, "1"] for name in SPECIAL_CHARACTER_NAMES]
    assert parse_html_table(ss.infer(model).top(1))[0][1:] == SPECIAL_CHARACTER_NAMES
    path = ss.Structure([SPECIAL_CHARACTER_NAMES[:2]]).active_path(*SPECIAL_CHARACTER_NAMES[:2])
    assert ElementTree.fromstring(path._repr_html_()).findtext("p") == " -> ".join(SPECIAL_CHARACTER_NAMES[:2])


def test_html_tables_truncate_large_grid_and_caption_estimates():
    domain = build_grid_domain(300, 400, 2)
    estimate = Marginals(domain, np.full(240_000, 0.5), Info("loopy-bp", False))
    notes = [note.text for note in ElementTree.fromstring(estimate._repr_html_()).iter("p")]
    assert notes == ["... and 239,940 more rows", "An estimate by loopy-bp, with no measure of its error."]
    ranking = Ranking([Assignment(domain, np.zeros(120_000, np.int32), 0, EXACT_INFO)], EXACT_INFO)
    assert (len(parse_html_table(estimate)), len(parse_html_table(ranking)[1])) == (61, 61)
    assert repr(ranking).endswith("119,940 more variables")


def test_marginals_plot_shows_bars(ax):
    marginals = STUDENT_INFERENCE.marginals(EVIDENCE, ["I", "D"])
    assert marginals.plot(ax) is ax
    assert [bar.get_width() for bar in ax.patches] == pytest.approx(marginals.flat)
    assert get_texts(ax.get_yticklabels()) == ["I = i0", "I = i1", "D = d0", "D = d1"]


def test_joint_plot_shows_heat_map_or_bars(ax):
    pair_joint = STUDENT_INFERENCE.joint(["G", "I"])
    triple_joint = STUDENT_INFERENCE.joint(["D", "I", "S"])
    assert np.array_equal(pair_joint.plot(ax).images[0].get_array(), pair_joint.values)
    assert (ax.get_ylabel(), get_texts(ax.get_xticklabels())) == ("G", ["i0", "i1"])
    assert [bar.get_width() for bar in triple_joint.plot(ax).patches] == pytest.approx(triple_joint.values.ravel())


def test_grid_plots_show_images(ax):
    probabilities = np.random.default_rng(0).dirichlet([1, 1, 1], (3, 4, 5))
    binary_probabilities = np.stack([1 - probabilities[0, ..., 0], probabilities[0, ..., 0]], axis=-1)
    Marginals(build_grid_domain(4, 5, 2), binary_probabilities.ravel(), EXACT_INFO).plot(ax)
    Marginals(build_grid_domain(3, 4, 5, 3), probabilities.ravel(), EXACT_INFO).plot(ax)
    Assignment(build_grid_domain(4, 5, 3), probabilities[2].argmax(axis=-1).ravel(), 0, EXACT_INFO).plot(ax)
    for image, expected in zip(
        ax.images, [binary_probabilities[..., 1], *probabilities[1:].argmax(axis=-1)], strict=True
    ):
        assert np.array_equal(image.get_array(), expected)


def test_assignment_ranking_and_trace_plots_show_their_values(ax):
    assert get_texts(STUDENT_INFERENCE.mpe().plot(ax).texts) == ["d1", "i0", "g3", "s0", "l0"]
    assert STUDENT_INFERENCE.top(2).plot(ax).lines[-1].get_xdata()[0] == pytest.approx(np.log(0.184338))
    traces = Traces(A=np.eye(2, 5, dtype=np.int32), B=np.ones((2, 5), np.int32))
    traces.info = Info("gibbs", False)
    assert traces.plot(ax).images[0].get_array().sum(axis=1).tolist() == [1, 1, 5, 5]
    assert "estimate by gibbs" in ax.get_title()


def test_density_plots_match_densities(ax):
    inference = ss.infer(build_hybrid_network())
    marginals = inference.marginals({"Reading": 27})
    x, y = marginals["Heat"].plot(ax).collections[0].get_paths()[0].vertices.T
    assert y[y > 0] == pytest.approx(marginals["Heat"].pdf(x[y > 0]))
    assert abs(np.trapezoid(y, x)) == pytest.approx(1, abs=0.002)
    assert marginals["Reading"].plot(ax).lines[0].get_xdata()[0] == 27
    assert "21.79 ± 2.63" in get_texts(marginals.plot(ax).texts)
    assert inference.joint(["Heat", "Reading"]).plot(ax).get_ylabel() == "Reading"
    assert inference.joint(["Heat", "Reading"], {"Heat": 1}).plot(ax).images[0].get_array()[1, 1] == pytest.approx(1)


def test_subsample_components_preserves_cdf():
    rng = np.random.default_rng(0)
    means = rng.normal(size=(20_000, 1)) ** 3
    weights = rng.dirichlet(np.ones(20_000))
    density = Density("X", Mixture(np.array([0]), weights, means, np.ones_like(means)), 0, EXACT_INFO)
    expected = density.cdf([-3, 0, 1])
    subsampled_density = density.subsample_components(500)
    assert (subsampled_density.sds.size, subsampled_density.cdf([-3, 0, 1])) == (
        500,
        pytest.approx(expected, abs=0.002),
    )


def test_plate_plots_show_marginals(ax):
    conditionals = [ss.CPT("X", ["_a", "b"], [0.25, 0.75]), ss.Gaussian("Y", intercept=3, sd=1)]
    model = ss.BayesianNetwork([ss.Plate("i", 4, [*conditionals, ss.Plate("j", 2, [ss.CPT("Z", [0, 1], [0.9, 0.1])])])])
    marginals = ss.infer(model).marginals()
    assert marginals["X"].plot(ax).collections[0].get_paths()[0].vertices[:, 1].max() == 0.25
    assert get_texts(ax.get_legend().texts) == [" _a", " b"]
    assert marginals["Y"].plot(ax).lines[0].get_ydata().tolist() == [3] * 4
    assert np.allclose(marginals["Z"].plot(ax).images[0].get_array(), np.full((4, 2), 0.1))


def test_plot_escapes_dollar_signs(ax):
    model = ss.BayesianNetwork([ss.CPT("Price", [r"$5 \to $10^", "more"], [0.5, 0.5])])
    file = io.StringIO()
    with pytest.importorskip("matplotlib").rc_context({"svg.fonttype": "none"}):
        ss.infer(model).marginals()["Price"].plot(ax).figure.savefig(file, format="svg")
    assert r">$5 \to $10^<" in file.getvalue()


def test_plot_raises_for_too_many_rows_or_missing_matplotlib(monkeypatch):
    with pytest.raises(ss.TooCostly, match="300 rows, and the limit is 200"):
        ss.infer(ss.BayesianNetwork([build_binary_cpt(index) for index in range(150)])).marginals().plot()
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ss.Unsupported, match="extra `plot`"):
        STUDENT_INFERENCE.mpe().plot()

"""Drawings of models, checked by parsing their SVG."""

import errno
import os
import runpy
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from unittest.mock import Mock

import networkx as nx
import numpy as np
import pytest
from click.testing import CliRunner

import sepset as ss
from benchmarks import workloads
from sepset.cli import main
from sepset.drawing import svg_elements
from sepset.drawing.edge_routing import route_edges
from sepset.drawing.figure import Picture
from sepset.drawing.geometry import Box
from sepset.results import Info, Marginals
from tests.support.drawings import SPECIAL_CHARACTER_NAMES, ParsedDrawing, build_binary_cpt, build_hybrid_network

pytestmark = pytest.mark.once

REPOSITORY_ROOT = Path(__file__).parents[2]
STUDENT = ss.examples.student()


def draw_and_check_model(model, *arguments, **options):
    return ParsedDrawing(model.draw(*arguments, **options)).check_geometry()


def is_highlighted(edge):
    return edge[0].get("stroke") == svg_elements.HIGHLIGHT_COLOR


def select_by_value(attributes, expected_value):
    return {name for name, value in attributes.items() if value == expected_value}


def build_weather_model(day_count):
    conditionals = [build_binary_cpt("Sky", "Sky[t-1]"), build_binary_cpt("Umbrella", "Sky")]
    return ss.BayesianNetwork([ss.Plate("t", day_count, conditionals, first=[build_binary_cpt("Sky")])])


def test_draw_shows_evidence_posteriors_and_path():
    evidence = {"L": "l0", "S": "s1", "D": None}
    drawing = draw_and_check_model(
        STUDENT, evidence, marginals=ss.infer(STUDENT).marginals(evidence), path=STUDENT.active_path("D", "I", "L")
    )
    assert drawing.get_directed_edges() == set(STUDENT.graph.edges)
    assert select_by_value(drawing.get_outline_attributes("fill"), svg_elements.OBSERVED_COLOR) == {"L", "S"}
    assert select_by_value(drawing.get_outline_attributes("stroke"), svg_elements.HIGHLIGHT_COLOR) == {"D", "G", "I"}
    assert drawing.get_edges(is_highlighted) == {("D", "G"), ("I", "G")}
    assert (drawing.get_texts("I", "label"), drawing.get_texts("I", "figure")) == (["i0", "i1"], ["27.7%", "72.3%"])
    bar, track = (
        float(drawing.find_by_class(class_name, drawing.nodes["I"])[1].get("width")) for class_name in ("bar", "track")
    )
    assert bar / track == pytest.approx(0.7226, abs=0.002)


def test_draw_shows_zero_percent_only_if_impossible_and_captions_estimates():
    model = ss.BayesianNetwork([ss.CPT("X", ["a", "b", "c"], [0, 1e-9, 1 - 1e-9])])
    estimate = Marginals(model.domain, np.array([0, 1e-9, 1 - 1e-9]), Info("gibbs", False, False, np.full(3, 0.02)))
    drawing = draw_and_check_model(model, marginals=estimate)
    assert drawing.get_texts("X", "figure") == ["0%", "<0.1%", ">99.9%"]
    assert drawing.find_by_class("note")[0].text.endswith(
        "gibbs, with standard errors of up to 0.02. It has not converged."
    )


def test_draw_matches_marginals_by_exact_name():
    model = ss.BayesianNetwork([build_binary_cpt("a"), build_binary_cpt("A", "a")])
    drawing = draw_and_check_model(model, marginals=ss.infer(model).marginals(variables="a"))
    assert (drawing.get_texts("a", "figure"), drawing.get_texts("A", "figure")) == (["50.0%"] * 2, [])


def test_draw_shows_profiles_for_continuous_and_many_state_variables():
    model = build_hybrid_network()
    evidence = {"Reading": 27}
    drawing = draw_and_check_model(model, evidence, marginals=ss.infer(model).marginals(evidence))
    assert [drawing.get_texts(name, "caption") for name in ("Heat", "Reading", "Day")] == [
        ["21.79 ± 2.63"],
        ["27"],
        ["29: 6.7%"],
    ]
    heights = [
        100 - float(command.split()[1]) for command in drawing.find_by_class("profile")[0].get("d").split("L")[1:-1]
    ]
    sign_changes = np.diff(np.sign([step for step in np.diff(heights) if step]))
    assert (sign_changes < 0).sum() == 2  # a mode for each state of the sensor


def test_draw_lays_out_undirected_and_chain_graphs():
    cycle_drawing = draw_and_check_model(ss.examples.misconception())
    assert (cycle_drawing.get_edges(), cycle_drawing.get_directed_edges(), cycle_drawing.count_crossings()) == (
        {tuple(edge) for edge in ("AB", "BC", "CD", "AD")},
        set(),
        0,
    )
    directed_edges = [("A", "C"), ("B", "E"), ("C", "F"), ("D", "G"), ("E", "I"), ("H", "I")]
    chain_drawing = draw_and_check_model(ss.Structure(directed_edges, [("C", "D"), ("D", "E"), ("F", "G")]))
    shapes = dict(zip(chain_drawing.names, chain_drawing.shapes, strict=True))
    assert (chain_drawing.get_directed_edges(), len(chain_drawing.get_edges()), chain_drawing.count_crossings()) == (
        set(directed_edges),
        9,
        0,
    )
    assert all(shapes[parent].bottom_right.imag < shapes[child].top_left.imag for parent, child in directed_edges)


@pytest.mark.parametrize("model", [STUDENT, ss.examples.misconception(), ss.examples.voting().to_log_linear()])
def test_factor_graph_connects_each_factor_to_its_scope(model):
    expected = {(name, f"factor {index}") for index, factor in enumerate(model.factors) for name in factor.variables}
    assert draw_and_check_model(model, factors=True).get_edges() == expected


def test_factor_graph_path_passes_through_gaussian_factor():
    drawing = draw_and_check_model(build_hybrid_network(), factors=True, path=["Sensor", "Heat"])
    assert drawing.get_edges(is_highlighted) == {("Sensor", "factor 2"), ("Heat", "factor 2")}


def test_plates_nest_without_unrolling():
    word_plate = ss.Plate("n", 10_000, [build_binary_cpt("Topic", "Mix"), build_binary_cpt("Word", "Topic", "Lexicon")])
    model = ss.BayesianNetwork(
        [build_binary_cpt("Lexicon"), ss.Plate("d", 9_000, [build_binary_cpt("Mix"), word_plate])]
    )
    drawing = ParsedDrawing(Picture(model._repr_svg_())).check_geometry()
    plates = dict(drawing.plates)
    assert plates["d < 9,000"].contains_shape(plates["n < 10,000"])
    assert [drawing.get_enclosed_nodes(plate) for plate in plates.values()] == [
        {"Mix", "Topic", "Word"},
        {"Topic", "Word"},
    ]
    assert "network_arrays" not in vars(model)


@pytest.mark.parametrize("seed", range(12))
def test_plates_contain_exactly_their_variables(seed):
    rng = np.random.default_rng(seed)
    axes = {}
    components = []
    for name in "STUVWXYZ":
        plate_names = [axis for axis in rng.permutation(list("abc")).tolist() if rng.random() < 0.45]
        component = build_binary_cpt(
            name, *(parent for parent in axes if {*axes[parent]} <= {*plate_names} and rng.random() < 0.6)
        )
        for axis in plate_names:
            component = ss.Plate(axis, 3, [component])
        axes[name] = plate_names
        components.append(component)
    drawing = draw_and_check_model(ss.BayesianNetwork(components))
    memberships = {
        (name, caption[0]) for caption, plate in drawing.plates for name in drawing.get_enclosed_nodes(plate)
    }
    assert memberships == {(name, axis) for name in axes for axis in axes[name]}


def test_plates_show_lags_and_partial_evidence_and_unroll():
    model = build_weather_model(3)
    evidence = {"Umbrella": ["a", None, "b"]}
    plate_drawing = draw_and_check_model(model, evidence)
    unrolled_drawing = draw_and_check_model(model, evidence, unroll=True)
    assert plate_drawing.get_directed_edges() == {("Sky[t-1]", "Sky"), ("Sky", "Umbrella")}
    assert select_by_value(plate_drawing.get_outline_attributes("fill"), svg_elements.PARTLY_OBSERVED_COLOR) == {
        "Umbrella"
    }
    assert select_by_value(
        draw_and_check_model(model, "Umbrella").get_outline_attributes("fill"), svg_elements.OBSERVED_COLOR
    ) == {"Umbrella"}
    assert unrolled_drawing.get_directed_edges() == set(model.graph.edges)
    assert select_by_value(unrolled_drawing.get_outline_attributes("fill"), svg_elements.OBSERVED_COLOR) == {
        "Umbrella[0]",
        "Umbrella[2]",
    }


@pytest.mark.parametrize("edge_type", ["directed", "undirected"])
@pytest.mark.parametrize("seed", range(10))
def test_layout_has_no_overlaps_in_random_graphs(edge_type, seed):
    rng = np.random.default_rng(seed)
    names = [f"{index}{'w' * rng.choice([0, 0, 3, 22])}" for index in range(rng.integers(2, 30))]
    index_pairs = np.sort(rng.integers(len(names), size=(rng.integers(4 * len(names)), 2))).tolist()
    edges = {(names[source], names[target]) for source, target in index_pairs if source != target}
    assert draw_and_check_model(ss.Structure(**{edge_type: sorted(edges)}, variables=names)).get_edges() == edges


@pytest.mark.parametrize("step", [100, 100j, 100 + 100j, 70.1 - 70.1j])
def test_route_edges_avoids_collinear_node(step):
    boxes = [Box(index * step + 0.3, 36 + 36j) for index in range(3)]
    (curve,) = route_edges(boxes, np.array([[0, 2]]))
    points = np.concatenate([np.linspace(start, end) for start, end in pairwise(curve)])
    offsets = points - boxes[1].center
    assert np.maximum(np.abs(offsets.real), np.abs(offsets.imag)).min() > 18


def test_tree_layout_has_no_crossings_and_limited_width():
    assert draw_and_check_model(workloads.generate_tree(40)).count_crossings() == 0
    assert (
        float(draw_and_check_model(ss.Structure([("class", index) for index in range(100)])).root.get("width")) < 1600
    )


def test_complete_graph_has_straight_edges():
    assert "C" not in "".join(
        edge[0].get("d") for edge in draw_and_check_model(ss.Structure(nx.complete_graph(8))).edges.values()
    )


@pytest.mark.parametrize(("name", "max_crossings"), [("alarm", 7), ("child", 4)])
def test_public_networks_have_few_crossings(data, name, max_crossings):
    assert draw_and_check_model(workloads.load_network(name)).count_crossings() <= max_crossings


def test_draw_escapes_names_and_labels():
    model = ss.BayesianNetwork([ss.CPT(name, [name, "\0\ud800\n"], [0.5, 0.5]) for name in SPECIAL_CHARACTER_NAMES])
    drawing = draw_and_check_model(model, marginals=ss.infer(model).marginals())
    assert [drawing.get_texts(name, "label") for name in SPECIAL_CHARACTER_NAMES] == [
        [name, r"\x00\ud800\n"] for name in SPECIAL_CHARACTER_NAMES
    ]
    assert {element.tag.partition("}")[2] for element in drawing.root.iter()} == {"svg", "g", "rect", "text"}


def test_long_name_is_elided_and_shown_in_tooltip():
    name = f"start {'<&> ' * 500}end"
    drawing = draw_and_check_model(ss.Structure(variables=[name]))
    assert (drawing.names[0][:5], drawing.names[0][-3:], drawing.root.findtext(".//{*}title")) == ("start", "end", name)
    assert float(drawing.root.get("width")) < 450


def test_draw_rejects_large_models_but_draws_subgraphs():
    grid = ss.PairwiseMRF.grid(np.zeros((300, 400, 2)), np.eye(2))
    assert grid._repr_svg_() is None
    assert ss.Structure(nx.complete_graph(40))._repr_svg_() is None
    with pytest.raises(ss.TooCostly, match=r"120,000 nodes, and the limit is 2,000.*variables="):
        grid.draw()
    assert "mixed_graph" not in vars(grid)
    with pytest.raises(ss.TooCostly, match="20,000 nodes"):
        build_weather_model(10_000).draw(unroll=True)
    with pytest.raises(ss.TooCostly, match="cross layers of nodes"):
        ss.Structure([*nx.path_graph(700).edges, *(("hub", index) for index in range(700))]).draw()
    subgraph_drawing = draw_and_check_model(grid, variables=[401, *grid.markov_blanket(401)])
    corner_sums = dict(
        zip(
            subgraph_drawing.names,
            (shape.top_left + shape.bottom_right for shape in subgraph_drawing.shapes),
            strict=True,
        )
    )
    assert corner_sums["1"].real == pytest.approx(corner_sums["801"].real, abs=0.3)
    assert corner_sums["400"].imag == corner_sums["402"].imag
    assert len(subgraph_drawing.edges) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"given": {"G": "g11"}}, "Did you mean 'g1'"),
        ({"given": ["GG"]}, "Did you mean 'G'"),
        ({"variables": []}, "is empty"),
        ({"path": ["D", "L"]}, "no edge joins them"),
        ({"path": ["D", "G"], "variables": ["D"]}, "passes 'G'"),
        ({"marginals": True}, "result of inference.marginals"),
        ({"marginals": Marginals(ss.examples.asia().domain, np.zeros(16), Info("", True))}, "has no 'asia'"),
        (
            {"marginals": Marginals(ss.BayesianNetwork([build_binary_cpt("D")]).domain, np.ones(2), Info("", True))},
            "other states",
        ),
    ],
)
def test_draw_rejects_invalid_arguments(options, message):
    with pytest.raises(ss.SepsetError, match=message):
        STUDENT.draw(**options)


def test_save_is_atomic_and_requires_svg_extension(tmp_path, monkeypatch):
    picture = ss.Structure([("雨", "傘")]).draw()
    path = tmp_path / "graph.SVG"
    picture.save(path)
    with pytest.raises(ss.FormatError, match=r"must end in \.svg"):
        picture.save(tmp_path / "graph.png")
    monkeypatch.setattr(os, "fsync", Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    with pytest.raises(OSError, match=r"No space.*graph\.SVG"):
        STUDENT.draw().save(path)
    assert (list(tmp_path.iterdir()), path.read_text("utf-8").strip()) == ([path], picture._repr_svg_())


def test_draw_is_deterministic_across_processes():
    expression = (
        "[model.draw(factors=factors).svg for model in (ss.examples.asia(), ss.examples.voting()) "
        "for factors in (False, True)]"
    )
    command = [sys.executable, "-c", f"import sepset as ss; print({expression})"]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": "7"}, text=True)
    assert output.strip() == str(eval(expression))


def test_draw_command_writes_svg(tmp_path):
    def run_draw_command(*arguments):
        return CliRunner().invoke(main, ["draw", *arguments])

    drawing = ParsedDrawing(
        Picture(run_draw_command("student", "-g", "L=l0", "S=s1", "--marginals", "--path", "D", "I").stdout)
    )
    assert (drawing.get_texts("I", "figure")[1], len(drawing.get_edges(is_highlighted))) == ("72.3%", 2)
    assert (
        "independent"
        in run_draw_command("student", "D", "I", "--path", "D", "I", "-o", str(tmp_path / "part.svg")).stderr
    )
    assert ParsedDrawing(Picture((tmp_path / "part.svg").read_text("utf-8"))).names == ["D", "I"]
    assert "must end in .svg" in run_draw_command("student", "-o", str(tmp_path / "part.png")).stderr


def test_manual_picture_matches_its_script():
    actual = ParsedDrawing(runpy.run_path(str(REPOSITORY_ROOT / "examples" / "picture.py"))["draw_network"]())
    expected = ParsedDrawing(Picture((REPOSITORY_ROOT / "docs" / "asia.svg").read_text("utf-8")))
    assert (list(expected.root.itertext()), expected.get_edges(is_highlighted)) == (
        list(actual.root.itertext()),
        actual.get_edges(is_highlighted),
    )

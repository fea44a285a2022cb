"""Files as other programs write and read them: unquoted labels, permuted tables, and encodings."""

import gzip
import random
import re

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal

import sepset as ss
from sepset.cli import main
from tests.io.test_model_files import assert_same_tables, build_random_network
from tests.plugins.test_bif import EXPECTED_TABLE, assert_matches_pyagrum, build_bif_text
from tests.plugins.test_format_interchange import assert_same_distributions
from tests.support.model_files import EXCHANGE_DIRECTORY, get_table_rows, read_model_content

pytestmark = pytest.mark.once

TEXT_SUFFIXES = [".bif", ".dsc", ".net", ".xdsl", ".xmlbif"]
COMMENT_TEMPLATES = {
    ".bif": "// {}\n",
    ".dsc": "/* {} */",
    ".net": "% {}\n",
    ".uai": "# {}\n",
    ".xmlbif": "<!-- {} -->",
}
COMMENT_TEMPLATES[".xdsl"] = COMMENT_TEMPLATES[".xmlbif"]


def write_text(directory, model, suffix):
    ss.write(model, directory / f"written{suffix}")
    return (directory / f"written{suffix}").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "labels",
    [
        ("Very Wet", "Dry"),
        ("1. 0", "2.  1"),
        ("Low (0-5)", "High(5+)"),
        ("(0,5]", "(5,10]"),
        ("(0, 5]", "(5, 10]"),
        ("[0;1.5[", "a | b"),
        ('5"', '6" or more'),
        ("", "table of x"),
        ("", "Very Wet"),
        ('say "hi"', 'the "a, b" case'),
    ],
)
def test_bif_reads_unquoted_labels_between_commas(tmp_path, labels):
    model = read_model_content(tmp_path, build_bif_text().replace("a0", labels[0]).replace("a1", labels[1]), ".bif")
    assert model.states["A"] == labels
    assert_array_equal(model.factors[2].values, EXPECTED_TABLE)


def test_bif_reads_empty_label_of_variable_without_children(tmp_path):
    text = "variable A { type discrete [ 3 ] { , Very Wet, Dry }; } probability ( A ) { table 0.5, 0.25, 0.25; }"
    assert read_model_content(tmp_path, text, ".bif").states["A"] == ("", "Very Wet", "Dry")


@pytest.mark.parametrize("labels", [("[0;1.5[", "[1.5;3]"), ("(-1;1e-05[", "[1e-05;inf)")])
@pytest.mark.parametrize("padding", ["", " "])
def test_hugin_reads_unquoted_intervals_of_agrum(tmp_path, labels, padding):
    states = f"({padding}{' '.join(labels)}{padding})"
    text = f"node A {{ states = {states};position=(1 2); }} potential (A) {{ data = (0.25 0.75); }}"
    assert read_model_content(tmp_path, text, ".net").states["A"] == labels


def test_bif_reads_unquoted_names_with_spaces(tmp_path):
    text = re.sub(r"\b([ABC])\b", r"Node \1 (kg)", build_bif_text())
    model = read_model_content(tmp_path, text, ".bif")
    assert model.factors[2].variables == ("Node A (kg)", "Node B (kg)", "Node C (kg)")
    assert_array_equal(model.factors[2].values, EXPECTED_TABLE)


def test_bif_reports_line_of_error_among_labels_with_spaces(tmp_path):
    text = build_bif_text().replace("a0", "very low").replace("(very low, b2)", "(very lov, b2)")
    with pytest.raises(ss.FormatError, match=r"line 10: .*Did you mean 'very low'"):
        read_model_content(tmp_path, text, ".bif")


def test_bif_reads_files_of_pgmpy_and_bnlearn():
    model = ss.read(EXCHANGE_DIRECTORY / "pgmpy_spaces.bif")
    assert model.states["A"] == ("very low", "high")
    assert_same_tables(model, ss.read(EXCHANGE_DIRECTORY / "pyagrum_plain.bif"))
    assert ss.read(EXCHANGE_DIRECTORY / "bnlearn_intervals.bif").states["A"][1] == "_0.510822_1.37837]"


def test_bif_reads_published_labels_and_rows(data):
    paths = list(data.glob("exchange/published/bnlearn_*"))
    assert len(paths) == 4
    for path in paths:
        model = ss.read(path)
        declarations = re.findall(r"variable (\S+) \{\n.*\{ (.*) \};", path.read_text())
        assert model.states == {name: tuple(labels.split(", ")) for name, labels in declarations}
        blocks = re.findall(r"probability \( (\S+) \| (.*) \) \{([^}]*)", path.read_text())
        for name, parents, body in blocks:
            table = model.factors[model.variables.index(name)].values
            for key, row in re.findall(r"\((.*)\) (.*);", body):
                pairs = zip(parents.split(", "), key.split(", "), strict=True)
                codes = tuple(model.states[parent].index(label) for parent, label in pairs)
                assert_allclose(table[codes], np.array(row.split(", "), float), atol=1e-6)


def test_bif_writes_labels_without_quotes(tmp_path):
    labels = ["<5", "Asy/Patch", ">=7.5", "Very Wet", "table", "x (1)", "größe"]
    text = write_text(tmp_path, ss.BayesianNetwork([ss.CPT("dog-out", labels, np.eye(7)[0])]), ".bif")
    assert f"variable dog-out {{\n  type discrete [ 7 ] {{ {', '.join(labels)} }};" in text


def test_bif_writes_child_with_its_original_declarations(data, tmp_path):
    path = data / "bn/discrete/child.bif.gz"
    original_text = gzip.decompress(path.read_bytes()).decode()
    assert write_text(tmp_path, ss.read(path), ".bif").startswith(original_text.partition("probability")[0])


@pytest.mark.parametrize("suffix", TEXT_SUFFIXES)
def test_write_round_trips_random_labels(tmp_path, suffix):
    rng = random.Random(0)
    fragments = [*"ab1 ,;|(){}[]/*%=:<'\\é\xa0", "  ", "variable ", "probability (", "discrete [2]", "property "]

    def draw_texts(count):
        texts = set()
        while len(texts) < count:
            texts.add("".join(rng.choices(fragments, k=rng.randint(1, 5))).strip() or "x")
        return sorted(texts)

    for _ in range(200):
        first_parent, second_parent, child = draw_texts(3)
        roots = [ss.CPT(name, draw_texts(2), [0.25, 0.75]) for name in (first_parent, second_parent)]
        table = [[0.5, 0.5], [0.25, 0.75], [1, 0], [0, 1]]
        model = ss.BayesianNetwork([*roots, ss.CPT(child, draw_texts(2), table, [first_parent, second_parent])])
        assert_same_distributions(model, read_model_content(tmp_path, write_text(tmp_path, model, suffix), suffix))


@pytest.mark.parametrize(("name", "writer"), [("pyagrum_plain.uai", "pyAgrum"), ("pgmpy_plain.uai", "pgmpy")])
def test_uai_reads_permuted_tables_with_warning(name, writer):
    with pytest.warns(UserWarning, match=writer) as warning_records:
        model = ss.read(EXCHANGE_DIRECTORY / name)
    assert warning_records[0].filename == __file__
    assert_allclose(ss.infer(model).marginals()[2].values, [0.27819, 0.19115, 0.28772, 0.24294])


@pytest.mark.parametrize(
    ("old_text", "new_text"), [("\n", "\r"), ("\n", "\r\n"), ("\n", "  \n"), (" \n", "\n"), ("\n\n", "\n")]
)
def test_uai_recognizes_pyagrum_after_changes_to_white_space(tmp_path, old_text, new_text):
    text = (EXCHANGE_DIRECTORY / "pyagrum_plain.uai").read_text().replace(old_text, new_text)
    with pytest.warns(UserWarning, match="pyAgrum"):
        assert read_model_content(tmp_path, text, ".uai").tables[2][1, 0] == 0.152


def test_uai_keeps_standard_order_despite_comments(tmp_path):
    text = "BAYES\n3\n2 2 2\n3\n1 0 # A\n1 1 # B\n3 0 1 2 # C\n\n2 1 0\n2 1 0\n8 1 0 0.5 0.5 0.25 0.75 0 1\n"
    assert read_model_content(tmp_path, text, ".uai").tables[2][:, 0].tolist() == [1, 0.5, 0.25, 0]


def test_xdsl_reads_tables_of_pyagrum(tmp_path):
    text = (EXCHANGE_DIRECTORY / "pyagrum_plain.xdsl").read_text()
    expected = get_table_rows(ss.read(EXCHANGE_DIRECTORY / "pyagrum_plain.bif"), "C")
    assert_allclose(get_table_rows(read_model_content(tmp_path, text, ".xdsl"), "C"), expected)
    with pytest.warns(UserWarning, match=r"aGrUM .* after 3\.3\.1") as warning_records:
        read_model_content(tmp_path, text.replace("3.3.1", "3.10.0"), ".xdsl")
    assert warning_records[0].filename.endswith("model_files.py")


@pytest.mark.filterwarnings("ignore:The (UAI|XDSL) file .*pyAgrum")
@pytest.mark.parametrize("seed", range(1, 6))
def test_read_agrees_with_pyagrum_on_its_random_files(tmp_path, seed):
    pyagrum = pytest.importorskip("pyagrum")
    pyagrum.initRandom(seed)
    pyagrum_network = pyagrum.randomBN(n=7, ratio_arc=1.6, domain_size=4)
    pyagrum.saveBN(pyagrum_network, str(tmp_path / "peer.xdsl"))
    assert_matches_pyagrum(pyagrum_network, ss.read(tmp_path / "peer.xdsl"))
    pyagrum.saveBN(pyagrum_network, str(tmp_path / "bayes.uai"))
    inference = pyagrum.LazyPropagation(pyagrum_network)
    for index, marginal in ss.infer(ss.read(tmp_path / "bayes.uai"), "enumeration").marginals().items():
        assert_allclose(marginal.values, inference.posterior(index).toarray(), atol=1e-5)


def test_uai_reads_markov_network_of_pyagrum(tmp_path):
    text = "MARKOV\n2 # nbr Nodes\n2 3 \n1 # nbr Factors \n2 1 0 \n\n6 # {0, 1}\n  1 2 \n  3 4 \n  5 6 \n"
    with pytest.warns(UserWarning, match="pyAgrum"):
        factor = read_model_content(tmp_path, text, ".uai").factors[0]
    assert factor.variables == (0, 1)
    assert factor.values.tolist() == [[1, 3, 5], [2, 4, 6]]
    with pytest.raises(ss.FormatError, match="pyAgrum wrote it"):
        read_model_content(tmp_path, text.replace("# {0, 1}", ""), ".uai")


@pytest.mark.parametrize("seed", range(5))
def test_uai_reads_random_networks_in_order_of_pgmpy(tmp_path, seed):
    model = build_random_network(seed)
    lines = write_text(tmp_path, model, ".uai").splitlines()[: 4 + len(model.variables)]
    lines += [f"{factor.values.size} {' '.join(map(str, factor.values.T.ravel()))}" for factor in model.factors]
    with pytest.warns(UserWarning, match="pgmpy"):
        assert_same_tables(model, read_model_content(tmp_path, "\n".join(lines), ".uai"))


@pytest.mark.parametrize("suffix", [".net", ".xdsl", ".xmlbif"])
def test_read_rejects_transposed_table(tmp_path, suffix):
    child = ss.CPT("B", [0, 1], [[0.125, 0.875], [0.375, 0.625]], ["A"])
    text = write_text(tmp_path, ss.BayesianNetwork([ss.CPT("A", [0, 1], [0.5, 0.5]), child]), suffix)
    transposed_text = re.sub("875|375", lambda match: {"875": "375", "375": "875"}[match[0]], text)
    with pytest.raises(ss.FormatError, match=r"'B'.*transposed"):
        read_model_content(tmp_path, transposed_text, suffix)


@pytest.mark.parametrize("suffix", COMMENT_TEMPLATES)
def test_read_skips_invalid_bytes_in_comments(tmp_path, suffix):
    model = ss.examples.student()
    first_line, _, remaining_text = write_text(tmp_path, model, suffix).partition("\n")
    content = f"{first_line}\n{COMMENT_TEMPLATES[suffix].format('Søren')}{remaining_text}".encode("latin-1")
    assert_same_tables(model, read_model_content(tmp_path, content, suffix))


@pytest.mark.parametrize("suffix", [".bif", ".dsc", ".net", ".xmlbif"])
def test_read_needs_encoding_for_labels(tmp_path, suffix):
    text = write_text(tmp_path, ss.BayesianNetwork([ss.CPT("A", ["groß", "klein"], [0.5, 0.5])]), suffix)
    with pytest.raises(ss.FormatError, match=r"line \d.*pass encoding="):
        read_model_content(tmp_path, text.encode("cp1252"), suffix)
    for encoding in "cp1252", "utf-16", "gb18030":
        model = read_model_content(tmp_path, gzip.compress(text.encode(encoding)), suffix, encoding=encoding)
        assert model.states["A"] == ("groß", "klein")
    with pytest.raises(ss.FormatError, match="not the name of an encoding"):
        read_model_content(tmp_path, text, suffix, encoding="latin-0-1")


@pytest.mark.parametrize(
    "arguments", [["query", "@"], ["sample", "@"], ["draw", "@"], ["uai", "MAR", "@"], ["convert", "@", "@.net"]]
)
def test_commands_take_encoding(tmp_path, arguments):
    path = tmp_path / "model.bif"
    path.write_bytes(build_bif_text().replace("a0", "groß").encode("utf-16"))
    arguments = [argument.replace("@", str(path)) for argument in arguments]
    assert "pass --encoding" in CliRunner().invoke(main, arguments).output
    assert CliRunner().invoke(main, [*arguments, "--encoding", "utf-16"]).exit_code == 0


def test_hugin_reads_published_files_with_small_defects(data):
    pigs = ss.read(data / "exchange/published/toolbox_Pigs.net.gz")
    assert_same_distributions(pigs, ss.read(data / "bn/discrete/pigs.bif.gz"))
    pathfinder = ss.read(data / "exchange/published/unbbayes_Pathfinder.net.gz")
    assert_allclose(get_table_rows(pathfinder, "FOLLICLE")[7], [0, 0.34, 0.6, 0.05, 0.01, 0])

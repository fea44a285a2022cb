"""Reading and atomically writing model files, and the properties that all formats share."""

import gzip
import os
import random
import re
import stat
import subprocess
import sys

import numpy as np
import pytest

import sepset as ss
from sepset.utils import files
from tests.support.sample_files import SAMPLES_BY_SUFFIX

pytestmark = pytest.mark.once

FORMAT_SUFFIXES = [".bif", ".dsc", ".net", ".uai", ".xmlbif"]
"""XDSL is omitted, because it requires two states per variable and writes parents first."""


def assert_same_tables(expected_model, actual_model):
    """Assert that two models have the same scopes, by variable index, and identical tables."""
    for expected_factor, actual_factor in zip(expected_model.factors, actual_model.factors, strict=True):
        scope = [expected_model.variables.index(name) for name in expected_factor.variables]
        assert scope == [actual_model.variables.index(name) for name in actual_factor.variables]
        np.testing.assert_array_equal(expected_factor.values, actual_factor.values, strict=True)


def build_random_network(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 5, 7).tolist()
    nodes = []
    for index, size in enumerate(sizes):
        parents = rng.permutation(index)[:3].tolist()
        table = rng.dirichlet(np.full(size, 0.05), [sizes[parent] for parent in parents])
        table[table < 1e-200] = 0
        nodes.append(ss.CPT(f"v{index}", range(size), table, [f"v{parent}" for parent in parents]))
    return ss.BayesianNetwork([nodes[index] for index in rng.permutation(len(nodes))])


@pytest.fixture
def student():
    return ss.examples.student()


@pytest.mark.parametrize("suffix", [*FORMAT_SUFFIXES, ".bif.gz", ".UAI.GZ", ".Bif"])
@pytest.mark.parametrize("seed", range(5))
def test_formats_round_trip_networks_exactly(tmp_path, suffix, seed):
    model = build_random_network(seed)
    path = tmp_path / f"model{suffix}"
    ss.write(model, path)
    assert isinstance(ss.read(path), ss.BayesianNetwork)
    assert_same_tables(model, ss.read(str(path)))


@pytest.mark.parametrize("suffix", FORMAT_SUFFIXES)
def test_formats_support_more_parents_than_numpy_axes(tmp_path, suffix):
    parents = [ss.CPT(f"p{index}", ["on"], [1]) for index in range(70)]
    child = ss.CPT("X", ["a", "b"], [[0.3, 0.7]], [parent.variable for parent in parents])
    model = ss.BayesianNetwork([*parents, child])
    ss.write(model, tmp_path / f"wide{suffix}")
    assert_same_tables(model, ss.read(tmp_path / f"wide{suffix}"))


def test_format_argument_overrides_suffix(tmp_path, student):
    ss.write(student, tmp_path / "model.bif", format="UAI")
    assert_same_tables(student, ss.read(tmp_path / "model.bif", format="uai"))


def test_unknown_format_error_suggests_closest_name(tmp_path, student):
    with pytest.raises(ss.FormatError, match=r"model\.biff.*Did you mean '\.bif'"):
        ss.write(student, tmp_path / "model.biff")
    assert not list(tmp_path.iterdir())
    (tmp_path / "model").touch()
    with pytest.raises(ss.FormatError, match="pass format="):
        ss.read(tmp_path / "model")
    with pytest.raises(ss.FormatError, match="Did you mean 'uai'"):
        ss.read(tmp_path / "model", format="uaii")


def test_write_rejects_swapped_arguments(tmp_path, student):
    with pytest.raises(ss.FormatError, match="a model and then a path"):
        ss.write(tmp_path / "model.bif", student)


def test_read_and_write_report_missing_paths(tmp_path, student):
    with pytest.raises(FileNotFoundError):
        ss.read(tmp_path / "absent.bif")
    with pytest.raises(FileNotFoundError, match=r"model\.bif"):
        ss.write(student, tmp_path / "absent" / "model.bif")


def test_gzip_is_detected_by_content_and_stores_no_metadata(tmp_path, student):
    ss.write(student, tmp_path / "model.bif.gz")
    compressed_content = (tmp_path / "model.bif.gz").read_bytes()
    assert compressed_content[3:8] == bytes(5)
    (tmp_path / "packed.bif").write_bytes(compressed_content)
    (tmp_path / "plain.bif.gz").write_bytes(gzip.decompress(compressed_content))
    assert_same_tables(ss.read(tmp_path / "packed.bif"), ss.read(tmp_path / "plain.bif.gz"))


def test_read_rejects_corrupt_gzip(tmp_path, student):
    path = tmp_path / "model.bif.gz"
    ss.write(student, path)
    compressed_content = path.read_bytes()
    for damaged_content in [
        compressed_content[:-20],
        compressed_content[:30] + bytes(20) + compressed_content[50:],
        compressed_content + b"junk",
    ]:
        path.write_bytes(damaged_content)
        with pytest.raises(ss.FormatError, match="gzip data is damaged"):
            ss.read(path)


def test_read_limits_decompressed_size(tmp_path):
    path = tmp_path / "endless.bif.gz"
    path.write_bytes(gzip.compress(b" " * 2**22) * 2**10)  # 4 GiB
    with pytest.raises(ss.FormatError, match="more than 256 MiB"):
        ss.read(path)


def test_write_limits_decompressed_size(tmp_path, student, monkeypatch):
    monkeypatch.setattr(files, "MAX_DECOMPRESSED_BYTES", 100)
    with pytest.raises(ss.FormatError, match="limit for gzipped files"):
        ss.write(student, tmp_path / "model.bif.gz")


def test_write_preserves_existing_file_on_failure(tmp_path, student, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "model.bif"
    path.write_text("old")
    with pytest.raises(ss.FormatError, match="only Bayesian networks"):
        ss.write(ss.examples.misconception(), path)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        ss.write(student, path)
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions, links and pipes")
class TestPosixFiles:
    def test_write_preserves_permissions(self, tmp_path, student):
        path = tmp_path / "model.bif"
        (tmp_path / "ordinary").touch()
        ss.write(student, path)
        assert path.stat().st_mode == (tmp_path / "ordinary").stat().st_mode
        path.chmod(0o640)
        ss.write(student, path)
        assert stat.S_IMODE(path.stat().st_mode) == 0o640

    def test_write_rejects_read_only_file(self, tmp_path, student):
        path = tmp_path / "model.bif"
        path.touch(0o444)
        if os.access(path, os.W_OK):
            pytest.skip("this user may write to any file")
        with pytest.raises(PermissionError):
            ss.write(student, path)

    def test_write_follows_symbolic_link(self, tmp_path, student):
        link = tmp_path / "link.bif"
        link.symlink_to("target.bif")
        for _ in ["dangling", "existing"]:
            ss.write(student, link)
            assert link.is_symlink()
        assert_same_tables(student, ss.read(tmp_path / "target.bif"))

    def test_write_supports_named_pipe(self, tmp_path, student):
        pipe = tmp_path / "pipe.uai"
        os.mkfifo(pipe)
        with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe_reader:
            ss.write(student, pipe)
            assert pipe_reader.read().startswith(b"BAYES")
        assert pipe.is_fifo()


TEXT_TRANSFORMATIONS = {
    "byte-order mark": lambda text: "\ufeff" + text,
    "windows line ends": lambda text: text.replace("\n", "\r\n"),
    "carriage returns": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n \n" + text.replace("\n", "\n\t\n"),
    "one line": lambda text: text.replace("\n", " "),
    "upper case": str.upper,
    "title case": str.title,
}


@pytest.mark.parametrize("suffix", [*FORMAT_SUFFIXES, ".xdsl"])
@pytest.mark.parametrize("transformation", TEXT_TRANSFORMATIONS)
def test_read_accepts_whitespace_and_case_variations(tmp_path, student, suffix, transformation):
    path = tmp_path / f"model{suffix}"
    ss.write(student, path)
    text = re.sub(
        r"<\?xml.*?>",
        lambda match: match[0].lower(),
        TEXT_TRANSFORMATIONS[transformation](path.read_text()),
        flags=re.I,
    )
    path.write_bytes(text.encode())
    assert_same_tables(student, ss.read(path))


@pytest.mark.parametrize("suffix", [*FORMAT_SUFFIXES, ".xdsl"])
@pytest.mark.parametrize("encoding", ["latin-1", "utf-16", "utf-16-le"])
def test_read_reports_wrong_encoding(tmp_path, suffix, encoding):
    path = tmp_path / f"model{suffix}"
    path.write_bytes("\nnetwork Größe".encode(encoding))
    with pytest.raises(ss.FormatError, match=r"line \d.*Save the file as UTF-8"):
        ss.read(path)


MUTATION_TOKENS = [*'{}()[];,|"#\n-', "", "//", "/*", "0", "1", "7", "1e999", "1e-999", "nan", "9" * 30, "²", "é"]
MUTATION_TOKENS += ["table", "default", "property", "property function max;", "default 0.5 0.5;"]
MUTATION_TOKENS += [
    *"<>&%=:\\*^",
    "continuous",
    "normal",
    "equation",
    "noisymax",
    "deterministic",
    "1e308",
    "null",
    "true",
]


def mutate_text(text, rng):
    tokens = re.findall(r"[\w.]+|\s+|.", text)
    for _ in range(rng.randint(1, 3)):
        index = rng.randrange(len(tokens))
        source_index = rng.randrange(len(tokens))
        replacement = rng.choice(
            [[rng.choice(MUTATION_TOKENS)], tokens[source_index : source_index + rng.choice([1, 1, 12])]]
        )
        tokens[index : index + rng.choice([0, 1, 1, 9])] = replacement
    return "".join(tokens)


@pytest.mark.filterwarnings("ignore:The BIF file gives no probabilities")
@pytest.mark.parametrize("suffix", [*FORMAT_SUFFIXES, ".xdsl"])
def test_read_reports_line_for_mutated_files(tmp_path, student, suffix):
    path = tmp_path / f"model{suffix}"
    rng = random.Random(0)
    ss.write(student, path)
    texts = [path.read_text(), *SAMPLES_BY_SUFFIX.get(suffix, [])]
    messages = []
    for _ in range(1000):
        path.write_bytes(mutate_text(rng.choice(texts), rng).encode())
        try:
            assert all(np.isfinite(table).all() for table in getattr(ss.read(path), "tables", ()))
        except ss.FormatError as error:
            messages.append(str(error))
    assert 0 < len(messages) < 1000
    assert all(message.startswith(f"Cannot read {path}: line ") for message in messages)


def test_read_and_write_import_no_heavy_library(tmp_path):
    script = """
import sys, sepset as ss
for name in "model.bif", "model.uai.gz", "model.net", "model.xdsl", "model.xml", "model.dsc", "model.sepset":
    ss.write(ss.examples.student(), name)
    ss.read(name)
assert not {"numba", "pandas", "networkx"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)

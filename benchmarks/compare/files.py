"""Comparisons of reading and writing files with peer libraries."""

import gzip
import logging
import warnings
import zlib
from collections.abc import Callable, Iterable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import sepset as ss
from benchmarks import workloads
from benchmarks.compare import peers
from benchmarks.compare.harness import Comparison, ComparisonJob, Implementation, ReportJob
from benchmarks.compare.timing import measure_call, print_header, print_row
from benchmarks.temporary_files import get_temporary_path

_NETWORKS = ("cancer", "asia", "sachs", "alarm", "hepar2", "pathfinder", "munin", "barley", "generated-small")
_CSV_NETWORKS = ("asia", "alarm", "hepar2")
_CSV_ROW_COUNT = 50_000
_CSV_CELL_COUNT = 1_000_000
_PGMPY_FORMAT_NAMES = {".bif": "BIF", ".net": "NET", ".xdsl": "XDSL", ".bifxml": "XMLBIF"}
_SUFFIXES = {"bif": ".bif", "net": ".net", "xdsl": ".xdsl", "xmlbif": ".bifxml", "uai": ".uai"}


def _sort_entries(tables: Iterable[Any]) -> Any:
    """Return all entries in sorted order, since pyAgrum reverses the parents of XDSL tables."""
    return np.sort(np.concatenate(list(tables), None))


def _sort_pyagrum_entries(network: Any) -> Any:
    return _sort_entries(network.cpt(node).toarray() for node in network.nodes())


def _import_pgmpy_formats() -> Any:
    from pgmpy import readwrite

    logging.disable()
    warnings.simplefilter("ignore")
    return readwrite


def _has_pgmpy_format(suffix: str) -> bool:
    return suffix in _PGMPY_FORMAT_NAMES and find_spec("pgmpy") is not None


def compare_bif_reading(name: str) -> Comparison:
    """Read the published file, whose rows may not sum to exactly 1."""
    path = get_temporary_path(f"{name}.bif")
    model = workloads.load_network(name)
    if name in workloads.GENERATED_NETWORKS:
        ss.write(model, path)
    else:
        path.write_bytes(gzip.decompress(workloads.find_network_path(name).read_bytes()))

    def extract_pyagrum_tables(network: Any) -> Any:
        tables = [network.cpt(variable).toarray() for variable in model.variables]
        return np.concatenate([np.sort(table / table.sum(-1, keepdims=True), None) for table in tables])

    def extract_sepset_tables(network: ss.Model) -> Any:
        return np.concatenate([np.sort(factor.values, None) for factor in network.factors])

    peer_factories = {"pyAgrum": [partial(Implementation, peers.import_pyagrum().loadBN, extract_pyagrum_tables)]}
    return Comparison([str(path)] * 5, partial(Implementation, ss.read, extract_sepset_tables), peer_factories)


def compare_model_reading(suffix: str, name: str) -> Comparison:
    path = get_temporary_path(name + suffix)
    ss.write(workloads.load_network(name), path)

    def build_pgmpy() -> Implementation:
        reader_class = getattr(_import_pgmpy_formats(), f"{_PGMPY_FORMAT_NAMES[suffix]}Reader")
        return Implementation(
            lambda filename: reader_class(filename).get_model(),
            lambda network: _sort_entries(cpd.values for cpd in network.cpds),
        )

    peer_factories = {"pyAgrum": [partial(Implementation, peers.import_pyagrum().loadBN, _sort_pyagrum_entries)]}
    if _has_pgmpy_format(suffix):
        peer_factories["pgmpy"] = [build_pgmpy]
    sepset_factory = partial(Implementation, ss.read, lambda network: _sort_entries(network.tables))
    return Comparison([str(path)] * 3, sepset_factory, peer_factories)


def compare_model_writing(suffix: str, name: str) -> Comparison:
    """Check each file by reading it with pyAgrum, which itself writes six digits and does not sync to the disk."""
    gum = peers.import_pyagrum()
    model = workloads.load_network(name)
    filename = str(get_temporary_path(name + suffix))

    def build_writer(write_network: Callable[[Any, str], Any], network: Any) -> Implementation:
        return Implementation(
            lambda _: write_network(network, filename), lambda _: _sort_pyagrum_entries(gum.loadBN(filename))
        )

    def build_pgmpy() -> Implementation:
        readwrite = _import_pgmpy_formats()
        source_path = get_temporary_path("source.bifxml")
        ss.write(model, source_path)
        writer_class = getattr(readwrite, f"{_PGMPY_FORMAT_NAMES[suffix]}Writer")
        pgmpy_network = readwrite.XMLBIFReader(str(source_path)).get_model()
        return build_writer(lambda network, path: writer_class(network).write(path), pgmpy_network)

    peer_factories = {"pyAgrum": [lambda: build_writer(gum.saveBN, peers.to_pyagrum_network(model))]}
    if _has_pgmpy_format(suffix):
        peer_factories["pgmpy"] = [build_pgmpy]
    return Comparison([None] * 3, partial(build_writer, ss.write, model), peer_factories, tolerance=1e-3)


def compare_csv_reading(name: str) -> Comparison:
    import pandas as pd

    path = get_temporary_path("cases.csv")
    ss.write_cases(ss.infer(workloads.load_network(name)).sample(_CSV_ROW_COUNT, seed=0), path)

    def count_frame_values(frame: Any) -> Any:
        return [len(frame), *frame.nunique()]

    def count_learner_values(learner: Any) -> Any:
        return [learner.nbRows(), *map(learner.domainSize, learner.names())]

    pandas_readers = [partial(pd.read_csv, dtype=dtype, na_filter=False) for dtype in ("category", str)]
    pandas_readers.append(pd.read_csv)
    peer_factories = {
        "pyAgrum": [partial(Implementation, peers.import_pyagrum().BNLearner, count_learner_values)],
        "pandas": [partial(Implementation, reader, count_frame_values) for reader in pandas_readers],
    }
    return Comparison([str(path)], partial(Implementation, ss.read_cases, count_frame_values), peer_factories)


def _generate_distinct_values(content_type: str) -> Any:
    """Return a frame of a million cells, nearly all of them distinct: measurements, rounded ones, or identifiers."""
    import pandas as pd

    rng = np.random.default_rng(0)
    if content_type == "identifiers":
        row_count = _CSV_CELL_COUNT // 2
        customers = [f"C{number:08}" for number in rng.integers(10**8, size=row_count)]
        return pd.DataFrame({"order": rng.permutation(row_count), "customer": customers})
    values = rng.normal(size=(_CSV_CELL_COUNT // 10, 10)).cumsum(axis=1)
    return pd.DataFrame(values.round(4) if content_type == "rounded" else values).add_prefix("x")


def report_measurement_reading() -> None:
    import pandas as pd

    readers = (ss.read_cases, pd.read_csv, partial(pd.read_csv, dtype="category"))
    edges = [(f"x{index}", f"x{index + 1}") for index in range(9)]
    path = get_temporary_path("measurements.csv")

    def read_and_fit(read_file: Callable[[Any], Any]) -> Any:
        return ss.fit(edges, read_file(path))

    print_header("content", "read_cases", "pandas", "pandas, categorical", "read_cases and fit", "pandas and fit")
    for content_type in ("measurements", "rounded", "identifiers"):
        ss.write_cases(_generate_distinct_values(content_type), path)
        calls = [partial(read_file, path) for read_file in readers]
        if content_type != "identifiers":
            calls += [partial(read_and_fit, read_file) for read_file in readers[:2]]
        print_row(content_type, *(f"{1e3 * measure_call(call, 2)[0]:,.0f}" for call in calls))


def compare_csv_writing(name: str) -> Comparison:
    frame = ss.infer(workloads.load_network(name)).sample(_CSV_ROW_COUNT, seed=0)
    path = get_temporary_path("cases.csv")

    def build_writer(write_frame: Callable[[Path], Any]) -> Implementation:
        return Implementation(lambda _: write_frame(path), lambda _: [zlib.crc32(path.read_bytes())])

    pandas_factory = partial(build_writer, partial(frame.to_csv, index=False, lineterminator="\n"))
    return Comparison([None], partial(build_writer, partial(ss.write_cases, frame)), {"pandas": [pandas_factory]})


def report_storage() -> None:
    rng = np.random.default_rng(0)
    model_factories = {
        "1000 x 1000 grid, 2 labels": lambda: ss.PairwiseMRF.grid(rng.random((1000, 1000, 2)), 1 - np.eye(2)),
        "the same, 16 labels with integer energies": lambda: ss.PairwiseMRF.grid(
            rng.integers(256, size=(1000, 1000, 16)), 1 - np.eye(16)
        ),
    }
    for name in ("munin", "barley"):
        if name in workloads.list_network_names():
            model_factories[name] = partial(workloads.load_network, name)
    path = get_temporary_path("model.sepset")
    print_header("model", "MB", "write (ms)", "read (ms)")
    for name, build_model in model_factories.items():
        write_seconds, _ = measure_call(partial(ss.write, build_model(), path), 3)
        read_seconds, _ = measure_call(partial(ss.read, path), 3)
        print_row(name, f"{path.stat().st_size / 1e6:.1f}", f"{1e3 * write_seconds:.0f}", f"{1e3 * read_seconds:.0f}")


BENCHMARKS = {
    "read_bif": ComparisonJob("Reading an uncompressed BIF file", compare_bif_reading),
    **{
        f"read_{format_name}": ComparisonJob(
            f"Reading an uncompressed {suffix} file, as Sepset writes it",
            partial(compare_model_reading, suffix),
            networks=_NETWORKS,
        )
        for format_name, suffix in _SUFFIXES.items()
        if format_name != "bif"
    },
    **{
        f"write_{format_name}": ComparisonJob(
            f"Writing a {suffix} file", partial(compare_model_writing, suffix), networks=_NETWORKS
        )
        for format_name, suffix in _SUFFIXES.items()
    },
    "read_csv": ComparisonJob(
        "Reading a CSV file of 50,000 cases, beside pyAgrum's learner, and the fastest of three calls of pandas",
        compare_csv_reading,
        networks=_CSV_NETWORKS,
    ),
    "read_measurements": ReportJob(
        "Milliseconds to read a million distinct cells, and also to fit a Gaussian chain", report_measurement_reading
    ),
    "write_csv": ComparisonJob("Writing a CSV file of 50,000 cases", compare_csv_writing, networks=_CSV_NETWORKS),
    "storage": ReportJob("Writing and reading .sepset files, with the minimum of three runs", report_storage),
}

"""Benchmarks of model files in each format, and of CSV files."""

import sepset as ss
from benchmarks import workloads
from benchmarks.suite import NETWORKS, ShortBenchmark
from benchmarks.temporary_files import get_temporary_path


class ModelFiles(ShortBenchmark):
    params = tuple(sorted(ss.backends().summaries_by_kind["format"]))
    param_names = ("format",)

    def setup(self, format: str) -> None:
        self.model = workloads.load_network(NETWORKS[-1])
        self.path = get_temporary_path("model")
        try:
            self.time_write(format)
        except ss.FormatError as error:  # asv skips a plugin's format that cannot store a network
            raise NotImplementedError(str(error)) from error

    def time_read(self, format: str) -> None:
        ss.read(self.path, format)

    def time_write(self, format: str) -> None:
        ss.write(self.model, self.path, format)


class CsvFiles(ShortBenchmark):
    """A CSV file of 10,000 rows."""

    params = ("labels", "numbers")
    param_names = ("cell_type",)

    def setup(self, cell_type: str) -> None:
        model = (
            workloads.load_network(NETWORKS[0]) if cell_type == "labels" else workloads.generate_sparse_gaussian(5, 3)
        )
        self.frame = ss.infer(model).sample(10_000, seed=0)
        self.path = get_temporary_path("cases.csv")
        self.time_write(cell_type)

    def time_read(self, _: str) -> None:
        ss.read_cases(self.path)

    def time_write(self, _: str) -> None:
        ss.write_cases(self.frame, self.path)

"""Reading and writing CSV files of cases, with every cell treated as a label."""

from sepset.io.csv.labels import MISSING_VALUE_MARKERS
from sepset.io.csv.reader import read_cases
from sepset.io.csv.writer import encode_csv_batches, write_cases

__all__ = ["MISSING_VALUE_MARKERS", "encode_csv_batches", "read_cases", "write_cases"]

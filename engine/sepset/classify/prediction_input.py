"""The encoding of new rows, whose labels may not have occurred in training."""

import os
import warnings
from collections.abc import Container

import numpy as np
import pandas as pd

from sepset.data.continuous_columns import as_float_array
from sepset.data.domain import Domain
from sepset.data.training_data import TrainingData
from sepset.utils.names import format_values

_MIN_UNKNOWN_CELLS_FOR_WARNING = 20  # a few unknown labels are normal in new data


def encode_prediction_rows(
    domain: Domain, frame: pd.DataFrame, inferred_indices: Container[int], integer_label_indices: Container[int]
) -> TrainingData:
    """Encode `frame`. An unknown label is a missing value, but an unknown number maps to the nearest label.

    That applies to the columns whose type was inferred, and to those of them that were numeric in training.
    """
    data = TrainingData.from_input(domain, frame, lenient_variables=inferred_indices)
    for index in np.flatnonzero(data.compute_incomplete_mask() & (domain.sizes > 0)).tolist():
        is_unknown = (data.codes[index] < 0) & frame.iloc[:, index].notna().to_numpy()
        if index in integer_label_indices and is_unknown.any():
            unknown_cells = frame.iloc[is_unknown, index].astype(object)  # numbers from a CSV file may be strings
            values = as_float_array(pd.to_numeric(unknown_cells, errors="coerce"))
            nearest_codes = np.abs(values[:, None] - np.array(domain.labels[index])).argmin(axis=1)
            data.codes[index, is_unknown] = np.where(np.isnan(values), -1, nearest_codes)
        if is_unknown.sum() >= _MIN_UNKNOWN_CELLS_FOR_WARNING and data.codes[index].max() < 0:
            warnings.warn(
                f"No value of the column {domain.variables[index]!r} is among its labels, "
                f"{format_values(domain.labels[index])}, so the column is ignored.",
                skip_file_prefixes=(os.path.dirname(__file__),),
            )
    return data

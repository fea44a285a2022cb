"""The conditional tables of a generative classifier, in the layout of the scoring kernel."""

import math
from typing import NamedTuple

import numpy as np

from sepset.data.training_data import TrainingData
from sepset.models.bayesian import BayesianNetwork
from sepset.utils.numerics import log_allowing_zero
from sepset.utils.typing import Flags, Floats
from sepset_kernels.learning.naive_bayes import COLUMN_DTYPE, add_class_log_likelihoods

GAUSSIAN_TERM_COUNT = 4
"""The width of a continuous column's table. See `stack_gaussian_terms`."""

_BATCH_OPERATIONS = 1 << 24  # per kernel call, so that KeyboardInterrupt is handled promptly
_MIN_BATCH_ROWS = 1024  # one block of the kernel


class ClassTables(NamedTuple):
    """The log prior of the class, and the conditional table of each of its children."""

    layout: np.ndarray
    """(child_count,), of `COLUMN_DTYPE`."""
    entries: Floats
    """(entry_count,): the concatenated tables, each with the class as its innermost axis."""
    class_log_priors: Floats
    """(class_count,)."""

    @classmethod
    def from_network(cls, model: BayesianNetwork) -> ClassTables:
        """Convert a network in which the class is the last variable, and the last parent of each of its children."""
        columns = []
        tables: list[Floats] = [np.empty(0)]
        class_count = len(model.domain.labels[-1])
        table_offset = 0
        for child_index, (node, rows) in enumerate(zip(model.declarations, model.tables, strict=True)):
            if not node.parents:
                continue
            parameters = rows.reshape(-1, class_count, rows.shape[1]).swapaxes(1, 2)
            if node.states:
                table = log_allowing_zero(parameters)
            else:
                table = stack_gaussian_terms(parameters[:, 0], parameters[:, 1], parameters[:, 2:].sum(axis=1))
            parent_index = model.domain.get_index(node.parents[0]) if len(node.parents) > 1 else -1
            fields = {
                "variable": child_index,
                "parent": parent_index,
                "table_offset": table_offset,
                "width": table.shape[1],
            }
            columns.append(tuple(fields[name] for name in COLUMN_DTYPE.names or ()))
            tables.append(table)
            table_offset += table.size
        class_log_priors = log_allowing_zero(model.tables[-1][0])
        return cls(np.array(columns, COLUMN_DTYPE), np.concatenate(tables, None), class_log_priors)

    def compute_scores(self, data: TrainingData) -> tuple[Floats, Flags]:
        """Return the (classes, rows) joint log probabilities, and a mask of the rows whose scores are invalid.

        In those rows, the second parent of an observed column is missing.
        """
        row_count = data.weights.size
        scores = self.class_log_priors[:, None].repeat(row_count, 1)
        has_missing_parent = np.zeros(row_count, np.bool_)
        # Arrays that are memory-mapped from a file are read-only, which would compile the kernel again.
        layout = np.array(self.layout)
        entries = np.array(self.entries)
        batch_size = max(_BATCH_OPERATIONS // (len(scores) * len(data.codes)), _MIN_BATCH_ROWS)
        for start in range(0, row_count, batch_size):
            stop = min(start + batch_size, row_count)
            add_class_log_likelihoods(
                layout, entries, data.value_indices, data.codes, data.values, start, stop, scores, has_missing_parent
            )
        return scores, has_missing_parent


def stack_gaussian_terms(intercepts: Floats, sds: Floats, coefficients: Floats) -> Floats:
    """Return the (n, 4, classes) terms of Gaussian log densities, from parameters of shape (n, classes)."""
    return np.stack([intercepts, math.sqrt(0.5) / sds, np.log(sds), coefficients], axis=1)

"""The arrays that a query about a frame fills."""

from typing import NamedTuple, Self

import numpy as np

from sepset.utils.typing import Floats, Indices


class RowOutputs(NamedTuple):
    """The results for consecutive rows, and the layout of those results. An empty array is not computed."""

    log_totals: Floats = np.empty(0)
    """(row_count,), the log of each row's total weight."""
    posteriors: Floats = np.empty((0, 0))
    """(row_count, state_count), initially zero. An impossible row gets NaN."""
    root_states: Indices = np.empty(0, np.int64)
    """The column of `posteriors` for each entry of the root's table."""
    row_weights: Floats = np.empty(0)
    """(row_count,), the weight of each row in `counts`."""
    output_starts: Indices = np.empty(0, np.int64)
    """The offset of each factor's table in `counts`."""
    counts: Floats = np.empty(0)
    """The accumulator of the factors' expected counts."""

    def select_rows(self, rows: range) -> Self:
        """Return views of the results for `rows`, with the same `counts`."""
        row_slice = slice(rows.start, rows.stop)
        return self._replace(
            log_totals=self.log_totals[row_slice],
            posteriors=self.posteriors[row_slice],
            row_weights=self.row_weights[row_slice],
        )

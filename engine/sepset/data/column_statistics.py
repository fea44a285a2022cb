"""The weighted moments of continuous columns."""

from typing import NamedTuple

import numpy as np

from sepset.utils.typing import Floats


class ColumnStatistics(NamedTuple):
    """The moments of each continuous variable. Arrays: (continuous_count,), all about 0 if it has no observed value."""

    total_weights: Floats
    means: Floats
    sds: Floats

    def merge_statistics(self, new_statistics: ColumnStatistics) -> ColumnStatistics:
        """Return the statistics of both sets of rows together."""
        total_weights = self.total_weights + new_statistics.total_weights
        fractions = new_statistics.total_weights / total_weights
        mean_differences = new_statistics.means - self.means
        variances = (1 - fractions) * (np.square(self.sds) + fractions * np.square(mean_differences))
        variances += fractions * np.square(new_statistics.sds)
        return ColumnStatistics(total_weights, self.means + fractions * mean_differences, np.sqrt(variances))

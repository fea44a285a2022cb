"""A banded approximation of the likelihood's Hessian, with which L-BFGS needs far fewer iterations.

Tables overlap, so some directions in parameter space change the distribution strongly and others not at all. Changing
one variable of a row at a time distinguishes them. That gives the Hessian of the pseudo-likelihood, which is sparse.
"""

from typing import Any

import numpy as np

from sepset.plugin import TrainingData
from sepset.toolkit import FullConditionals, ShardedData, compute_slot_factors
from sepset_kernels.jit import Codes, Flags, Floats, Indices
from sepset_plugins.gradient_fit.parameterization import Parameterization

# The size of the sample of rows, for each entry of the largest table.
_MIN_ROWS_PER_ENTRY = 40
_MAX_ROWS_PER_ENTRY = 2000
_MAX_SAMPLED_SLOTS = 1 << 22  # bounds the memory of the sample
_MAX_BAND_ENTRIES = 1 << 25  # bounds the memory of the factorization
_IMPUTATION_SWEEPS = 3
_UNIFORM_ROWS_TOTAL_PROBABILITY = 0.3  # all uniform rows together weigh less than one sampled row
_FINITE_LOG_ZERO = -1e9  # avoids inf - inf
_DAMPING_FRACTION = 1e-5  # of the diagonal approximation
_RELATIVE_JITTER = 1e-9  # keeps the matrix positive definite despite rounding
_OPERATIONS_PER_PRODUCT = 5
_OPERATIONS_PER_SLOT = 100
_SETUP_OPERATIONS = 2e6


class BandedPreconditioner:
    """A preconditioner that starts as `diagonal`, and is replaced by a banded Cholesky factor when that is affordable.

    The factor is recomputed whenever the iterations since the last factorization have cost as much as a new one.
    """

    def __init__(
        self, parameterization: Parameterization, data: ShardedData, is_given: Flags, diagonal: Floats, l2: Any
    ) -> None:
        self._parameterization = parameterization
        self._data = data
        self._unpenalized_diagonal = diagonal
        self.diagonal: Floats = diagonal + l2
        """The diagonal approximation of the Hessian, including the L2 penalty."""
        self._l2 = l2
        graph = parameterization.graph
        self._slot_factors = compute_slot_factors(graph)
        slot_count = self._slot_factors.size
        self._active_slots = np.flatnonzero(~is_given[graph.slot_variables] & parameterization.is_child_slot)
        product_count = np.square(2.0 * np.bincount(graph.slot_variables[self._active_slots])).sum()
        self._operations_per_row = _OPERATIONS_PER_PRODUCT * product_count + _OPERATIONS_PER_SLOT * slot_count
        max_table_size = graph.factors["entry_count"].max(initial=1)
        self._max_rows = min(_MAX_ROWS_PER_ENTRY * int(max_table_size), _MAX_SAMPLED_SLOTS // max(slot_count, 1))
        min_rows = min(_MIN_ROWS_PER_ENTRY * max_table_size, self._max_rows)
        self._update_operations = _SETUP_OPERATIONS + min_rows * self._operations_per_row
        if self._max_rows < _MIN_ROWS_PER_ENTRY or not self._active_slots.size or not diagonal.size:
            self._update_operations = np.inf
        self._operations_since_update = 0.0
        self._cholesky_factor = None
        self._permutation = np.empty(0, np.int64)
        self._rng = np.random.default_rng(0)

    def precondition_vector(self, vector: Floats) -> Floats:
        """Return the product of the approximate inverse Hessian and `vector`."""
        if self._cholesky_factor is None:
            return vector / self.diagonal
        from scipy.linalg import cho_solve_banded

        out = np.empty(vector.size)
        out[self._permutation] = cho_solve_banded(
            (self._cholesky_factor, True), vector[self._permutation], check_finite=False
        )
        return out

    def record_iteration(self, parameters: Floats, iteration_operations: float) -> None:
        """Account for the cost of an iteration, and update the factor at `parameters` if that is now affordable."""
        self._operations_since_update += iteration_operations
        if self._operations_since_update > self._update_operations:
            row_count = int(min(self._operations_since_update / self._operations_per_row, self._max_rows))
            log_tables = self._parameterization.compute_log_tables(parameters)
            self._refactorize_hessian(self._estimate_hessian(log_tables, row_count), iteration_operations)

    def _sample_complete_rows(self, log_tables: Floats, row_count: int) -> Indices:
        """Draw rows in proportion to their weights, and impute their missing values by Gibbs sampling."""
        quantiles = self._rng.random(row_count)
        codes = self._data.sample_rows(quantiles, _read_codes, np.empty((row_count, 0))).T.copy()
        conditionals = FullConditionals(self._parameterization.graph, np.maximum(codes, 0), codes < 0, 1)
        if codes.min() < 0:
            for _ in range(_IMPUTATION_SWEEPS):
                conditionals.resample_missing_values(log_tables, range(len(codes)), self._rng)
        return conditionals.codes.astype(np.int64)

    def _estimate_hessian(self, log_tables: Floats, row_count: int) -> Any:
        """Return half the expected outer product of the change in the features when one variable is resampled."""
        from scipy.sparse import csr_array
        from scipy.special import expit

        graph = self._parameterization.graph
        codes = self._sample_complete_rows(log_tables, row_count)
        sizes = graph.sizes[:, None]
        uniform_row_count = row_count // 3  # uniform rows represent the states that are too rare to be sampled
        codes[:, :uniform_row_count] = self._rng.integers(sizes, size=(len(codes), uniform_row_count))

        # Propose a different state for each variable in each row, and find the table entries that this changes.
        state_changes = (codes + self._rng.integers(1, np.maximum(sizes, 2), codes.shape)) % sizes - codes
        entry_indices = np.zeros((graph.factors.size, row_count), np.int64) + graph.factors["offset"][:, None]
        np.add.at(entry_indices, self._slot_factors, codes[graph.slot_variables] * graph.slot_strides[:, None])
        variables = graph.slot_variables[self._active_slots]
        old_entries = entry_indices[self._slot_factors[self._active_slots]]
        new_entries = old_entries + state_changes[variables] * graph.slot_strides[self._active_slots, None]
        proposal_indices = np.tile((variables[:, None] * row_count + np.arange(row_count)).ravel(), 2)
        signs = np.repeat([1.0, -1.0], old_entries.size)
        entry_changes = csr_array(
            (signs, (proposal_indices, np.append(new_entries, old_entries))), (codes.size, log_tables.size)
        )

        probabilities = expit(entry_changes @ np.maximum(log_tables, _FINITE_LOG_ZERO)).reshape(codes.shape)
        probabilities[:, :uniform_row_count] = _UNIFORM_ROWS_TOTAL_PROBABILITY / uniform_row_count
        probabilities = np.ravel(probabilities * (sizes - 1))
        proposal_weights = probabilities * self._data.summary.total_weight / (row_count - uniform_row_count) / 2
        feature_changes = entry_changes @ self._parameterization.feature_matrix.T
        return feature_changes.T @ (feature_changes * proposal_weights[:, None])

    def _refactorize_hessian(self, hessian: Any, iteration_operations: float) -> None:
        """Recompute the banded Cholesky factor, in reverse Cuthill-McKee order, unless its cost is too high."""
        from scipy.linalg import cholesky_banded
        from scipy.sparse.csgraph import reverse_cuthill_mckee

        permutation = reverse_cuthill_mckee(hessian.tocsr(), symmetric_mode=True)
        entries = hessian.tocoo()
        inverse_permutation = np.argsort(permutation)
        columns = inverse_permutation[entries.col]
        diagonal_indices = inverse_permutation[entries.row] - columns
        bandwidth = int(diagonal_indices.max(initial=0)) + 1
        band_entry_count = permutation.size * bandwidth
        if band_entry_count >= min(_MAX_BAND_ENTRIES, 4 * iteration_operations):
            self._update_operations = np.inf  # each solve would be too costly, so stop updating
            return
        factorization_operations = band_entry_count * bandwidth / 10
        self._update_operations = max(2 * self._update_operations, factorization_operations)
        if factorization_operations < self._operations_since_update:
            is_lower = diagonal_indices >= 0
            band = np.zeros((bandwidth, permutation.size), order="F")
            band[diagonal_indices[is_lower], columns[is_lower]] = entries.data[is_lower]
            band[0] += (self._l2 + _DAMPING_FRACTION * self._unpenalized_diagonal)[
                permutation
            ] + _RELATIVE_JITTER * band[0]
            self._cholesky_factor = cholesky_banded(band, lower=True, check_finite=False)
            self._permutation = permutation
            self._operations_since_update = 0


def _read_codes(rows: TrainingData, row_indices: Indices, _items: Floats) -> Codes:
    return rows.codes.take(row_indices, axis=1).T

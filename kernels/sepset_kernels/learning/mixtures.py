"""The E-step of a mixture model, vectorized over rows.

All rows lack the same few discrete variables, whose joint assignments are the mixture components.
"""

import math
from typing import NamedTuple

import numpy as np

from sepset_kernels.jit import Codes, Floats, Indices, Records, create_record_dtype, get_pointer, helper, kernel
from sepset_kernels.learning.regression_moments import RegressionArrays
from sepset_kernels.simd import LANE_COUNT, load_vector
from sepset_kernels.simd_math import normalize_log_columns, reduce_sum, select_max

MIXTURE_BLOCK_ROWS = 256
"""The number of rows that are processed together, so that their intermediate values stay in the cache."""
TERM_RANGE_DTYPE = create_record_dtype(scope_start=np.int64, scope_stop=np.int64)
"""The range of `MixtureArrays.terms` that holds the continuous parents of a Gaussian, followed by its variable."""


class MixtureArrays(NamedTuple):
    """The data and the layout of a mixture. `row_count` is padded to a multiple of `LANE_COUNT`."""

    weights: Floats
    """(row_count,)."""
    values: Floats
    """(continuous_count, row_count)."""
    is_observed: Floats
    """(gaussian_count, row_count): 1 where the Gaussian's variable is observed, and otherwise 0."""
    term_ranges: Records
    """(gaussian_count,) of `TERM_RANGE_DTYPE`."""
    terms: Indices
    """(term_count,): rows of `values`."""
    regression_starts: Indices
    """(gaussian_count, component_count): the offset of each regression's parameters."""
    entry_offsets: Codes
    """(table_count, row_count): the offset due to each table's observed variables, or -1 to omit the table."""
    table_starts: Indices
    """(table_count, component_count): the offset due to the component, for each table with an observed variable."""


class MixtureStatistics(NamedTuple):
    """The expected sufficient statistics of a mixture."""

    component_weights: Floats
    """(component_count,)."""
    counts: Floats
    """(table_entry_count,)."""
    moment_sums: Floats
    """(moment_count,)."""


@kernel
def accumulate_mixture_statistics(
    data: MixtureArrays,
    log_priors: Floats,
    log_tables: Floats,
    regressions: RegressionArrays,
    log_normalizers: Floats,
    responsibilities: Floats,
    term_values: Floats,
    out: MixtureStatistics,
) -> float:
    """Add the expected sufficient statistics to `out`, and return the weighted log-likelihood.

    log_priors: (component_count,). log_tables: (table_entry_count,). log_normalizers: (gaussian_parameter_count,).
    responsibilities: (component_count, MIXTURE_BLOCK_ROWS) is scratch space, as is
    term_values: (max_width + 1, MIXTURE_BLOCK_ROWS).
    """
    log_likelihood = 0.0
    total_row_count = data.weights.size
    for block_start in range(0, total_row_count, MIXTURE_BLOCK_ROWS):
        row_count = min(MIXTURE_BLOCK_ROWS, total_row_count - block_start)
        # Compute the log joint density of each component and row.
        for component in range(log_priors.size):
            component_row = get_pointer(responsibilities, component * MIXTURE_BLOCK_ROWS)
            for row in range(row_count):
                component_row[row] = log_priors[component]
            for table_index in range(len(data.entry_offsets)):
                offsets = get_pointer(data.entry_offsets, table_index * total_row_count + block_start)
                entries = get_pointer(log_tables, data.table_starts[table_index, component])
                for row in range(row_count):
                    component_row[row] += entries[offsets[row]] if offsets[row] >= 0 else 0.0
            for gaussian_index in range(data.term_ranges.size):
                parameter_offset = data.regression_starts[gaussian_index, component]
                is_observed = get_pointer(data.is_observed, gaussian_index * total_row_count + block_start)
                parameters = get_pointer(regressions.parameters, parameter_offset)
                _compute_residuals(
                    data, gaussian_index, parameters, block_start, row_count, get_pointer(term_values, 0)
                )
                scale = 0.5**0.5 / regressions.parameters[parameter_offset + 1]
                log_normalizer = log_normalizers[parameter_offset]
                for row in range(row_count):
                    scaled_residual = term_values[0, row] * scale
                    component_row[row] -= (
                        scaled_residual * scaled_residual + log_normalizer if is_observed[row] > 0 else 0.0
                    )
        # Normalize them to weighted responsibilities.
        for row in range(0, row_count, LANE_COUNT):
            weight = load_vector(data.weights, block_start + row)
            max_log_joint = load_vector(responsibilities, row)
            for component in range(1, log_priors.size):
                max_log_joint = select_max(
                    max_log_joint, load_vector(responsibilities, component * MIXTURE_BLOCK_ROWS + row)
                )
            if reduce_sum(max_log_joint) == -math.inf:
                return -math.inf
            log_densities = normalize_log_columns(
                get_pointer(responsibilities, row), log_priors.size, MIXTURE_BLOCK_ROWS, weight
            )
            log_likelihood += reduce_sum(weight * log_densities)
        # Accumulate the statistics of each component.
        for component in range(log_priors.size):
            component_row = get_pointer(responsibilities, component * MIXTURE_BLOCK_ROWS)
            component_weight = 0.0
            for row in range(row_count):
                component_weight += component_row[row]
            out.component_weights[component] += component_weight
            for table_index in range(len(data.entry_offsets)):
                offsets = get_pointer(data.entry_offsets, table_index * total_row_count + block_start)
                entries = get_pointer(out.counts, data.table_starts[table_index, component])
                for row in range(row_count):
                    entries[max(offsets[row], 0)] += component_row[row] if offsets[row] >= 0 else 0.0
            for gaussian_index in range(data.term_ranges.size):
                parameter_offset = data.regression_starts[gaussian_index, component]
                is_observed = get_pointer(data.is_observed, gaussian_index * total_row_count + block_start)
                term_start = data.term_ranges[gaussian_index].scope_start
                width = data.term_ranges[gaussian_index].scope_stop - data.term_ranges[gaussian_index].scope_start + 1
                for row in range(row_count):
                    term_values[0, row] = is_observed[row]
                for term in range(1, width - 1):
                    values = get_pointer(data.values, data.terms[term_start + term - 1] * total_row_count + block_start)
                    centered_values = get_pointer(term_values, term * MIXTURE_BLOCK_ROWS)
                    center = regressions.centers[parameter_offset + term + 1]
                    for row in range(row_count):
                        centered_values[row] = values[row] - center
                parameters = get_pointer(regressions.parameters, parameter_offset)
                residuals = get_pointer(term_values, (width - 1) * MIXTURE_BLOCK_ROWS)
                _compute_residuals(data, gaussian_index, parameters, block_start, row_count, residuals)
                moment_matrix = get_pointer(out.moment_sums, regressions.moment_offsets[parameter_offset])
                weighted_values = get_pointer(term_values, width * MIXTURE_BLOCK_ROWS)
                for i in range(width):
                    left_values = get_pointer(term_values, i * MIXTURE_BLOCK_ROWS)
                    for row in range(row_count):
                        weighted_values[row] = component_row[row] * is_observed[row] * left_values[row]
                    for j in range(i + 1):
                        right_values = get_pointer(term_values, j * MIXTURE_BLOCK_ROWS)
                        product = 0.0
                        for row in range(row_count):
                            product += weighted_values[row] * right_values[row]
                        moment_matrix[i * width + j] += product
    return log_likelihood


@helper
def _compute_residuals(
    data: MixtureArrays, gaussian_index: int, parameters: Floats, block_start: int, row_count: int, out: Floats
) -> None:
    """Write the residuals of one regression in a block of rows to out: (row_count,).

    parameters: (width,), its intercept, sd and weights.
    """
    term_start = data.term_ranges[gaussian_index].scope_start
    child_term = data.term_ranges[gaussian_index].scope_stop - 1
    intercept = parameters[0]
    values = get_pointer(data.values, data.terms[child_term] * data.weights.size + block_start)
    for row in range(row_count):
        out[row] = values[row] - intercept
    for term in range(term_start, child_term):
        values = get_pointer(data.values, data.terms[term] * data.weights.size + block_start)
        weight = parameters[2 + term - term_start]
        for row in range(row_count):
            out[row] -= weight * values[row]

"""Sufficient statistics of linear Gaussian conditionals.

Each regression accumulates a moment matrix: the weighted outer product of (1, parents - centers, residual). Residuals
are measured from the current parameters, which avoids loss of precision if the relation is nearly deterministic.
"""

from typing import NamedTuple

from sepset_kernels.approximate.factor_graph import GraphArrays
from sepset_kernels.exact.sparse_qr import EquationSystem
from sepset_kernels.jit import Codes, Floats, Indices, get_pointer, helper, kernel, llvm_inline


class RegressionArrays(NamedTuple):
    """The parameters of all regressions, and the layout of their moments. Arrays: (gaussian_parameter_count,)."""

    parameters: Floats
    """The concatenated intercept, sd and weights of each regression."""
    centers: Floats
    """At the index of each weight, a typical value of its parent."""
    moment_offsets: Indices
    """At the index of each intercept, the offset of the moment matrix. Only its lower triangle is filled."""


@kernel
def add_observed_moments(
    graph: GraphArrays,
    value_indices: Indices,
    codes: Codes,
    values: Floats,
    weights: Floats,
    row_start: int,
    row_stop: int,
    regressions: RegressionArrays,
    term_values: Floats,
    moment_sums: Floats,
) -> None:
    """Add the moments of each factor in the rows in which all its variables are observed.

    value_indices: (variable_count,), each variable's row of `values`, or -1. codes: (variable_count, row_count).
    values: (continuous_count, row_count), 0 where missing. weights: (row_count,).
    term_values: (max_width,), scratch space. moment_sums: (moment_count,), the output.
    """
    for factor in graph.factors:
        for row in range(row_start, row_stop):
            parameter_offset = factor.offset
            term_count = 0
            code_bits = 0
            for slot in range(factor.scope_start, factor.scope_stop):
                variable = graph.slot_variables[slot]
                parameter_offset += codes[variable, row] * graph.slot_strides[slot]
                code_bits |= codes[variable, row]
                if value_indices[variable] >= 0:
                    term_count += 1
                    term_values[term_count] = values[value_indices[variable], row]
            if code_bits >= 0:
                _add_outer_product(regressions, parameter_offset, term_values, term_count, weights[row], moment_sums)


@kernel
def add_normal_log_densities(
    system: EquationSystem,
    log_normalizers: Floats,
    values: Floats,
    means: Floats,
    component_indices: Indices,
    out: Floats,
) -> None:
    """Add each equation's log density, with the missing values at their `means`, to its mixture component in `out`.

    log_normalizers: (gaussian_parameter_count,). values: (continuous_count * row_count,). means: (column_count,).
    component_indices: (equation_count,). out: (component_count,).
    """
    for equation_index in range(system.equations.size):
        equation = system.equations[equation_index]
        parameters = get_pointer(system.tables, equation.offset)
        residual = -parameters[0]
        for term_index in range(equation.scope_start, equation.scope_stop):
            term = system.terms[term_index]
            value = values[term.source] if term.source >= 0 else means[term.column]
            is_child = term_index == equation.scope_stop - 1
            residual += value if is_child else -value * parameters[2 + term_index - equation.scope_start]
        out[component_indices[equation_index]] -= (residual / parameters[1]) ** 2 / 2 + log_normalizers[equation.offset]


@kernel
def add_expected_moments(
    system: EquationSystem,
    values: Floats,
    means: Floats,
    covariances: Floats,
    component_indices: Indices,
    component_weights: Floats,
    regressions: RegressionArrays,
    term_values: Floats,
    moment_sums: Floats,
) -> None:
    """Add each equation's expected moments, times the posterior weight of its mixture component.

    values: (continuous_count * row_count,). means: (column_count,). covariances: (nonzero_count,), laid out as R.
    component_indices: (equation_count,). component_weights: (component_count,).
    term_values: (max_width,), scratch space. moment_sums: (moment_count,), the output.
    """
    for equation_index in range(system.equations.size):
        equation = system.equations[equation_index]
        component_weight = component_weights[component_indices[equation_index]]
        term_start = equation.scope_start
        term_count = equation.scope_stop - equation.scope_start
        has_missing = False
        if component_weight == 0:
            continue
        for term_index in range(term_count):
            term = system.terms[term_start + term_index]
            term_values[term_index + 1] = values[term.source] if term.source >= 0 else means[term.column]
            has_missing |= term.source < 0
        _add_outer_product(regressions, equation.offset, term_values, term_count, component_weight, moment_sums)
        moment_matrix = get_pointer(moment_sums, regressions.moment_offsets[equation.offset])
        weights = get_pointer(regressions.parameters, equation.offset + 2)
        # The expected outer product also includes the posterior covariance of the missing values.
        for i in range(term_count if has_missing else 0):
            column = system.terms[term_start + i].column
            residual_covariance = 0.0
            if column < 0:
                continue
            for j in range(term_count):
                if system.terms[term_start + j].column >= 0:
                    covariance_index = _find_entry_index(system, column, system.terms[term_start + j].column)
                    covariance = component_weight * covariances[covariance_index]
                    residual_covariance += covariance if j == term_count - 1 else -covariance * weights[j]
                    if j <= i < term_count - 1:
                        moment_matrix[(i + 1) * (term_count + 1) + j + 1] += covariance
            moment_matrix[term_count * (term_count + 2)] += (
                residual_covariance if i == term_count - 1 else -residual_covariance * weights[i]
            )
            if i < term_count - 1:
                moment_matrix[term_count * (term_count + 1) + i + 1] += residual_covariance


@llvm_inline
def _add_outer_product(
    regressions: RegressionArrays,
    parameter_offset: int,
    term_values: Floats,
    term_count: int,
    weight: float,
    moment_sums: Floats,
) -> None:
    """Add the weighted outer product of one case to its regression's matrix in moment_sums: (moment_count,).

    term_values: (term_count + 1,), with the parents' values and then the child's from index 1 on. It is overwritten.
    """
    parameters = get_pointer(regressions.parameters, parameter_offset)
    centers = get_pointer(regressions.centers, parameter_offset)
    moment_matrix = get_pointer(moment_sums, regressions.moment_offsets[parameter_offset])
    residual = term_values[term_count] - parameters[0]
    term_values[0] = 1.0
    for term_index in range(1, term_count):
        residual -= term_values[term_index] * parameters[term_index + 1]
        term_values[term_index] -= centers[term_index + 1]
    term_values[term_count] = residual
    for i in range(term_count + 1):
        weighted_term = weight * term_values[i]
        matrix_row = get_pointer(moment_matrix, i * (term_count + 1))
        for j in range(i + 1):
            matrix_row[j] += weighted_term * term_values[j]


@helper
def _find_entry_index(system: EquationSystem, first_column: int, second_column: int) -> int:
    """Return the index of a pair of columns among the nonzeros of the system's R, by binary search."""
    search_start = system.row_starts[min(first_column, second_column)]
    search_stop = system.row_starts[min(first_column, second_column) + 1]
    target_column = max(first_column, second_column)
    while system.column_indices[search_start] != target_column:
        midpoint = (search_start + search_stop) // 2
        if system.column_indices[midpoint] <= target_column:
            search_start = midpoint
        else:
            search_stop = midpoint
    return search_start  # type: ignore[no-any-return]

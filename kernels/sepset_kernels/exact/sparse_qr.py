"""Conditioning of linear Gaussian equations, by a row-wise sparse QR factorization with Givens rotations.

Each variable gives an equation, x - weights . parents = intercept + noise. The equations are scaled to unit noise,
their observed terms are moved to the right-hand side, and they are rotated one at a time into an upper triangular
system R x = z + noise, which is the posterior. The residuals give the likelihood of the evidence. The normal equations
are never formed, so standard deviations of any magnitudes can be combined.

An equation with sd 0 is deterministic, and is used as a pivot to eliminate from equations of a lower precision class.
That of an observed variable has a lower class than that of a hidden one. This is the limit of vanishing observation
noise, which gives redundant evidence the same density in any order. An atom is a deterministic equation that the
evidence satisfies with probability mass instead of density.
"""

import math
from typing import NamedTuple

import numpy as np

from sepset_kernels.jit import (
    Bits,
    Floats,
    Indices,
    Records,
    create_record_dtype,
    get_pointer,
    helper,
    kernel,
    llvm_inline,
)
from sepset_kernels.simd import LANE_COUNT, broadcast_scalar, extract_lane, load_vector, select_lanes, store_vector
from sepset_kernels.simd_math import generate_normal_vectors

EQUATION_DTYPE = create_record_dtype(
    scope_start=np.int64,  # its terms are terms[scope_start:scope_stop]; the last is the variable that it defines
    scope_stop=np.int64,
    offset=np.int64,  # of its table, whose rows hold an intercept, an sd and the weights
    width=np.int64,  # the length of a row of its table
)
TERM_DTYPE = create_record_dtype(
    state_count=np.int64,  # of a discrete parent, or 0 for a continuous variable
    source=np.int64,  # its index in a job's codes or in the values, or -1
    column=np.int64,  # in R, or -1
)
JOB_DTYPE = create_record_dtype(
    start_row=np.int64,  # in the values
    row_count=np.int64,  # the number of data rows
    output_start=np.int64,  # the row of the results at which it starts
)
"""Consecutive data rows that have the same missing values and discrete states, and so share one factorization."""

# Covariance modes: which second moments of the targets are computed, and how.
NO_VARIANCES = 0
VARIANCES_BY_SOLVING = 1
COVARIANCE_ROOTS = 2
VARIANCES_BY_RECURSION = 3

# Precision classes of equations.
_NOISY = 0
_OBSERVED_DETERMINISTIC = 1
_HIDDEN_DETERMINISTIC = 2

_DENSE_BLOCK_ROWS = 4  # the rows of R that share a pass over the residuals of a forward substitution
_LOG_SQRT_TAU = math.log(math.tau) / 2
# Tolerances for deterministic equations, relative to the magnitude of their terms.
_SOLUTION_TOLERANCE = 1e-14  # a smaller solution is rounding error, and becomes 0
_CANCELLATION_TOLERANCE = 1e-12  # likewise for a coefficient
_RESIDUAL_TOLERANCE = 1e-9  # a larger residual makes the evidence impossible


class EquationSystem(NamedTuple):
    """Linear Gaussian equations, and the sparsity pattern of their factor R in compressed sparse row form."""

    equations: Records
    """(equation_count,), sorted by their first column."""
    terms: Records
    """(term_count,)"""
    tables: Floats
    """(parameter_count,), the concatenated tables of the equations."""
    row_starts: Indices
    """(column_count + 1,)"""
    column_indices: Indices
    """(entry_count,), ascending in each row, from its diagonal on."""
    column_sources: Indices
    """(column_count,), the index in the values at which each column may be observed, or -1."""
    targets: Indices
    """(target_count,), column indices."""
    covariance_mode: int


class QRWorkspace(NamedTuple):
    """The scratch arrays of one thread."""

    r_entries: Floats
    """(entry_count,)"""
    precision_classes: Indices
    """(column_count,), of the rows of R."""
    right_hand_sides: Floats
    """((column_count + 2) * max_row_count,): those of R, that of the working row, and the magnitudes of its terms."""
    working_row: Floats
    """(column_count,), zeros between uses."""
    covariance_scratch: Floats
    """(LANE_COUNT * column_count,) zeros, or (column_count + entry_count,) for `VARIANCES_BY_RECURSION`."""


class ConditioningResults(NamedTuple):
    """The outputs of `condition_equations`."""

    log_densities: Floats
    """(row_count,), of the observed values, without the atoms."""
    atom_counts: Indices
    """(job_count,)"""
    means: Floats
    """(target_count, row_count)"""
    dispersions: Floats
    """(job_count, target_count) variances, or (job_count, target_count, column_count) roots of the covariance."""


@kernel
def fill_standard_normal(generator_state: Bits, out: Floats) -> None:
    """Fill `out` with standard normal variates.

    generator_state: (GENERATOR_WORD_COUNT,), advanced. out: contiguous, with a multiple of 2 * LANE_COUNT entries.
    """
    for start in range(0, out.size, 2 * LANE_COUNT):
        first_vector, second_vector = generate_normal_vectors(generator_state)
        store_vector(out, start, first_vector)
        store_vector(out, start + LANE_COUNT, second_vector)


@kernel(interpretable=True)
def compute_symbolic_factorization(
    term_starts: Indices,
    leading_columns: Indices,
    barren_count: int,
    max_entry_count: int,
    row_ends: Indices,
    column_indices: Indices,
    scratch: Indices,
) -> bool:
    """Count or list the entries of R along the column elimination tree. Return False if over `max_entry_count`.

    The first `barren_count` rows are never combined with another row, so they cause no fill-in.

    term_starts: (column_count + 1,), the start of each column's terms.
    leading_columns: (term_count,), the first column of each term's equation.
    row_ends: (column_count,), incremented for each entry of a row.
    column_indices: empty, or (entry_count,), written at `row_ends`. scratch: (2 * column_count,).
    """
    column_count = row_ends.size
    last_columns = scratch[:column_count]
    parent_rows = scratch[column_count:]
    remaining_count = max_entry_count
    for column in range(column_count):
        last_columns[column] = -1
        parent_rows[column] = -1
        # The extra first iteration adds the diagonal entry.
        for term_index in range(term_starts[column] - 1, term_starts[column + 1]):
            row = column if term_index < term_starts[column] else leading_columns[term_index]
            while last_columns[row] != column:
                if column_indices.size:
                    column_indices[row_ends[row]] = column
                last_columns[row] = column
                row_ends[row] += 1
                remaining_count -= 1
                if barren_count <= row < column:
                    parent_rows[row] = column if parent_rows[row] < 0 else parent_rows[row]
                    row = parent_rows[row]
        if remaining_count < 0:
            return False
    return True


@kernel(interpretable=True)
def condition_equations(
    system: EquationSystem,
    jobs: Records,
    codes: Indices,
    values: Floats,
    noise: Floats,
    start_step: int,
    stop_step: int,
    workspace: QRWorkspace,
    out: ConditioningResults,
) -> None:
    """Run a range of steps for each job, updating `workspace` and writing `out`, whose `dispersions` must be flat.

    There is a step for each equation, one for the means, and one for the variances of each `LANE_COUNT` targets.

    jobs: (job_count,). codes: (job_count, discrete_parent_count). values: (source_count, row_count), NaN if missing.
    noise: empty, or (column_count, row_count) standard normal variates, which turn the means into posterior draws.
    """
    column_count = system.column_sources.size
    equation_count = system.equations.size
    for job_index in range(jobs.size):
        job = jobs[job_index]
        log_densities = get_pointer(out.log_densities, job.output_start)
        sd_product = 1.0
        if start_step == 0:
            _initialize_factor(system, values, job.start_row, job.row_count, workspace)
            out.atom_counts[job_index] = 0
            for i in range(job.row_count):
                log_densities[i] = 0.0
        log_constant = 0.0
        for step in range(start_step, min(stop_step, equation_count)):
            job_codes = get_pointer(codes, job_index * codes.shape[1])
            sd, leading_column, precision_class = _load_equation(
                system, step, job_codes, values, job.start_row, job.row_count, workspace
            )
            residual_type = _eliminate_working_row(
                system, leading_column, precision_class, job.row_count, workspace, log_densities
            )
            out.atom_counts[job_index] += residual_type < 0
            log_constant -= _LOG_SQRT_TAU * (residual_type > 0)
            sd_product *= sd if sd > 0 else 1.0
            if not 1e-100 < sd_product < 1e100:  # the logarithm is taken only when the product becomes extreme
                log_constant -= math.log(sd_product)
                sd_product = 1.0
        if start_step <= equation_count < stop_step:
            log_constant -= _solve_triangular_system(system, noise, job.start_row, job.row_count, workspace)
            for target in range(system.targets.size):
                solution = get_pointer(workspace.right_hand_sides, system.targets[target] * job.row_count)
                means = get_pointer(out.means, target * out.log_densities.size + job.output_start)
                for i in range(job.row_count):
                    means[i] = solution[i]
        log_constant -= math.log(sd_product)
        for i in range(job.row_count):
            log_densities[i] += log_constant
        dispersion_size = system.targets.size * (column_count if system.covariance_mode == COVARIANCE_ROOTS else 1)
        for step in range(max(start_step - equation_count - 1, 0), stop_step - equation_count - 1):
            dispersions = get_pointer(out.dispersions, job_index * dispersion_size)
            if system.covariance_mode == VARIANCES_BY_RECURSION:
                _run_takahashi_recursion(system, workspace, dispersions)
            else:
                _compute_inverse_rows(system, step * LANE_COUNT, workspace, dispersions)


@helper
def _initialize_factor(
    system: EquationSystem, values: Floats, start_row: int, row_count: int, workspace: QRWorkspace
) -> None:
    """Clear R, and give each observed column the deterministic equation x = value.

    values: (source_count, total_row_count).
    """
    for entry in range(workspace.r_entries.size):
        workspace.r_entries[entry] = 0.0
    for column in range(system.column_sources.size):
        source = system.column_sources[column]
        right_side = get_pointer(workspace.right_hand_sides, column * row_count)
        is_observed = source >= 0 and not math.isnan(values[source, start_row])
        workspace.r_entries[system.row_starts[column]] = is_observed
        workspace.precision_classes[column] = _HIDDEN_DETERMINISTIC * is_observed
        for i in range(row_count):
            right_side[i] = 0.0
        if is_observed:
            observed_values = get_pointer(values, source * values.shape[1] + start_row)
            for i in range(row_count):
                right_side[i] = observed_values[i]


@helper
def _load_equation(
    system: EquationSystem,
    equation_index: int,
    codes: Indices,
    values: Floats,
    start_row: int,
    row_count: int,
    workspace: QRWorkspace,
) -> tuple[float, int, int]:
    """Write an equation to the working row, and return its sd, its first column and its precision class.

    codes: (discrete_parent_count,), which select the row of its table. values: (source_count, total_row_count).
    """
    equation = system.equations[equation_index]
    column_count = system.column_sources.size
    right_side = get_pointer(workspace.right_hand_sides, column_count * row_count)
    magnitudes = get_pointer(workspace.right_hand_sides, (column_count + 1) * row_count)
    table_row = 0
    for term_index in range(equation.scope_start, equation.scope_stop):
        if system.terms[term_index].state_count:
            table_row = table_row * system.terms[term_index].state_count + codes[system.terms[term_index].source]
    parameters = get_pointer(system.tables, equation.offset + table_row * equation.width)
    intercept = parameters[0]
    sd = parameters[1]
    weight_index = 2
    scale = 1 / sd if sd > 0 else 1.0
    for i in range(row_count):
        right_side[i] = intercept
        magnitudes[i] = abs(intercept)
    leading_column = column_count
    for term_index in range(equation.scope_start, equation.scope_stop):
        term = system.terms[term_index]
        if term.state_count:
            continue
        coefficient = 1.0 if term_index == equation.scope_stop - 1 else -parameters[weight_index]
        weight_index += 1
        if term.source < 0 or math.isnan(values[term.source, start_row]):
            workspace.working_row[term.column] += coefficient * scale
            leading_column = min(leading_column, term.column)
            continue
        observed_values = get_pointer(values, term.source * values.shape[1] + start_row)
        for i in range(row_count):
            right_side[i] -= coefficient * observed_values[i]
        for i in range(row_count if sd == 0 else 0):
            magnitudes[i] += abs(coefficient * observed_values[i])
    for i in range(row_count):
        right_side[i] *= scale
    child_source = system.terms[equation.scope_stop - 1].source
    is_hidden = child_source < 0 or math.isnan(values[child_source, start_row])
    deterministic_class = _HIDDEN_DETERMINISTIC if is_hidden else _OBSERVED_DETERMINISTIC
    return sd, leading_column, _NOISY if sd > 0 else deterministic_class


@helper
def _eliminate_working_row(
    system: EquationSystem,
    column: int,
    precision_class: int,
    row_count: int,
    workspace: QRWorkspace,
    log_densities: Floats,
) -> int:
    """Eliminate the working row against R from `column` on, and return the type of its residual.

    The type is 0 if the row became a row of R, 1 if a noisy residual remains, and -1 if a deterministic one remains.
    At each column, the pair (row of R, working row) is multiplied by the matrix [[a, b], [c, d]].

    log_densities: (row_count,), to which the residual's term is added.
    """
    column_count = system.column_sources.size
    working_row = workspace.working_row
    r_entries = workspace.r_entries
    right_side = get_pointer(workspace.right_hand_sides, column_count * row_count)
    magnitudes = get_pointer(workspace.right_hand_sides, (column_count + 1) * row_count)
    while column < column_count:
        start = system.row_starts[column]
        stop = system.row_starts[column + 1]
        r_right_side = get_pointer(workspace.right_hand_sides, column * row_count)
        coefficient = working_row[column]
        pivot = r_entries[start]
        if coefficient == 0 or workspace.precision_classes[column] > precision_class:  # Gaussian elimination
            a = d = 1.0
            b = 0.0
            c = -coefficient / pivot if coefficient else 0.0
        elif pivot == 0 or workspace.precision_classes[column] < precision_class:  # the same, with the rows swapped
            a = 0.0
            b = c = 1.0
            d = -pivot / coefficient
            workspace.precision_classes[column], precision_class = precision_class, workspace.precision_classes[column]
        else:  # a Givens rotation
            norm = math.sqrt(coefficient * coefficient + pivot * pivot)
            norm = norm if 1e-140 < norm < 1e140 else math.hypot(coefficient, pivot)  # hypot is slow, but safe
            a = d = pivot / norm
            b = coefficient / norm
            c = -coefficient / norm
        r_entries[start] = a * pivot + b * coefficient
        working_row[column] = 0.0
        is_long_noisy_row = not precision_class and stop - start > 2 * LANE_COUNT
        if is_long_noisy_row and system.column_indices[stop - 1] - column == stop - 1 - start:
            r_row = get_pointer(r_entries, start + 1)
            _transform_rows(a, b, c, d, r_row, get_pointer(working_row, column + 1), stop - 1 - start)
            column += 1  # the row's columns are contiguous, so the next row of R is its parent
        else:
            column = column_count
            tolerance = _CANCELLATION_TOLERANCE if precision_class else 0.0
            for entry in range(stop - 1, start, -1):
                entry_column = system.column_indices[entry]
                r_value = r_entries[entry]
                working_value = working_row[entry_column]
                new_r_value = a * r_value + b * working_value
                new_working_value = c * r_value + d * working_value
                is_nonzero = abs(new_working_value) > tolerance * abs(d * working_value)
                r_entries[entry] = new_r_value * (abs(new_r_value) > tolerance * abs(a * r_value))
                working_row[entry_column] = new_working_value * is_nonzero
                column = entry_column if is_nonzero else column
        for i in range(row_count if precision_class else 0):
            magnitudes[i] = abs(d) * magnitudes[i] + abs(c * r_right_side[i])
        _transform_rows(a, b, c, d, r_right_side, right_side, row_count)
        if pivot == 0 and coefficient != 0:
            return 0
    for i in range(row_count if precision_class else 0):
        is_satisfied = abs(right_side[i]) <= _RESIDUAL_TOLERANCE * magnitudes[i]
        log_densities[i] = log_densities[i] if is_satisfied else -math.inf
    for i in range(0 if precision_class else row_count):
        log_densities[i] -= right_side[i] * right_side[i] / 2
    return -1 if precision_class else 1


@llvm_inline
def _transform_rows(a: float, b: float, c: float, d: float, upper_row: Floats, lower_row: Floats, size: int) -> None:
    """Multiply two rows of shape (size,) by the matrix [[a, b], [c, d]], in place."""
    for i in range(size):
        upper_value = upper_row[i]
        lower_value = lower_row[i]
        upper_row[i] = a * upper_value + b * lower_value
        lower_row[i] = c * upper_value + d * lower_value


@helper
def _solve_triangular_system(
    system: EquationSystem, noise: Floats, start_row: int, row_count: int, workspace: QRWorkspace
) -> float:
    """Replace the right-hand sides by the means, by back substitution, and return the log determinant of R.

    noise: empty, or (column_count, total_row_count), which is added to the right-hand sides of the noisy rows.
    """
    log_determinant = 0.0
    diagonal_product = 1.0
    magnitudes = get_pointer(workspace.right_hand_sides, (system.column_sources.size + 1) * row_count)
    for i in range(row_count):
        magnitudes[i] = 0.0
    for column in range(system.column_sources.size - 1, -1, -1):
        start = system.row_starts[column]
        right_side = get_pointer(workspace.right_hand_sides, column * row_count)
        deterministic_count = row_count if workspace.precision_classes[column] else 0
        if noise.size and not workspace.precision_classes[column]:
            column_noise = get_pointer(noise, column * noise.shape[1] + start_row)
            for i in range(row_count):
                right_side[i] += column_noise[i]
        for entry in range(start + 1, system.row_starts[column + 1] if system.targets.size else 0):
            coefficient = workspace.r_entries[entry]
            solution = get_pointer(workspace.right_hand_sides, system.column_indices[entry] * row_count)
            for i in range(row_count):
                right_side[i] -= coefficient * solution[i]
            for i in range(deterministic_count):
                magnitudes[i] += abs(coefficient * solution[i])
        for i in range(deterministic_count):  # terms that cancel give exactly 0
            right_side[i] *= abs(right_side[i]) > _SOLUTION_TOLERANCE * magnitudes[i]
            magnitudes[i] = 0.0
        scale = 1 / workspace.r_entries[start]
        diagonal_product *= abs(workspace.r_entries[start])
        for i in range(row_count):
            right_side[i] *= scale
        if not 1e-100 < diagonal_product < 1e100:
            log_determinant += math.log(diagonal_product)
            diagonal_product = 1.0
    return log_determinant + math.log(diagonal_product)


@helper
def _compute_inverse_rows(system: EquationSystem, first_target: int, workspace: QRWorkspace, out: Floats) -> None:
    """Compute the rows of the inverse of R for `LANE_COUNT` targets, by forward substitution.

    Such a row expresses its target in terms of the independent noises, so its sum of squares is the variance. The
    working row flags the columns that are still pending.

    out: (target_count,) variances, or (target_count * column_count,) covariance roots, written for these targets.
    """
    column_count = system.column_sources.size
    lane_count = min(LANE_COUNT, system.targets.size - first_target)
    residuals = workspace.covariance_scratch
    variances = broadcast_scalar(0.0)
    leading_column = column_count
    for lane in range(lane_count):
        column = system.targets[first_target + lane]
        residuals[column * LANE_COUNT + lane] = 1.0
        workspace.working_row[column] = 1.0
        leading_column = min(leading_column, column)
    dense_start = _find_dense_start(system.row_starts)
    for column in range(min(leading_column, dense_start), column_count):
        is_dense = column >= dense_start
        if workspace.working_row[column] == 0 and not is_dense:
            continue
        start = system.row_starts[column]
        coefficients = load_vector(residuals, column * LANE_COUNT) / workspace.r_entries[start]
        coefficients = select_lanes(coefficients * coefficients > 0.0, coefficients, 0.0)  # subnormals are slow
        workspace.working_row[column] = 0.0
        # A dense row updates only its own block here, and keeps its coefficients for `_substitute_dense_block`.
        later_block_row_count = (column_count - 1 - column) % _DENSE_BLOCK_ROWS
        stop = start + 1 + later_block_row_count if is_dense else system.row_starts[column + 1]
        store_vector(residuals, column * LANE_COUNT, coefficients if is_dense else broadcast_scalar(0.0))
        for entry in range(start + 1, stop):
            entry_column = system.column_indices[entry]
            residual = load_vector(residuals, entry_column * LANE_COUNT) - coefficients * workspace.r_entries[entry]
            store_vector(residuals, entry_column * LANE_COUNT, residual)
            workspace.working_row[entry_column] = 1.0
        if is_dense and not later_block_row_count:
            _substitute_dense_block(system.row_starts, workspace.r_entries, column + 1, residuals)
        if not workspace.precision_classes[column]:
            variances += coefficients * coefficients
            for lane in range(lane_count if system.covariance_mode == COVARIANCE_ROOTS else 0):
                out[(first_target + lane) * column_count + column] = extract_lane(coefficients, lane)
    for lane in range(lane_count if system.covariance_mode == VARIANCES_BY_SOLVING else 0):
        out[first_target + lane] = extract_lane(variances, lane)


@llvm_inline
def _find_dense_start(row_starts: Indices) -> int:
    """Return the first row of the trailing blocks of `_DENSE_BLOCK_ROWS` rows that have an entry in every later column.

    row_starts: (column_count + 1,).
    """
    column_count = row_starts.size - 1
    row_count = 0
    while row_count < column_count:
        row = column_count - 1 - row_count
        if row_starts[row + 1] - row_starts[row] <= row_count:
            break
        row_count += 1
    return column_count - row_count // _DENSE_BLOCK_ROWS * _DENSE_BLOCK_ROWS


@llvm_inline
def _substitute_dense_block(row_starts: Indices, r_entries: Floats, block_stop: int, residuals: Floats) -> None:
    """Subtract the four dense rows before `block_stop` from the later residuals, and clear their own, the multipliers.

    residuals: (column_count, LANE_COUNT).
    """
    first_row = block_stop - _DENSE_BLOCK_ROWS
    later_column_count = row_starts.size - 1 - block_stop
    multipliers_0 = load_vector(residuals, first_row * LANE_COUNT)
    multipliers_1 = load_vector(residuals, (first_row + 1) * LANE_COUNT)
    multipliers_2 = load_vector(residuals, (first_row + 2) * LANE_COUNT)
    multipliers_3 = load_vector(residuals, (first_row + 3) * LANE_COUNT)
    row_0 = get_pointer(r_entries, row_starts[first_row + 1] - later_column_count)
    row_1 = get_pointer(r_entries, row_starts[first_row + 2] - later_column_count)
    row_2 = get_pointer(r_entries, row_starts[first_row + 3] - later_column_count)
    row_3 = get_pointer(r_entries, row_starts[first_row + 4] - later_column_count)
    for i in range(later_column_count):
        offset = (block_stop + i) * LANE_COUNT
        residual = load_vector(residuals, offset) - multipliers_0 * row_0[i] - multipliers_1 * row_1[i]
        store_vector(residuals, offset, residual - multipliers_2 * row_2[i] - multipliers_3 * row_3[i])
    for row in range(first_row, block_stop):
        store_vector(residuals, row * LANE_COUNT, 0.0)


@helper
def _run_takahashi_recursion(system: EquationSystem, workspace: QRWorkspace, out: Floats) -> None:
    """Compute the covariance on the sparsity pattern of R, from the last row up, by Takahashi's recursion.

    The covariances are left in `workspace.covariance_scratch[column_count:]`. out: (target_count,) variances, written.
    """
    row_starts = system.row_starts
    column_indices = system.column_indices
    weights = workspace.working_row
    row_covariances = workspace.covariance_scratch
    covariances = get_pointer(workspace.covariance_scratch, system.column_sources.size)
    for column in range(system.column_sources.size - 1, -1, -1):
        start = row_starts[column]
        off_diagonal_entries = range(row_starts[column] + 1, row_starts[column + 1])
        for entry in off_diagonal_entries:
            weights[column_indices[entry]] = -workspace.r_entries[entry] / workspace.r_entries[start]
            row_covariances[column_indices[entry]] = 0.0
        for entry in off_diagonal_entries:
            entry_column = column_indices[entry]
            weight = weights[entry_column]
            total = covariances[row_starts[entry_column]] * weight
            for inner_entry in range(row_starts[entry_column] + 1, row_starts[entry_column + 1]):
                row_covariances[column_indices[inner_entry]] += covariances[inner_entry] * weight
                total += covariances[inner_entry] * weights[column_indices[inner_entry]]
            row_covariances[entry_column] += total
        conditional_sd = 0.0 if workspace.precision_classes[column] else 1 / workspace.r_entries[start]
        variance = conditional_sd * conditional_sd
        for entry in off_diagonal_entries:
            entry_column = column_indices[entry]
            covariances[entry] = row_covariances[entry_column]
            variance += row_covariances[entry_column] * weights[entry_column]
            weights[entry_column] = 0.0
        covariances[start] = max(variance, 0.0)
    for target in range(system.targets.size):
        out[target] = covariances[row_starts[system.targets[target]]]

"""The log-likelihood and gradient of multinomial logistic regression.

The numeric columns are stored as `tiles`, of shape (tile_count, column_count, TILE_ROWS). A tile stays in the cache
from the computation of its scores to that of its gradient, so one evaluation reads the data once.
"""

from sepset_kernels.jit import Codes, Floats, Indices, get_pointer, kernel
from sepset_kernels.simd import LANE_COUNT, broadcast_scalar, load_vector, select_lanes, store_vector
from sepset_kernels.simd_math import normalize_log_columns, reduce_sum, select_max

TILE_ROWS = 4 * LANE_COUNT
"""Four SIMD vectors, which give four independent chains of additions."""


@kernel
def fill_tiles(
    values: Floats, start_column: int, scales: Floats, row_weights: Floats, tiles: Floats, square_sums: Floats
) -> None:
    """Write a batch of columns, times their `scales`, to `tiles`, and their weighted sums of squares to `square_sums`.

    values: (batch_size, row_count), the columns from `start_column` on. scales, square_sums: (column_count,).
    row_weights: (row_count,). tiles: (tile_count, column_count, TILE_ROWS).
    """
    row_count = values.shape[1]
    for column in range(start_column, start_column + len(values)):
        column_values = get_pointer(values, (column - start_column) * row_count)
        scale = scales[column]
        square_sum = 0.0
        for tile_index in range(len(tiles)):
            out = get_pointer(tiles, (tile_index * tiles.shape[1] + column) * TILE_ROWS)
            start_row = tile_index * TILE_ROWS
            if start_row + TILE_ROWS <= row_count:
                for row in range(0, TILE_ROWS, LANE_COUNT):
                    store_vector(out, row, load_vector(column_values, start_row + row) * scale)
            else:
                for row in range(TILE_ROWS):
                    out[row] = column_values[start_row + row] * scale if start_row + row < row_count else 0.0
        for row in range(row_count):
            square_sum += row_weights[row] * (column_values[row] * scale) ** 2
        square_sums[column] = square_sum


@kernel
def add_softmax_gradient(
    tiles: Floats,
    coefficients: Floats,
    class_codes: Codes,
    row_weights: Floats,
    scores: Floats,
    row_variances: Floats,
    lane_gradients: Floats,
) -> float:
    """Add the gradient of the tiles to `lane_gradients`, and return their weighted log-likelihood.

    tiles: (tile_count, column_count, TILE_ROWS).
    coefficients: (1 + column_count, free_class_count), the bias and the slopes of the last classes.
    class_codes, row_weights: (tile_count * TILE_ROWS,).
    scores: (class_count, tile_count * TILE_ROWS). It holds the scores of the sparse terms, and is overwritten with the
    derivatives of the log-likelihood with respect to the scores.
    row_variances: (tile_count * TILE_ROWS,) gets the sum over the free classes of weight * p * (1 - p).
    lane_gradients: (free_class_count, 1 + column_count, LANE_COUNT), to be summed over the last axis.
    """
    log_likelihood = 0.0
    term_count, free_class_count = coefficients.shape
    class_count = len(scores)
    first_free_class = class_count - free_class_count
    row_count = row_weights.size
    for tile_index in range(len(tiles)):
        start_row = tile_index * TILE_ROWS
        tile = get_pointer(tiles, tile_index * (term_count - 1) * TILE_ROWS)

        # Compute the linear scores.
        for class_index in range(free_class_count):
            tile_scores = get_pointer(scores, (first_free_class + class_index) * row_count + start_row)
            bias = broadcast_scalar(coefficients[0, class_index])
            scores_0 = bias + load_vector(tile_scores, 0)
            scores_1 = bias + load_vector(tile_scores, LANE_COUNT)
            scores_2 = bias + load_vector(tile_scores, 2 * LANE_COUNT)
            scores_3 = bias + load_vector(tile_scores, 3 * LANE_COUNT)
            for column in range(term_count - 1):
                offset = column * TILE_ROWS
                coefficient = broadcast_scalar(coefficients[column + 1, class_index])
                scores_0 = scores_0 + coefficient * load_vector(tile, offset)
                scores_1 = scores_1 + coefficient * load_vector(tile, offset + LANE_COUNT)
                scores_2 = scores_2 + coefficient * load_vector(tile, offset + 2 * LANE_COUNT)
                scores_3 = scores_3 + coefficient * load_vector(tile, offset + 3 * LANE_COUNT)
            store_vector(tile_scores, 0, scores_0)
            store_vector(tile_scores, LANE_COUNT, scores_1)
            store_vector(tile_scores, 2 * LANE_COUNT, scores_2)
            store_vector(tile_scores, 3 * LANE_COUNT, scores_3)

        # Replace them by the residuals: weight * (indicator of the true class - probability).
        for row in range(start_row, start_row + TILE_ROWS, LANE_COUNT):
            weights = load_vector(row_weights, row)
            true_classes = load_vector(class_codes, row)
            true_scores = broadcast_scalar(0.0)
            for class_index in range(class_count):
                class_scores = load_vector(scores, class_index * row_count + row)
                true_scores = select_lanes(true_classes == class_index, class_scores, true_scores)
            log_normalizers = normalize_log_columns(get_pointer(scores, row), class_count, row_count, 0.0 - weights)
            log_likelihood += reduce_sum(weights * (true_scores - log_normalizers))
            inverse_weights = select_lanes(weights > 0.0, 1.0 / weights, 0.0)
            variances = broadcast_scalar(0.0)
            for class_index in range(class_count):
                offset = class_index * row_count + row
                class_residuals = load_vector(scores, offset) + select_lanes(true_classes == class_index, weights, 0.0)
                store_vector(scores, offset, class_residuals)
                if class_index >= first_free_class:
                    magnitudes = select_max(class_residuals, 0.0 - class_residuals)
                    variances += magnitudes * (1.0 - magnitudes * inverse_weights)
            store_vector(row_variances, row, select_lanes(variances > 0.0, variances, 0.0))

        # Multiply the residuals by the terms.
        for class_index in range(free_class_count):
            residuals = get_pointer(scores, (first_free_class + class_index) * row_count + start_row)
            out = get_pointer(lane_gradients, class_index * term_count * LANE_COUNT)
            residuals_0 = load_vector(residuals, 0)
            residuals_1 = load_vector(residuals, LANE_COUNT)
            residuals_2 = load_vector(residuals, 2 * LANE_COUNT)
            residuals_3 = load_vector(residuals, 3 * LANE_COUNT)
            store_vector(out, 0, load_vector(out, 0) + ((residuals_0 + residuals_1) + (residuals_2 + residuals_3)))
            for column in range(term_count - 1):
                offset = column * TILE_ROWS
                products_0 = residuals_0 * load_vector(tile, offset)
                products_1 = residuals_1 * load_vector(tile, offset + LANE_COUNT)
                first_half_sum = products_0 + products_1
                products_2 = residuals_2 * load_vector(tile, offset + 2 * LANE_COUNT)
                products_3 = residuals_3 * load_vector(tile, offset + 3 * LANE_COUNT)
                product_sum = first_half_sum + (products_2 + products_3)
                gradient_offset = (column + 1) * LANE_COUNT
                store_vector(out, gradient_offset, load_vector(out, gradient_offset) + product_sum)
    return log_likelihood


@kernel
def multiply_sparse_terms(
    sparse_starts: Indices,
    sparse_columns: Indices,
    sparse_values: Floats,
    is_transposed: bool,
    term_values: Floats,
    row_values: Floats,
) -> None:
    """Write the product of the sparse terms and `term_values` to `row_values`, or add the transposed product.

    sparse_starts: (row_count + 1,), and sparse_columns, sparse_values: (entry_count,), the terms in CSR form.
    term_values: (class_count, sparse_term_count). row_values: (class_count, at least row_count).
    """
    class_count = len(row_values)
    for row in range(sparse_starts.size - 1):
        entry_count = sparse_starts[row + 1] - sparse_starts[row]
        columns = get_pointer(sparse_columns, sparse_starts[row])
        values = get_pointer(sparse_values, sparse_starts[row])
        for class_index in range(class_count):
            class_values = get_pointer(term_values, class_index * term_values.shape[1])
            if is_transposed:
                row_value = row_values[class_index, row]
                for entry in range(entry_count):
                    class_values[columns[entry]] += values[entry] * row_value
            else:
                total = 0.0
                for entry in range(entry_count):
                    total += values[entry] * class_values[columns[entry]]
                row_values[class_index, row] = total


@kernel
def gather_terms(
    tiles: Floats,
    sparse_starts: Indices,
    sparse_columns: Indices,
    sparse_values: Floats,
    output_columns: Indices,
    row_indices: Indices,
    row_scales: Floats,
    out: Floats,
) -> None:
    """Write a submatrix of the design matrix, times `row_scales`, to `out`.

    The terms of the design matrix are the constant 1, the columns of `tiles`, and the sparse terms.

    tiles: (tile_count, column_count, TILE_ROWS).
    sparse_starts: (row_count + 1,), and sparse_columns, sparse_values: (entry_count,), the sparse terms in CSR form.
    output_columns: (term_count,), each term's column in `out`, or -1 to skip it.
    row_indices, row_scales: (batch_size,). out: (batch_size, selected term count), initially zero.
    """
    column_count = tiles.shape[1]
    for output_row in range(row_indices.size):
        row = row_indices[output_row]
        scale = row_scales[output_row]
        output_values = get_pointer(out, output_row * out.shape[1])
        tile_offset = row // TILE_ROWS * column_count * TILE_ROWS + row % TILE_ROWS if column_count else 0
        row_values = get_pointer(tiles, tile_offset)
        if output_columns[0] >= 0:
            output_values[output_columns[0]] = scale
        for column in range(column_count):
            if output_columns[1 + column] >= 0:
                output_values[output_columns[1 + column]] = scale * row_values[column * TILE_ROWS]
        for entry_index in range(sparse_starts[row], sparse_starts[row + 1]):
            output_column = output_columns[1 + column_count + sparse_columns[entry_index]]
            if output_column >= 0:
                output_values[output_column] = scale * sparse_values[entry_index]

"""The symbolic analysis for the sparse QR factorization of linear Gaussian equations."""

import numpy as np

from sepset.utils.typing import Indices
from sepset_kernels.exact.sparse_qr import compute_symbolic_factorization


def find_fill_reducing_order(equation_count: int, equation_indices: Indices, unknown_indices: Indices) -> Indices:
    """Return a COLAMD order of the unknowns, which reduces the fill-in of the triangular factor.

    Parameters
    ----------
    equation_count : int
        The number of equations. Equation `i` defines unknown `i`.
    equation_indices, unknown_indices : ndarray of shape (term_count,)
        The rows and columns of the off-diagonal terms.

    Returns
    -------
    ndarray of shape (equation_count,)
        The indices of the unknowns, in elimination order.
    """
    from scipy.sparse import csc_array
    from scipy.sparse.linalg import spilu

    rows = np.append(np.arange(equation_count), equation_indices).astype(np.int32)
    columns = np.append(np.arange(equation_count), unknown_indices).astype(np.int32)
    # SciPy exposes COLAMD only as part of a factorization. An incomplete one that drops all these terms is cheap.
    matrix = csc_array((np.where(rows == columns, 1, 1e-9), (rows, columns)))
    return np.argsort(spilu(matrix, drop_tol=0.5, fill_factor=1, permc_spec="COLAMD").perm_c)


def compute_sparsity_pattern(
    term_columns: Indices, leading_columns: Indices, column_count: int, barren_count: int, max_entry_count: float
) -> tuple[Indices, Indices] | None:
    """Return the sparsity pattern of the triangular factor R, in compressed sparse row form.

    Parameters
    ----------
    term_columns : ndarray of shape (term_count,)
        The column of each term of the equations, or -1 for a term that is not an unknown.
    leading_columns : ndarray of shape (term_count,)
        The first column of each term's equation.
    column_count : int
        The number of unknowns.
    barren_count : int
        The number of leading rows that are never combined with another row, and so cause no fill-in.
    max_entry_count : float
        The limit on the number of entries of R.

    Returns
    -------
    tuple of ndarray, or None
        The row starts and the column indices, or None if R has more than `max_entry_count` entries.
    """
    order = np.argsort(term_columns, kind="stable")
    term_starts = np.searchsorted(term_columns, np.arange(column_count + 1), sorter=order)
    pattern_arguments = (term_starts, leading_columns[order], barren_count, int(max_entry_count))
    row_lengths = np.zeros(column_count, np.int64)
    scratch = np.empty(2 * column_count, np.int64)
    if not compute_symbolic_factorization(*pattern_arguments, row_lengths, np.empty(0, np.int64), scratch):
        return None
    row_starts = np.append(0, row_lengths.cumsum())
    column_indices = np.empty(row_starts[-1], np.int64)
    compute_symbolic_factorization(*pattern_arguments, row_starts[:-1].copy(), column_indices, scratch)
    return row_starts, column_indices

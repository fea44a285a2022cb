"""Initial spectra for blind unmixing: the vertices of the simplex of pixels with the largest volume, as in N-FINDR."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sepset.errors import EvidenceError
from sepset.utils.typing import Floats, Indices
from sepset.vision.unmixing.validation import CubeReader, PatchWindow

_EXCHANGE_PASSES = 4
_MIN_RELATIVE_PURITY = 0.8  # of the pixels that are averaged into an endmember
_MAX_VALIDATION_PIXELS = 2000
_RELATIVE_TOLERANCE = 1e-13  # below this fraction, an eigenvalue or a norm is treated as zero


class InitialEndmembers(NamedTuple):
    """The initial spectra, and where their vertices were found."""

    spectra: Floats
    """(material_count, band_count)."""
    patch_indices: Indices
    """(material_count,): the patch that contains each vertex."""


def find_endmembers(cube: CubeReader, windows: Sequence[PatchWindow], material_count: int) -> InitialEndmembers:
    """Search both the raw and the normalized pixels, and return the endmembers with the smaller residual.

    Distances are misleading where the brightness varies, and angles where pixels are dark.
    """
    axes = _compute_principal_axes(cube, windows, material_count)
    patch_points = [cube.read_patch(window) @ axes for window in windows]
    points = np.concatenate(patch_points)
    patch_indices = np.repeat(np.arange(len(patch_points)), list(map(len, patch_points)))
    norms = np.linalg.norm(points, axis=1, keepdims=True)
    embeddings = [points / norms.mean(), points / np.maximum(norms, _RELATIVE_TOLERANCE * norms.mean())]
    candidates = [_estimate_endmembers(points, embedding) for embedding in embeddings]
    spectra, vertex_indices = min(candidates, key=lambda candidate: _compute_residual(candidate[0], points))
    return InitialEndmembers(spectra @ axes.T, patch_indices[vertex_indices])


def _compute_principal_axes(cube: CubeReader, windows: Sequence[PatchWindow], material_count: int) -> Floats:
    """Return the leading eigenvectors of the pixels' uncentered second moments, as columns."""
    eigenvalues, eigenvectors = np.linalg.eigh(sum(pixels.T @ pixels for pixels in map(cube.read_patch, windows)))
    rank = np.count_nonzero(eigenvalues > _RELATIVE_TOLERANCE * eigenvalues[-1])
    if rank < material_count:
        raise EvidenceError(
            f"The cube's pixels span only {rank} dimensions, so {material_count} materials cannot be identified. "
            "Request fewer, or pass a library of spectra."
        )
    return np.asarray(eigenvectors[:, -material_count:])


def _estimate_endmembers(points: Floats, embedding: Floats) -> tuple[Floats, Indices]:
    """Return the mean of the points near each vertex in `embedding`, which reduces noise, and the vertex indices."""
    deviations = embedding - embedding.mean(axis=0)
    reduced_points = deviations @ np.linalg.eigh(deviations.T @ deviations)[1][:, 1:]
    homogeneous_points = np.column_stack([reduced_points, np.ones(len(reduced_points))])
    vertex_indices = _find_largest_simplex(homogeneous_points)
    barycentric_coordinates = homogeneous_points @ np.linalg.pinv(homogeneous_points[vertex_indices])
    is_near_vertex = barycentric_coordinates >= _MIN_RELATIVE_PURITY * barycentric_coordinates.max(axis=0)
    return is_near_vertex.T @ points / is_near_vertex.sum(axis=0)[:, None], vertex_indices


def _find_largest_simplex(points: Floats) -> Indices:
    """Select vertices by successive orthogonal projection, and then exchange them to increase the volume."""
    vertex_indices = np.zeros(points.shape[1], np.int64)
    residuals = points.copy()
    for vertex in range(vertex_indices.size):
        point_index = np.square(residuals).sum(axis=1).argmax()
        vertex_indices[vertex] = point_index
        residuals -= residuals @ np.linalg.pinv(residuals[point_index, None]) * residuals[point_index]
    for _ in range(_EXCHANGE_PASSES):
        for vertex in range(vertex_indices.size):
            vertex_indices[vertex] = np.abs(points @ np.linalg.pinv(points[vertex_indices])[:, vertex]).argmax()
    return vertex_indices


def _compute_residual(spectra: Floats, points: Floats) -> float:
    """Return the sum of squared residuals of non-negative least squares on a sample of `points`."""
    from scipy.optimize import nnls

    stride = len(points) // _MAX_VALIDATION_PIXELS + 1
    return float(sum(nnls(spectra.T, point)[1] ** 2 for point in points[::stride]))

"""Validation of cubes and spectral libraries, detection of missing data, and access to a cube by patches."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sepset.errors import EvidenceError, InvalidArgument, ModelError, SepsetError
from sepset.runtime.options import validate_integer
from sepset.utils.numerics import MAX_GAUSSIAN_MAGNITUDE
from sepset.utils.typing import Flags, Floats, Indices
from sepset.vision.validation import as_real_array

type PatchWindow = tuple[slice, slice]
"""The rows and the columns of a patch."""
_MAX_PATCH_PIXELS = 1024  # all draws of a patch are in memory at once
_MIN_SPECTRAL_ANGLE_RADIANS = 1e-6  # closer spectra are duplicates
_MIN_PIXELS_FOR_FILL_BAND = 16  # with fewer pixels, a constant band may be real data


class CubeReader:
    """Reads patches of a cube without copying all of it, and records which pixels and bands have data."""

    def __init__(self, cube: ArrayLike) -> None:
        self._array = _as_maskable_array(cube, "cube", EvidenceError)
        if self._array.ndim != 3:
            raise EvidenceError(
                f"The cube must have the shape (rows, columns, bands), but has {self._array.shape}. "
                "For a list of pixels, pass pixels[:, None] and patch=1."
            )
        self.shape: tuple[int, ...] = self._array.shape
        self.band_mask = self._select_bands()
        """(bands,): whether each band is used."""
        self.has_data = np.array([self._find_complete_pixels(row) for row in range(self.shape[0])])
        """(rows, columns): whether each pixel is used."""
        if not self.has_data.any():
            raise EvidenceError("The cube has no pixel with data: each has a NaN, or is zero in all bands.")
        if self.band_mask.sum() < 2:
            raise EvidenceError(
                f"Unmixing needs two bands or more, but the cube of shape {self.shape} has data in one."
            )

    def list_windows(self, patch_shape: tuple[int, int]) -> list[PatchWindow]:
        """Return the patches that have data."""
        return [window for window in iterate_windows(self.shape[:2], patch_shape) if self.has_data[window].any()]

    def read_patch(self, window: PatchWindow) -> Floats:
        """Return the used pixels and bands of a patch, with the shape (pixel_count, band_count)."""
        return np.ascontiguousarray(_to_floats(self._array[window])[self.has_data[window]][:, self.band_mask])

    def get_pixel_indices(self, windows: Sequence[PatchWindow]) -> tuple[Indices, ...]:
        """Return the row indices and the column indices of the used pixels in `windows`."""
        coordinates = [
            np.argwhere(self.has_data[rows, columns]) + np.array([rows.start, columns.start])
            for rows, columns in windows
        ]
        return tuple(np.concatenate(coordinates).T)

    def _select_bands(self) -> Flags:
        """Return which bands to use, excluding those with only a fill value or with too many missing values."""
        extrema = np.full((2, self.shape[2]), np.nan)
        missing_counts = np.zeros(self.shape[2], np.int64)
        pixel_count = 0
        for values in self._iterate_data_rows():
            candidates = np.concatenate([extrema, values])
            extrema = np.array([np.fmin.reduce(candidates), np.fmax.reduce(candidates)])
            pixel_count += len(values)
            missing_counts += np.isnan(values).sum(axis=0)
        band_mask = ~_is_fill(extrema.T) if pixel_count >= _MIN_PIXELS_FOR_FILL_BAND else ~np.isnan(extrema[0])
        if missing_counts[band_mask].any():
            band_order = np.flatnonzero(band_mask)[missing_counts[band_mask].argsort(kind="stable")]
            band_count = self._choose_band_count(band_order, pixel_count)
            band_mask[band_order[band_count:]] = False
        return np.asarray(band_mask)

    def _choose_band_count(self, band_order: Indices, pixel_count: int) -> int:
        """Return how many leading bands of `band_order` to use.

        It is all of them if most pixels are then complete. Otherwise it maximizes the values in complete pixels.
        """
        complete_counts = np.zeros(band_order.size, np.int64)
        for values in self._iterate_data_rows():
            complete_counts += np.logical_and.accumulate(~np.isnan(values[:, band_order]), 1).sum(axis=0)
        if 2 * complete_counts[-1] > pixel_count:
            return band_order.size
        band_counts = np.arange(1, band_order.size + 1)
        value_counts = np.where(band_counts >= min(2, band_order.size), band_counts * complete_counts, -1)
        return int(band_counts[value_counts.argmax()])

    def _iterate_data_rows(self) -> Iterator[Floats]:
        """Yield, for each row, the pixels that do not consist of a fill value."""
        for row in range(self.shape[0]):
            values = self._read_row(row)
            yield values[~_is_fill(values)]

    def _read_row(self, row: int) -> Floats:
        values = _to_floats(self._array[row])
        is_too_large = np.abs(values) > MAX_GAUSSIAN_MAGNITUDE
        if is_too_large.any():
            column, band = np.argwhere(is_too_large)[0]
            raise EvidenceError(
                f"The cube has {values[column, band]} in row {row}, column {column}, band {band}. "
                "Mark missing values with NaN."
            )
        return values

    def _find_complete_pixels(self, row: int) -> Flags:
        """Return which pixels of `row` have data in every used band."""
        values = _to_floats(self._array[row])
        if self.band_mask.sum() <= 1:  # the cube is invalid, and the result only selects the error message
            return ~_is_fill(values)
        values = values[:, self.band_mask]
        return np.asarray(~(_is_fill(values) | np.isnan(values).any(axis=1)))


def _is_fill(rows: Floats) -> Flags:
    """Return whether each row contains only NaN and one non-positive value, such as 0 or -9999."""
    maxima = np.fmax.reduce(rows, axis=1)
    return np.asarray(np.isnan(maxima) | ((maxima <= 0) & (maxima == np.fmin.reduce(rows, axis=1))))


def _as_maskable_array(array_like: ArrayLike, name: str, error_type: type[SepsetError]) -> Any:
    """Convert `array_like` to an array of real numbers. A masked array keeps its mask."""
    values = as_real_array(array_like, f"The {name}", error_type)
    return array_like if np.ma.isMA(array_like) else values


def _to_floats(array: NDArray[Any]) -> Floats:
    """Return a float64 copy, with NaN for masked entries."""
    return np.asarray(np.ma.filled(array.astype(np.float64, order="C"), np.nan))


def validate_library(library: ArrayLike) -> Floats:
    """Return a read-only copy of a library of shape (materials, bands), whose spectra must be finite and distinct."""
    spectra = _as_library_array(library)
    is_valid = np.abs(spectra) <= MAX_GAUSSIAN_MAGNITUDE
    if not is_valid.all():
        material, band = np.argwhere(~is_valid)[0]
        raise ModelError(
            f"Spectrum {material} has {spectra[material, band]} in band {band}. Drop that band from cube and library."
        )
    _check_distinct_spectra(spectra)
    spectra.flags.writeable = False
    return spectra


def _as_library_array(library: ArrayLike) -> Floats:
    array = _as_maskable_array(library, "library", ModelError)
    if array.ndim != 2:
        raise ModelError(f"The library must have the shape (materials, bands), but has {array.shape}.")
    return _to_floats(array)


def _check_distinct_spectra(spectra: Floats) -> None:
    """Raise `ModelError` if a spectrum is zero or a positive multiple of another."""
    max_magnitudes = np.abs(spectra).max(axis=1)
    if not max_magnitudes.all():
        raise ModelError(
            f"Spectrum {max_magnitudes.argmin()} is zero in every band. Remove it: brightness accounts for shade."
        )
    scaled_spectra = spectra / max_magnitudes[:, None]  # so that the norms cannot overflow or underflow
    directions = scaled_spectra / np.linalg.norm(scaled_spectra, axis=1, keepdims=True)
    duplicate_pairs = np.argwhere(np.triu(directions @ directions.T > 1 - _MIN_SPECTRAL_ANGLE_RADIANS**2 / 2, 1))
    if len(duplicate_pairs):
        raise ModelError(
            f"Spectra {duplicate_pairs[0, 0]} and {duplicate_pairs[0, 1]} are the same up to brightness, so their "
            "abundances are not identifiable. Remove one."
        )


def validate_library_for_cube(library: ArrayLike, cube: CubeReader) -> Floats:
    """Return a copy of a library of shape (materials, bands), validated in the bands where `cube` has data."""
    spectra = _as_library_array(library)
    _check_band_count(cube, spectra.shape)
    validate_library(np.where(cube.band_mask, spectra, 0))
    return spectra


def _check_band_count(cube: CubeReader, library_shape: tuple[int, ...]) -> None:
    """Raise `EvidenceError`, with the likely remedy, if the library and the cube differ in their number of bands."""
    material_count, band_count = library_shape
    if band_count == cube.shape[2]:
        return
    if material_count == cube.shape[2]:
        advice = "The library seems to be transposed: pass library.T."
    elif band_count in cube.shape:
        advice = f"If the cube's bands are on another axis, pass np.moveaxis(cube, {cube.shape.index(band_count)}, -1)."
    else:
        advice = "Resample the library to the cube's bands."
    raise EvidenceError(
        f"The cube is (rows, columns, bands) = {cube.shape}, but the library is (materials, bands) = {library_shape}. "
        f"{advice}"
    )


def validate_patch(patch: Any) -> tuple[int, int]:
    """Return the `patch` argument as a number of rows and a number of columns."""
    row_count, column_count = (validate_integer("patch", side, 1) for side in as_pair("patch", patch))
    if row_count * column_count > _MAX_PATCH_PIXELS:
        raise InvalidArgument(
            f"patch must have at most {_MAX_PATCH_PIXELS:,} pixels, but got {row_count} by {column_count}."
        )
    return row_count, column_count


def as_pair(name: str, value: Any) -> tuple[Any, Any]:
    """Convert the argument `name` to two values. A scalar is repeated."""
    values = list(value) if isinstance(value, tuple | list) or np.ndim(value) else [value, value]
    if len(values) != 2:
        raise InvalidArgument(f"{name} must be a number or a pair of numbers, but got {value!r}.")
    return values[0], values[1]


def iterate_windows(shape: tuple[int, ...], patch_shape: tuple[int, int]) -> Iterator[PatchWindow]:
    """Yield the patches of an image from its top left corner. Those at the bottom and on the right may be smaller."""
    height, width = patch_shape
    for top, left in product(range(0, shape[0], height), range(0, shape[1], width)):
        yield slice(top, top + height), slice(left, left + width)

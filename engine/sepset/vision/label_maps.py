"""Encoding of per-pixel labels as integer codes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sepset.errors import EvidenceError, TooCostly
from sepset.utils.typing import Codes, Flags

MAX_LABEL_COUNT = 256


def encode_label_maps(label_maps: Sequence[Any], masks: Sequence[Flags], name: str) -> tuple[Any, list[Codes]]:
    """Return the sorted labels of the pixels within `masks`, and each map as indices into them, with -1 elsewhere.

    `name` is the argument that error messages refer to.
    """
    encodings = [_encode_runs(label_map[mask]) for label_map, mask in zip(label_maps, masks, strict=True)]
    nonempty_values = [run_values for run_values, _ in encodings if run_values.size]
    try:
        labels = np.unique(np.concatenate(nonempty_values or [[]]))
    except TypeError:
        raise EvidenceError(f"{name} mixes labels that cannot be sorted, such as text and numbers.") from None
    if labels.size > MAX_LABEL_COUNT:
        raise TooCostly(
            f"{name} has {labels.size:,} different labels, and the limit is {MAX_LABEL_COUNT}. Is it an image?"
        )
    code_maps = [np.full(mask.shape, -1, np.int32) for mask in masks]
    for code_map, mask, (run_values, run_lengths) in zip(code_maps, masks, encodings, strict=True):
        code_map[mask] = labels.searchsorted(run_values).repeat(run_lengths)
    return labels, code_maps


def _encode_runs(values: Any) -> tuple[Any, Any]:
    """Return the value and the length of each run of equal values. Label maps have few runs, so sorting is fast."""
    starts = np.flatnonzero(np.append(True, values[1:] != values[:-1])[: values.size])
    return values[starts], np.diff(starts, append=values.size)

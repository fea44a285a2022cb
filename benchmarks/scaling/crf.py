"""The training of conditional random fields, from raw tokens and from images."""

import warnings
from typing import Any

import numpy as np

from benchmarks import corpora, images
from benchmarks.scaling import ScalingJob, ThreadedCall


def build_sequence_training(token_count: int, **options: Any) -> ThreadedCall:
    """Return a fit of a tagger with 40 labels, which includes the extraction of its features."""
    from sepset.crf import SequenceCRF

    split = corpora.generate_corpus(token_count)

    def fit_tagger(thread_count: int) -> Any:
        with warnings.catch_warnings(action="ignore"):
            crf = SequenceCRF(threads=thread_count, **options).fit(split.X, split.y)
        return np.array(crf.fit_info_.objectives)

    return fit_tagger


def build_pixel_training(image_count: int, side_length: int, **options: Any) -> ThreadedCall:
    """Return a fit to generated scenes with four labels, which includes the extraction of their features."""
    from sepset.crf import PixelCRF

    X, y = images.generate_scenes(image_count, side_length, 10)

    def fit_labeler(thread_count: int) -> Any:
        with warnings.catch_warnings(action="ignore"):
            crf = PixelCRF(threads=thread_count, **options).fit(X, y)
        return crf.unary_weights_.to_numpy()

    return fit_labeler


JOBS: dict[str, ScalingJob] = {
    "crf_sequence_training": lambda: build_sequence_training(20_000),
    "crf_pixel_training": lambda: build_pixel_training(10, 128, max_iter=6),
}

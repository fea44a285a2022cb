"""The scikit-learn estimator for conditional random fields over the pixels of images."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_is_fitted

from sepset.crf import pixel_features
from sepset.crf.pixels.feature_extraction import FeatureExtractor
from sepset.crf.pixels.inputs import ChannelScaler, Pixels, encode_pixel_labels, validate_images
from sepset.crf.pixels.mean_field import PixelWeights, RegionGraph, run_mean_field
from sepset.crf.pixels.refinement import plan_symmetric_refiner
from sepset.crf.pixels.training import TrainingTile, generate_training_tiles, train_pixel_weights
from sepset.errors import EvidenceError, ModelError
from sepset.learning.base_estimator import SepsetEstimator
from sepset.models.fit_info import FitInfo
from sepset.models.pairwise import PairwiseMRF
from sepset.runtime.options import Options, validate_non_negative
from sepset.runtime.thread_pool import ThreadPool
from sepset.utils.typing import Codes, Floats, Indices

_MIN_PARALLEL_PIXELS = 2000  # a pass over fewer is not worth dispatching to threads


class PixelCRF(SepsetEstimator):
    """A conditional random field (CRF) that labels each pixel of an image.

    `X` is a list of images, or of `Pixels`. Prediction runs a fixed number of mean-field sweeps, and training
    backpropagates through those sweeps. It maximizes the mean log probability of the labeled pixels, minus `c2 * w**2`
    for each weight w. If the images come with another classifier's probabilities, channel k is class k, also for
    classes that are absent from training.

    Parameters
    ----------
    features : list, optional
        Features from `sepset.crf.pixel_features`. By default, `pixel_features.defaults()`.
    superpixels : int, optional
        The area, in pixels, of the SLIC superpixels that share a label. By default, each pixel is a variable.
    c2 : float, default 1e-4
        The strength of the L2 penalty.
    sweeps : int, default 8
        The number of mean-field sweeps, up to 200. With 0, only the unary terms are used.
    unlabelled : label, default -1
        The label of the pixels to ignore in `y`. NaN, None and masked pixels are always ignored.
    max_iter : int, optional
        The maximum number of L-BFGS iterations. By default, that of `ss.fit`.
    tol : float, default 0.01
        The fit has converged when five iterations improve the objective by less than this fraction.
    threads : int, optional
        The number of threads. By default, all cores. It does not affect the result.
    executor : executor, optional
        The executor that distributes training, as in `ss.fit`. It does not affect the result.

    Attributes
    ----------
    classes_ : ndarray of shape (classes,)
        The sorted labels.
    fit_info_ : FitInfo
        The convergence status and the objective trace of the fit.
    n_iter_ : int
        The number of iterations of the last stage of the fit.

    Examples
    --------
    >>> import numpy as np
    >>> from sepset.crf import PixelCRF
    >>> labels = np.tri(16, dtype=int)
    >>> image = labels + np.random.default_rng(0).normal(0, 0.2, labels.shape)
    >>> PixelCRF(tol=0.1).fit([image], [labels]).score([image], [labels]) > 0.95
    True
    """

    classes_: Any
    fit_info_: FitInfo

    def __init__(
        self,
        features: Any = None,
        superpixels: int | None = None,
        c2: float = 1e-4,
        *,
        sweeps: int = 8,
        unlabelled: Any = -1,
        max_iter: int | None = None,
        tol: float = 0.01,
        threads: int | None = None,
        executor: Any = None,
    ) -> None:
        self.features = features
        self.superpixels = superpixels
        self.c2 = c2
        self.sweeps = sweeps
        self.unlabelled = unlabelled
        self.max_iter = max_iter
        self.tol = tol
        self.threads = threads
        self.executor = executor

    def fit(self, X: Any, y: Any) -> Self:
        """Fit the weights to labeled images.

        Parameters
        ----------
        X : list of ndarray or of Pixels
            The images, of shape (H, W) or (H, W, channels). Their sizes may differ.
        y : list of ndarray
            The (H, W) labels of each image. Pixels that are `unlabelled`, NaN, None or masked are ignored.

        Returns
        -------
        self
            The fitted estimator.

        Raises
        ------
        EvidenceError
            If an image is invalid, the shapes in `y` differ from those in `X`, or `y` has fewer than two labels.
        """
        options = self._build_fit_options(threads=self.threads)
        images = validate_images(X)
        c2 = validate_non_negative("c2", self.c2)
        classes, label_maps = encode_pixel_labels(y, images, self.unlabelled)
        if classes.size < 2:
            raise EvidenceError(f"y has the labels {classes.tolist()}, but training needs at least two.")
        scaler = ChannelScaler.from_images(images)
        extractor = FeatureExtractor.from_options(self.features, self.superpixels, self.sweeps, scaler)
        is_small = sum(codes.size for codes in label_maps) < _MIN_PARALLEL_PIXELS
        with ThreadPool(1 if is_small else options.threads, 0) as pool:
            extractor, tiles = _extract_training_tiles(extractor, images, label_maps, classes.size, pool)
            channel_rows = None
            unary_names = extractor.feature_names[0]
            refiner = plan_symmetric_refiner(classes, tiles, unary_names, has_default_features=self.features is None)
            if refiner is not None:
                classes, tiles, channel_rows = refiner
            sweep_count = extractor.sweep_count
            weights, fit_info = train_pixel_weights(tiles, classes.size, sweep_count, c2, options, pool, channel_rows)
        if not fit_info.converged:
            self._warn_nonconvergence(fit_info.iterations)
        labeled_count = sum(np.count_nonzero(codes >= 0) for codes in label_maps)
        fit_info = dataclasses.replace(fit_info, rows=float(labeled_count))
        return self._set_fitted_state(classes, extractor, weights, fit_info)

    def predict(self, X: Any) -> list[Any]:
        """Predict the most probable label of each pixel.

        Parameters
        ----------
        X : list of ndarray or of Pixels
            The images, with the channels and units of the training images.

        Returns
        -------
        list of ndarray
            The (H, W) labels of each image.
        """
        return self._predict_images(X, lambda beliefs: self.classes_[beliefs.argmax(axis=1)])

    def predict_proba(self, X: Any) -> list[Floats]:
        """Compute each pixel's mean-field beliefs, which training calibrates as probabilities.

        Parameters
        ----------
        X : list of ndarray or of Pixels
            The images, with the channels and units of the training images.

        Returns
        -------
        list of ndarray
            The (H, W, classes) probabilities of each image, in the order of `classes_`.
        """
        return self._predict_images(X, np.ascontiguousarray)

    def score(self, X: Any, y: Any) -> float:
        """Compute the pixel accuracy of the predictions for `X`.

        Parameters
        ----------
        X, y : list
            The images and their true labels, as in `fit`.

        Returns
        -------
        float
            The fraction of the labeled pixels that are predicted correctly.
        """
        images = validate_images(X)
        labels, label_maps = encode_pixel_labels(y, images, self.unlabelled)
        if not labels.size:
            raise EvidenceError("y has no labeled pixel.")
        correct_masks = []
        for predicted_labels, codes in zip(self.predict(images), label_maps, strict=True):
            is_labeled = codes >= 0
            correct_masks.append(predicted_labels[is_labeled] == labels[codes[is_labeled]])
        return float(np.concatenate(correct_masks).mean())

    def condition(self, image: Any) -> PairwiseMRF:
        """Build the conditional distribution of one image's labels as a model.

        Parameters
        ----------
        image : ndarray or Pixels
            The image.

        Returns
        -------
        PairwiseMRF
            A model whose states are indices into `classes_`. `regions` gives the variable of each pixel.
        """
        check_is_fitted(self, "classes_")
        regions, image_features = self._extractor.extract_features(validate_images([image])[0], "The image")
        return self._weights.build_model(regions, image_features)

    def regions(self, image: Any) -> Indices:
        """Compute the index of each pixel's region, which is its variable in the model from `condition`.

        Parameters
        ----------
        image : ndarray or Pixels
            The image.

        Returns
        -------
        ndarray of shape (H, W)
            The region indices.
        """
        check_is_fitted(self, "classes_")
        regions = self._extractor.build_regions(validate_images([image])[0], "The image")
        return regions.expand_to_pixels(np.arange(len(regions)))  # type: ignore[no-any-return]

    @property
    def unary_weights_(self) -> pd.DataFrame:
        """The weight of each region feature in the score of each label."""
        check_is_fitted(self, "classes_")
        return pd.DataFrame(self._weights.unary, self._extractor.feature_names[0], self.classes_, copy=True)

    @property
    def pair_weights_(self) -> pd.Series[float]:
        """The weight of each pair feature. An edge's weight is the softplus of the weighted sum of its features."""
        check_is_fitted(self, "classes_")
        return pd.Series(self._weights.pair, self._extractor.feature_names[1], name="weight", copy=True)

    @property
    def border_energies_(self) -> pd.DataFrame:
        """The energy of each pair of labels on an edge of weight 1."""
        check_is_fitted(self, "classes_")
        return pd.DataFrame(self._weights.border_energies, self.classes_, self.classes_, copy=True)

    def to_data(self) -> dict[str, Any]:
        """Serialize the fitted estimator to built-in types, as `ss.write` stores it.

        Returns
        -------
        dict
            The data from which `ss.from_data` rebuilds the estimator exactly.

        Raises
        ------
        Unsupported
            If no plugin registers one of the features.
        """
        check_is_fitted(self, "classes_")
        serialize_value = pixel_features.REGISTRY.serialize_value
        return {
            "type": "PixelCRF",
            "options": {name: serialize_value(value) for name, value in self._get_stored_parameters().items()},
            "classes": {"values": serialize_value(self.classes_.tolist()), "dtype": self.classes_.dtype.str},
            "reader": self._extractor.to_data(),
            "weights": self._weights.to_data(),
            "fit_info": self.fit_info_.to_data(),
        }

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> Self:
        """Rebuild a fitted estimator from its serialized form.

        Parameters
        ----------
        data : mapping
            The result of `to_data`.

        Returns
        -------
        PixelCRF
            The fitted estimator.

        Raises
        ------
        ModelError
            If the stored weights are inconsistent, or no installed plugin defines a stored feature.
        """
        options = {name: pixel_features.REGISTRY.deserialize_value(value) for name, value in data["options"].items()}
        extractor = FeatureExtractor.from_data(data["reader"])
        dtype = np.dtype(data["classes"]["dtype"])
        classes = np.array(data["classes"]["values"], str if dtype.kind == "U" else dtype)
        weights = PixelWeights.from_data(data["weights"])
        class_count = len(classes)
        unary_count = len(extractor.feature_names[0])
        pair_count = len(extractor.feature_names[1])
        expected_shapes = [(unary_count, class_count), (pair_count,), (class_count, class_count)]
        shapes = [array.shape for array in weights]
        if shapes != expected_shapes or not all(np.isfinite(array).all() for array in weights):
            raise ModelError("The weights of a PixelCRF must be finite, and fit its features and labels.")
        return cls(**options)._set_fitted_state(classes, extractor, weights, FitInfo.from_data(data["fit_info"]))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.input_tags.two_d_array = False
        return tags

    def _set_fitted_state(
        self, classes: Any, extractor: FeatureExtractor, weights: PixelWeights, fit_info: FitInfo
    ) -> Self:
        self.classes_ = classes
        self._extractor = extractor
        self._weights = weights
        self.fit_info_ = fit_info
        self.n_iter_ = fit_info.iterations
        return self

    def _predict_images(self, X: Any, convert_beliefs: Callable[[Floats], Any]) -> list[Any]:
        """Apply `convert_beliefs` to each image's (regions, classes) beliefs, and expand the result to its pixels."""
        check_is_fitted(self, "classes_")
        images = validate_images(X)

        def predict_image(index: int) -> Any:
            regions, image_features = self._extractor.extract_features(images[index], f"X[{index}]")
            state = self._weights.build_state(image_features.region_features, image_features.pair_features)
            del image_features  # reduces the peak memory
            beliefs = run_mean_field(RegionGraph.from_regions(regions), state, self._extractor.sweep_count)
            return regions.expand_to_pixels(convert_beliefs(beliefs))

        predictions = []
        with ThreadPool(Options({"threads": self.threads}).threads, len(images)) as pool:
            for prediction in pool.map(predict_image, range(len(images))):
                predictions.append(prediction)
                pool.advance(1)
        return predictions


def _extract_training_tiles(
    extractor: FeatureExtractor, images: list[Pixels], label_maps: list[Codes], label_count: int, pool: ThreadPool
) -> tuple[FeatureExtractor, list[TrainingTile]]:
    """Return `extractor` with the feature names that all `images` must share, and the tiles of the images."""

    def extract_image_tiles(index: int) -> tuple[Any, list[TrainingTile]]:
        regions, image_features = extractor.extract_features(images[index], f"X[{index}]")
        image_tiles = generate_training_tiles(regions, image_features, label_maps[index], label_count)
        return image_features.names, list(image_tiles)

    fitted_extractor = extractor
    tiles = []
    for index, (feature_names, image_tiles) in enumerate(pool.map(extract_image_tiles, range(len(images)))):
        fitted_extractor.validate_feature_names(feature_names, f"X[{index}]")
        fitted_extractor = extractor._replace(feature_names=feature_names)
        tiles += image_tiles
    return fitted_extractor, tiles

"""`PixelCRF`: accuracy, gradients, input handling, and the scikit-learn protocol."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV

import sepset as ss
from benchmarks.images import generate_scenes
from sepset.crf import PixelCRF, Pixels, pixel_features
from sepset.crf.pixels import training
from sepset.crf.pixels.mean_field import ImageFeatures
from sepset.plugin import Options
from sepset.plugin.regions import Regions
from sepset.toolkit import ThreadPool

IMAGES, LABELS = generate_scenes(3, 48, seed=0, noise=0.2)
TEST_IMAGES, TEST_LABELS = generate_scenes(2, 48, seed=1, noise=0.2)
UINT8_IMAGES = [np.clip(255 * image, 0, 255).astype(np.uint8) for image in IMAGES]
BLOCK_SUPERPIXELS = np.add.outer(np.arange(48) // 3 * 100, np.arange(48) // 3)


@pytest.fixture(scope="module")
def fitted_crf():
    return PixelCRF(tol=0.1).fit(IMAGES[:1], LABELS[:1])


@pytest.mark.once
def test_pairwise_terms_remove_most_errors():
    pairwise_crf = PixelCRF().fit(IMAGES, LABELS)
    unary_crf = PixelCRF(sweeps=0).fit(IMAGES, LABELS)
    assert 1 - pairwise_crf.score(TEST_IMAGES, TEST_LABELS) < (1 - unary_crf.score(TEST_IMAGES, TEST_LABELS)) / 3
    assert not unary_crf.border_energies_.to_numpy().any()


@pytest.mark.once
def test_predict_proba_is_calibrated():
    crf = PixelCRF([pixel_features.Colour(), pixel_features.Contrast()]).fit(IMAGES, LABELS)
    assert crf.pair_weights_["likeness 1.5"] > 0
    probabilities = np.array(crf.predict_proba(TEST_IMAGES))
    assert probabilities.sum(axis=-1) == pytest.approx(1)
    assert probabilities.max(axis=-1).mean() == pytest.approx(crf.score(TEST_IMAGES, TEST_LABELS), abs=0.03)


@pytest.mark.parametrize(("label_count", "region_ids"), [(3, None), (10, np.arange(30).reshape(5, 6) // 2)])
def test_objective_gradient_matches_finite_differences(label_count, region_ids, monkeypatch):
    monkeypatch.setattr(training, "_TILE_SIDE_PIXELS", 4)
    rng = np.random.default_rng(0)
    regions = Regions(rng.random((5, 6, 2)), None, region_ids)
    image_features = ImageFeatures.from_regions(regions, pixel_features.defaults())
    codes = rng.integers(-1, label_count, (5, 6))
    tiles = list(training.generate_training_tiles(regions, image_features, codes, label_count))
    objective = training.PerClassObjective(tiles, label_count, ThreadPool(1, 0))
    tile_sum = training._build_tile_sum(tiles, 0, Options({}))
    parameters = 0.3 * rng.normal(size=objective.create_zero_parameters().size)
    gradient = objective.evaluate_objective(tile_sum, 3, parameters)[2]
    for direction in rng.normal(size=(4, parameters.size)):
        forward_value = objective.evaluate_objective(tile_sum, 3, parameters + 1e-6 * direction)[0]
        backward_value = objective.evaluate_objective(tile_sum, 3, parameters - 1e-6 * direction)[0]
        assert (forward_value - backward_value) / 2e-6 == pytest.approx(gradient @ direction, rel=1e-5)


@pytest.mark.parametrize("superpixels", [None, BLOCK_SUPERPIXELS[:12, :12]])
def test_beliefs_are_mean_field_fixed_point_of_conditioned_model(superpixels):
    training_pixels = Pixels(IMAGES[0], None, None if superpixels is None else BLOCK_SUPERPIXELS)
    data = PixelCRF(sweeps=2, tol=0.1).fit([training_pixels], LABELS[:1]).to_data()
    data["reader"]["sweeps"] = 200
    crf = ss.from_data(data)
    pixels = Pixels(TEST_IMAGES[0][:12, :12], None, superpixels)
    model = crf.condition(pixels)
    beliefs = np.empty(model.unary_energy.shape)
    beliefs[crf.regions(pixels)] = crf.predict_proba([pixels])[0]
    energies = model.unary_energy.copy()
    for (i, j), weight in zip(model.edges, model.weights, strict=True):
        energies[[i, j]] += weight * beliefs[[j, i]] @ model.pair_energy
    assert beliefs == pytest.approx(np.exp(-energies) / np.exp(-energies).sum(axis=1, keepdims=True), abs=1e-6)


def test_fit_is_independent_of_threads_and_kernel_chunk_size(monkeypatch):
    monkeypatch.setattr(training, "_TILE_SIDE_PIXELS", 12)
    monkeypatch.setattr("sepset.crf.pixels.estimator._MIN_PARALLEL_PIXELS", 0)
    X, y = generate_scenes(3, 24, seed=0)

    def fit_and_predict(thread_count):
        return PixelCRF(sweeps=2, tol=0.5, threads=thread_count).fit(X, y).predict_proba(X[:1])[0]

    expected = fit_and_predict(1)
    assert np.array_equal(fit_and_predict(7), expected)
    monkeypatch.setattr("sepset.crf.pixels.mean_field._CHUNK_OPERATIONS", 40_000)
    assert np.array_equal(fit_and_predict(2), expected)


def test_superpixel_has_single_label():
    crf = PixelCRF(superpixels=16).fit(IMAGES, LABELS)
    predicted_labels = crf.predict(TEST_IMAGES)[0]
    region_ids = crf.regions(TEST_IMAGES[0])
    assert len(set(zip(region_ids.flat, predicted_labels.flat, strict=True))) == region_ids.max() + 1 < 200
    assert crf.score(TEST_IMAGES, TEST_LABELS) > 0.8


@pytest.mark.once
def test_fit_accepts_every_encoding_of_unlabeled_pixels():
    X = IMAGES[:1]
    labels = LABELS[0]
    is_unlabeled = np.random.default_rng(0).random(labels.shape) < 0.9
    string_labels = np.array(["field", "road", "sea", "town"])[labels]
    encodings = [
        ({}, np.where(is_unlabeled, -1, labels)),
        ({}, np.where(is_unlabeled, np.nan, labels)),
        ({}, np.ma.array(labels, mask=is_unlabeled)),
        ({}, np.where(is_unlabeled, None, string_labels)),
        ({"unlabelled": ""}, np.where(is_unlabeled, "", string_labels)),
        ({"unlabelled": 255}, np.where(is_unlabeled, 255, labels).astype(np.uint8)),
    ]
    crfs = [PixelCRF(tol=0.1, **options).fit(X, [label_map]) for options, label_map in encodings]
    assert len({crf.predict_proba(X)[0].tobytes() for crf in crfs}) == 1
    assert crfs[0].score(X, [labels]) > 0.8
    for crf in crfs:
        assert np.array_equal(ss.from_data(crf.to_data()).predict(X), crf.predict(X))
    assert crfs[4].score(X, [string_labels]) == crfs[0].score(X, [labels])


@pytest.mark.once
def test_pixel_crf_refines_probabilities_with_permuted_channels():
    rng = np.random.default_rng(0)

    def simulate_classifier(labels):
        weights = np.exp(np.eye(4)[labels] + rng.normal(size=(*labels.shape, 4)))[..., ::-1]
        return Pixels(np.zeros(labels.shape), weights / weights.sum(axis=-1, keepdims=True))

    crf = PixelCRF().fit(list(map(simulate_classifier, LABELS)), LABELS)
    test_X = list(map(simulate_classifier, TEST_LABELS))
    unrefined_labels = [3 - pixels.probabilities.argmax(axis=-1) for pixels in test_X]
    assert np.mean(unrefined_labels == np.array(TEST_LABELS)) < 0.6
    assert crf.score(test_X, TEST_LABELS) > 0.85
    with pytest.raises(ss.EvidenceError, match="log probability 0"):
        crf.predict([np.zeros((4, 4))])


@pytest.mark.once
def test_predictions_are_independent_of_image_dtype_and_layout():
    gray_images = [image[..., 0] for image in UINT8_IMAGES[:2]]
    uint8_crf = PixelCRF(tol=0.1, threads=1).fit(gray_images, LABELS[:2])
    expected = uint8_crf.predict_proba(gray_images[:1])[0]
    converters = [
        lambda image: image.astype(float),
        lambda image: (image / 255).astype(np.float32),
        lambda image: image.astype(np.uint16) * 257,
        lambda image: np.asfortranarray(np.dstack([image] * 3 + [np.full_like(image, 255)])),
    ]
    for converter in converters:
        converted_crf = PixelCRF(tol=0.1, threads=2).fit(list(map(converter, gray_images)), LABELS[:2])
        mixed_crf = PixelCRF(tol=0.1).fit([gray_images[0], converter(gray_images[1])], LABELS[:2])
        for crf in (uint8_crf, converted_crf, mixed_crf):
            for actual in crf.predict_proba([converter(gray_images[0]), gray_images[0]]):
                assert np.array_equal(actual, expected)


@pytest.mark.once
def test_pixel_crf_round_trips_exactly(fitted_crf, tmp_path):
    ss.write(fitted_crf, tmp_path / "crf.sepset")
    for restored_crf in (ss.read(tmp_path / "crf.sepset"), pickle.loads(pickle.dumps(fitted_crf))):
        assert np.array_equal(restored_crf.predict_proba(TEST_IMAGES), fitted_crf.predict_proba(TEST_IMAGES))
        assert restored_crf.get_params() == fitted_crf.get_params()


@pytest.mark.once
def test_pixel_crf_supports_grid_search():
    search = GridSearchCV(PixelCRF(tol=0.1), {"sweeps": [0, 4]}, cv=3, refit=False).fit(IMAGES, LABELS)
    assert search.best_params_ == {"sweeps": 4}


def test_stored_pixel_crf_keeps_predictions():
    crf = ss.read(Path(__file__).parents[1] / "stored" / "pixel-crf-1.sepset")
    image = np.add.outer(np.arange(6), np.arange(8)) * 20
    assert crf.classes_.tolist() == ["dark", "light"]
    assert crf.predict_proba([image])[0][3, 2:5, 1] == pytest.approx([0.134518, 0.614806, 0.94619], rel=1e-4)


def test_to_data_rejects_unregistered_feature():
    class UnregisteredFeature(pixel_features.Colour):
        pass

    with pytest.raises(ss.Unsupported, match="register it"):
        PixelCRF([UnregisteredFeature()], tol=1).fit(IMAGES[:1], LABELS[:1]).to_data()


def test_same_grey_marks_pairs_with_equal_gray_level():
    regions = Regions(np.array([[0.2, 0.2, 0.2, 0.9]])[..., None], None, np.array([[0, 0, 1, 2]]))
    (measure,) = pixel_features.SameGrey().measures(regions)
    assert regions.pairs.tolist() == [[0, 1], [1, 2]]
    assert measure.values.tolist() == [True, False]


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda crf: crf.predict(IMAGES[0]), r"pass \[image\]"),
        (lambda crf: crf.predict([IMAGES[0][..., :2]]), "channels"),
        (lambda crf: crf.predict([IMAGES[0] * np.nan]), r"X\[0\] has nan"),
        (lambda crf: crf.predict([IMAGES[0] - 500]), "same units"),
        (lambda crf: crf.predict([Pixels(IMAGES[0], IMAGES[0])]), "sum to 1"),
        (lambda crf: crf.predict([Pixels(IMAGES[0], None, BLOCK_SUPERPIXELS[1:])]), "shape"),
        (lambda crf: crf.score(IMAGES, LABELS[:2]), "each of the 3 images"),
        (lambda _: PixelCRF().fit(IMAGES[:1], [LABELS[0][1:]]), r"y\[0\]"),
        (lambda _: PixelCRF().fit(IMAGES[:1], [0 * LABELS[0]]), "at least two"),
        (lambda _: PixelCRF().fit([], []), "at least two"),
        (lambda _: PixelCRF().fit(IMAGES[:1], [IMAGES[0][..., 0]]), "limit is 256"),
        (lambda _: PixelCRF([pixel_features.Colour]).fit(IMAGES, LABELS), "features="),
        (lambda _: PixelCRF(superpixels=True).fit(IMAGES, LABELS), "superpixels must be"),
        (lambda _: pixel_features.Texture([-1]), "scales"),
    ],
)
def test_pixel_crf_reports_invalid_input(fitted_crf, invalid_call, message):
    with pytest.raises(ss.SepsetError, match=message):
        invalid_call(fitted_crf)


def test_pixel_crf_raises_before_fit():
    with pytest.raises(NotFittedError):
        PixelCRF().predict(IMAGES)


def test_pixel_crf_warns_on_nonconvergence():
    with pytest.warns(ConvergenceWarning):
        PixelCRF(max_iter=2).fit(IMAGES, LABELS)


@pytest.mark.parametrize(("dark_level", "light_level", "sd"), [(1, 201, 0.5), (3, 8, 0.1), (0, 1, 0.1)])
def test_scaling_is_independent_of_image_content(dark_level, light_level, sd):
    rng = np.random.default_rng(0)
    labels = np.tri(16, dtype=int)
    training_image = rng.normal(np.where(labels, light_level, dark_level), sd)
    crf = PixelCRF([pixel_features.Colour(False)], tol=0.1).fit([training_image], [labels])
    dark_image = rng.normal(dark_level, sd, (8, 8))
    light_image = rng.normal(light_level, sd, (8, 8))
    light_image[0, 0] = 60 * light_level
    assert [prediction.mean() for prediction in crf.predict([dark_image, light_image])] == [0, 1]


def test_scaling_is_separate_for_each_channel():
    rng = np.random.default_rng(0)
    labels = np.tri(16, dtype=int)
    image = np.dstack([rng.normal(0.1 * labels, 0.02), rng.normal(2000, 300, labels.shape)])
    for y in (labels.astype(">i4"), labels.astype(np.dtypes.StringDType())):
        crf = PixelCRF([pixel_features.Colour()], tol=0.1).fit([image], [y])
        assert ss.from_data(crf.to_data()).score([image], [y]) > 0.97

"""With default options, `PixelCRF` generalizes, and refines a classifier without degrading it."""

import pickle

import numpy as np
import pytest

import sepset as ss
from benchmarks import images
from sepset.crf import PixelCRF, Pixels, pixel_features
from sepset.crf.pixels import mean_field, training
from sepset.plugin import Options
from sepset.plugin.regions import Regions
from sepset.toolkit import ThreadPool
from tests.vision.synthetic_images import add_noise

pytestmark = pytest.mark.once

ROWS, COLUMNS = np.indices((96, 96))
_, LAYOUTS = images.generate_scenes(4, 32, seed=0)


def generate_pixels(labels, class_count, seed, colors=None):
    """Return an image with noisy probabilities, whose most probable class is right for about half of the pixels."""
    rng = np.random.default_rng(seed)
    scores = np.exp(2 * np.eye(class_count)[labels] + rng.normal(size=(*labels.shape, class_count)))
    image = add_noise(np.zeros(labels.shape) if colors is None else colors[labels], 0.1, seed)
    return Pixels(image, scores / scores.sum(axis=-1, keepdims=True))


@pytest.mark.parametrize(
    "options",
    [{}, {"features": [pixel_features.Probabilities()]}, {"features": pixel_features.defaults(), "superpixels": 4}],
)
def test_refiner_keeps_classes_absent_from_training(options, tmp_path):
    y = [np.array([0, 3, 7, 7], np.uint8)[layout] for layout in LAYOUTS[:3]]
    y[0][:4] = 255
    X = [generate_pixels(labels % 255, 21, seed) for seed, labels in enumerate(y)]
    crf = PixelCRF(unlabelled=255, **options).fit(X, y)
    ss.write(crf, tmp_path / "refiner.sepset")
    probabilities = np.full((8, 8, 21), 0.01)
    probabilities[..., 9] = 0.8
    for estimator in (crf, ss.read(tmp_path / "refiner.sepset"), pickle.loads(pickle.dumps(crf))):
        assert (estimator.classes_.tolist(), estimator.classes_.dtype) == (list(range(21)), np.uint8)
        assert np.all(estimator.predict([Pixels(np.zeros((8, 8)), probabilities)])[0] == 9)
    expected = np.array([0, 9, 20, 7])[LAYOUTS[3]]
    pixels = generate_pixels(expected, 21, seed=3)
    assert crf.score([pixels], [expected]) > np.mean(pixels.probabilities.argmax(axis=-1) == expected) + 0.2


def test_refiner_keeps_a_class_that_is_rare_in_training():
    y = [np.minimum(layout, 2) for layout in LAYOUTS[:3]]
    y[0][5:7, 5:7] = 3
    crf = PixelCRF(pixel_features.defaults()).fit([generate_pixels(labels, 4, 0) for labels in y], y)
    assert crf.score([generate_pixels(LAYOUTS[3], 4, 1)], LAYOUTS[3:]) > 0.95


def test_refiner_by_default_does_not_memorize_colors():
    colors = np.arange(4.0)
    crf = PixelCRF().fit([generate_pixels(labels, 4, 0, colors) for labels in LAYOUTS[:3]], LAYOUTS[:3])
    assert crf.score([generate_pixels(LAYOUTS[3], 4, 1, colors[::-1])], LAYOUTS[3:]) > 0.95


@pytest.mark.parametrize("names", [list("abcd"), [7, 6, 5, 4]])
def test_refiner_warns_if_labels_do_not_index_the_channels(names):
    with pytest.warns(UserWarning, match="label each pixel with the index of its channel"):
        crf = PixelCRF(tol=0.1).fit([generate_pixels(LAYOUTS[0], 8, 0)], [np.array(names)[LAYOUTS[0]]])
    assert crf.classes_.tolist() == sorted(names)


def test_symmetric_objective_matches_finite_differences():
    rng = np.random.default_rng(0)
    regions = Regions(rng.random((5, 6, 2)), rng.dirichlet(np.ones(3), (5, 6)))
    image_features = mean_field.ImageFeatures.from_regions(
        regions, [pixel_features.Probabilities(), pixel_features.Contrast()]
    )
    tiles = list(training.generate_training_tiles(regions, image_features, rng.integers(-1, 2, (5, 6)), 3))
    objective = training.SymmetricObjective(tiles, [1, 2, 3], ThreadPool(1, 0))
    tile_sum = training._build_tile_sum(tiles, 0, Options({}))
    point = rng.normal(size=objective.create_zero_parameters().size)
    gradient = objective.evaluate_objective(tile_sum, 3, point)[2]
    for index, step in enumerate(1e-6 * np.eye(point.size)):
        difference = (
            objective.evaluate_objective(tile_sum, 3, point + step)[0]
            - objective.evaluate_objective(tile_sum, 3, point - step)[0]
        )
        assert difference / 2e-6 == pytest.approx(gradient[index], abs=1e-7)


def test_pixel_crf_by_default_does_not_memorize_layouts():
    labels = (COLUMNS > 48).astype(int)
    crf = PixelCRF().fit([add_noise(labels, 1)], [labels])
    assert crf.score([add_noise(1 - labels, 1, seed=1)], [1 - labels]) > 0.95


def test_pixel_crf_generalizes_across_a_photograph(data):
    image, _, mask = (array[::4, ::4] for array in images.load_grabcut_image("banana1"))
    labels = np.select([mask == 0, mask == 255], [0, 1], -1)
    crf = PixelCRF().fit([image[:, :80]], [labels[:, :80]])
    assert crf.score([image[:, 80:]], [labels[:, 80:]]) > 0.95


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32, str, object])
def test_pixel_crf_labels_keep_their_type(dtype, tmp_path):
    mask = np.tri(12, dtype=int)
    image = add_noise(mask, 0.05)
    labels = mask.astype(dtype)
    crf = PixelCRF(tol=0.1).fit([image], [labels])
    ss.write(crf, tmp_path / "crf.sepset")
    for estimator in (crf, ss.read(tmp_path / "crf.sepset")):
        (predicted_labels,) = estimator.predict([image])
        assert predicted_labels.dtype.kind == labels.dtype.kind
        assert repr(predicted_labels.tolist()) == repr(labels.tolist())

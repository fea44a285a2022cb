"""An external plugin of each type works through the public API alone."""

import json
import math
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import sepset as ss
from sepset.crf import PixelCRF, SequenceCRF, features, pixel_features
from sepset.plugin import Cost, Declined, Draws, hookimpl
from sepset.testing import plugged_in


class UniformSampler:
    """An importance sampler with a uniform proposal."""

    name = "uniform"
    log_bound = 10.0

    def __init__(self, model=None):
        self.model = model

    def assess(self, model, query, options):
        return Cost(100, 1000, exact=False) if isinstance(model, RingModel) else Declined("it only knows rings")

    def prepare(self, model, options):
        return UniformSampler(model)

    def draw(self, evidence, count, seed):
        codes = np.random.default_rng(seed).integers(2, size=(self.model.length, count), dtype=np.int32)
        codes[evidence.codes >= 0] = evidence.codes[evidence.codes >= 0, None]
        agreement_counts = (codes == np.roll(codes, 1, axis=0)).sum(axis=0)
        return Draws(codes, math.log(2) * (agreement_counts + (evidence.codes < 0).sum()))


class RingModel(ss.Model):
    """A cycle of binary variables, in which each adjacent pair with equal states doubles the weight."""

    def __init__(self, length):
        super().__init__(dict.fromkeys(range(length), (0, 1)))
        vars(self)["length"] = length

    @property
    def factors(self):
        return tuple(ss.Factor([index, (index + 1) % self.length], 1 + np.eye(2)) for index in range(self.length))

    def to_data(self):
        return {"type": "RingModel", "length": self.length}

    @classmethod
    def from_data(cls, data):
        return cls(data["length"])


@dataclass
class EntropyQuery(ss.queries.Query):
    """The entropy of the posterior over all variables."""

    evidence: object = None


class EntropyBackend:
    """A backend that computes entropies from the full joint table."""

    name = "entropy"

    def __init__(self, model=None):
        self.model = model

    def assess(self, model, query, options):
        return Cost(1e6, 1e6, exact=True) if isinstance(query, EntropyQuery) else Declined("it only gives entropies")

    def prepare(self, model, options):
        return EntropyBackend(model)

    def answer(self, query):
        codes_by_name = zip(self.model.variables, query.evidence.codes.tolist(), strict=True)
        evidence = {name: code for name, code in codes_by_name if code >= 0}
        probabilities = ss.infer(self.model).joint(self.model.variables, evidence).values
        return -np.sum(probabilities[probabilities > 0] * np.log(probabilities[probabilities > 0]))


class RingFormat:
    """A file format that stores the length of a ring."""

    name = "ring"
    suffixes = (".ring",)

    def read(self, content):
        return RingModel(json.loads(content))

    def write(self, model):
        if not isinstance(model, RingModel):
            raise ss.FormatError("it only holds rings.")
        return b"%d" % model.length


@dataclass(frozen=True)
class StripeFeature:
    """A pixel feature that alternates between 0 and 1 in vertical stripes."""

    period: int

    def measures(self, regions):
        yield regions.by_pixel("stripe", np.arange(regions.grid.shape[1]) // self.period % 2)


class RingPlugin:
    @hookimpl
    def sepset_backends(self):
        return [EntropyBackend()]

    @hookimpl
    def sepset_samplers(self):
        return [UniformSampler()]

    @hookimpl
    def sepset_types(self):
        return [RingModel, EntropyQuery]

    @hookimpl
    def sepset_formats(self):
        return [RingFormat()]

    @hookimpl
    def sepset_pixel_features(self):
        return [StripeFeature]


@pytest.fixture(autouse=True)
def example_plugin(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "plugin")
    module = import_module("sepset_example")
    with plugged_in(module), plugged_in(RingPlugin()):
        yield module


def round_trip_model(model, path):
    ss.write(model, path)
    return ss.read(path)


def test_plugin_backend_finds_mpe():
    assert ss.infer(ss.examples.student(), "branch-and-bound").mpe().log_score == pytest.approx(math.log(0.184338))


def test_plugin_sampler_estimates_marginals():
    estimate = ss.infer(RingModel(4), "uniform", seed=0).marginals({0: 1})[2]
    expected = ss.infer(RingModel(4), seed=0).marginals({0: 1})[2]
    assert abs(estimate[1] - expected[1]) < 4 * estimate.info.stderr[1] < 0.03


def test_plugin_model_type_round_trips_through_plugin_format(tmp_path):
    for name in ("five.ring", "five.sepset"):
        ring = round_trip_model(RingModel(5), tmp_path / name)
        assert type(ring) is RingModel
        assert ss.infer(ring).log_partition() == pytest.approx(math.log(3**5 + 1))
    assert ring.independent(0, 2, given=[1, 3])
    assert "<svg" in ring.draw().svg


def test_plugin_query_is_answered_by_plugin_backend():
    assert ss.infer(RingModel(3)).run(EntropyQuery({0: 0, 1: 1})) == pytest.approx(math.log(2))


def test_plugin_conditional_survives_serialization(example_plugin, tmp_path):
    parent_cpts = [ss.CPT(name, ["no", "yes"], [0.4, 0.6]) for name in "ABC"]
    network = round_trip_model(
        ss.BayesianNetwork([*parent_cpts, example_plugin.Majority("M", ("no", "yes"), tuple("ABC"))]),
        tmp_path / "m.sepset",
    )
    assert isinstance(network.conditionals["M"], example_plugin.Majority)
    assert ss.infer(network).marginals()["M"]["yes"] == pytest.approx(0.6**3 + 3 * 0.6**2 * 0.4)


def test_plugin_text_feature_survives_serialization(tmp_path):
    tagger = SequenceCRF(features=[features.Vowels()]).fit([["BBC"], ["cat"]], [["short"], ["word"]])
    assert round_trip_model(tagger, tmp_path / "tagger.sepset").predict([["dog"], ["CNN"]]) == [["word"], ["short"]]


def test_plugin_pixel_feature_survives_serialization(tmp_path):
    blank_image = np.zeros((6, 12))
    labels = np.tile(np.arange(12) // 3 % 2, (6, 1))
    estimator = PixelCRF([pixel_features.StripeFeature(3)]).fit([blank_image], [labels])
    assert np.array_equal(round_trip_model(estimator, tmp_path / "field.sepset").predict([blank_image])[0], labels)

"""The kit detects each defect that is planted in a Potts sampler or in mean field, and passes the correct twins."""

from types import SimpleNamespace

import networkx as nx
import numpy as np
import pytest
from scipy.special import softmax

import sepset as ss
from sepset.plugin import Answer, Cost, Declined
from sepset.testing import build_model, check_backend
from tests.testing.registration import register_object, run_backend_check

pytestmark = pytest.mark.once


def list_log_unaries(model, evidence):
    log_likelihoods = [evidence.log_likelihood(index) for index in range(len(model.domain))]
    log_unaries = np.array(log_likelihoods) - model.unary_energy
    if not np.isfinite(log_unaries.max(axis=1)).all():
        raise evidence.impossible()
    return log_unaries


class PottsSampler:
    """Gibbs sampling for a `PairwiseMRF` with a shared Potts table and moderate, positive weights."""

    name = "potts"
    chain_count = 128
    inverse_temperature = 1.0

    def assess(self, model, query, options):
        if not isinstance(model, ss.PairwiseMRF) or isinstance(query, ss.queries.LogPartition):
            return Declined("it only samples pairwise models")
        if not np.array_equal(model.pair_energy, 1 - np.eye(len(model.states[0]))) or model.weights.min() < 0:
            return Declined("it needs a Potts table")
        return Cost(100, 1000, exact=False)

    def prepare(self, model, options):
        couplings = np.zeros((len(model.domain), len(model.domain)))
        for (first, second), weight in self.select_edges(model):
            couplings[first, second] += weight
        couplings = self.inverse_temperature * (couplings + couplings.T)

        def start(evidence, seed):
            yield [PottsChains(self, couplings, self.compute_log_unaries(model, evidence), self.create_rng(seed))]

        return SimpleNamespace(start=start)

    def select_edges(self, model):
        return zip(model.edges.tolist(), model.weights, strict=True)

    def compute_log_unaries(self, model, evidence):
        return list_log_unaries(model, evidence)

    def create_rng(self, seed):
        return np.random.default_rng(seed)

    def draw_noise(self, rng, shape):
        return rng.gumbel(size=(*shape, self.chain_count))


class PottsChains:
    operations = 4e5

    def __init__(self, sampler, couplings, log_unaries, rng):
        self.count = sampler.chain_count
        self._sampler = sampler
        self._couplings = couplings
        self._log_unaries = log_unaries[:, :, None]
        self._rng = rng
        self._labels = np.arange(log_unaries.shape[1])[:, None]
        self._codes = self._draw_log_weights().argmax(axis=1)

    def advance(self, sweeps, sums):
        indicators = (self._codes[:, None] == self._labels).astype(float)
        flat_indicators = indicators.reshape(len(indicators), -1)
        for _ in range(sweeps):
            for index, log_weights in enumerate(self._draw_log_weights()):
                log_weights += (self._couplings[index] @ flat_indicators).reshape(log_weights.shape)
                self._codes[index] = log_weights.argmax(axis=0)
                indicators[index] = self._codes[index] == self._labels
            if sums is not None:
                sums += indicators.reshape(sums.shape)

    def codes(self):
        return self._codes.astype(np.int32)

    def _draw_log_weights(self):
        return self._log_unaries + self._sampler.draw_noise(self._rng, self._log_unaries.shape[:2])


class SpanningTreeSampler(PottsSampler):
    """It skips each edge whose ends are already connected, as a careless union-find does."""

    def select_edges(self, model):
        components = nx.utils.UnionFind()
        for (first, second), weight in super().select_edges(model):
            if components[first] != components[second]:
                components.union(first, second)
                yield (first, second), weight


class HardEvidenceSampler(PottsSampler):
    """It reads only `evidence.codes`."""

    def compute_log_unaries(self, model, evidence):
        evidence = evidence.copy_with_codes([], evidence.codes)
        evidence.log_weights = None
        return list_log_unaries(model, evidence)


class SlightlyColdSampler(PottsSampler):
    """Its couplings are 5% too strong, which one run cannot show."""

    inverse_temperature = 1.05


class SharedNoiseSampler(PottsSampler):
    """Each four chains share their random numbers, so the standard errors are half of the errors."""

    def draw_noise(self, rng, shape):
        return rng.gumbel(size=(*shape, self.chain_count // 4)).repeat(4, axis=-1)


class NaNSampler(PottsSampler):
    """Its sums are invalid, which Sepset reports with an error that must not count as declining."""

    def prepare(self, model, options):
        chains = SimpleNamespace(count=8, operations=1e6, advance=lambda sweeps, sums: sums.fill(np.nan), codes=list)
        return SimpleNamespace(start=lambda evidence, seed: [[chains]])


class UnseededSampler(PottsSampler):
    def create_rng(self, seed):
        return np.random.default_rng()


def test_correct_potts_sampler_passes():
    with register_object("sepset_samplers", PottsSampler()):
        report = check_backend("potts")
    [summary] = [note for note in report.notes if note.startswith("The results rule out")]
    assert "dropping loop-closing factors" in summary
    assert "ignoring soft evidence" in summary


@pytest.mark.parametrize(
    ("sampler_class", "check_name", "message"),
    [
        (SpanningTreeSampler, "pairwise", r"Marginals on potts-graph .* the standard error is"),
        (HardEvidenceSampler, "pairwise", "Likelihood"),
        (SlightlyColdSampler, "standard-errors", "the estimate is biased"),
        (SharedNoiseSampler, "standard-errors", "the standard errors are understated"),
        (NaNSampler, "pairwise", "it raised SamplerOutputError"),
        (UnseededSampler, "seeds", "under the same seed"),
    ],
)
def test_check_detects_defect_of_sampler(sampler_class, check_name, message):
    with register_object("sepset_samplers", sampler_class()), pytest.raises(AssertionError, match=message):
        run_backend_check("potts", check_name)


@pytest.mark.parametrize("seed", range(3))
def test_rarely_drawn_states_cause_no_false_alarm(seed):
    """Among 600 states, some are drawn so rarely that their estimated standard errors are too small."""
    model = build_model("many-states")
    run_backend_check("mini-bucket", "custom-models", models=[(model, {})], seed=seed)


class MeanField:
    """Mean field in single precision, for a `PairwiseMRF` without zeros. It gives no standard errors."""

    name = "naive"
    sweep_count = 12
    is_converged = True

    def assess(self, model, query, options):
        if not isinstance(model, ss.PairwiseMRF) or model.has_zeros or not isinstance(query, ss.queries.Marginals):
            return Declined("it only computes the marginals of positive pairwise models")
        return Cost(100, 1000, exact=False)

    def prepare(self, model, options):
        variable_count, label_count = model.unary_energy.shape
        energies = np.zeros((variable_count, label_count, variable_count, label_count))
        for (first, second), table in zip(model.edges, self.compute_tables(model), strict=True):
            energies[first, :, second] += table
            energies[second, :, first] += self.reverse_table(table)

        def answer(query):
            log_unaries = list_log_unaries(model, query.evidence)
            beliefs = softmax(log_unaries, axis=1)
            for _ in range(self.sweep_count):
                beliefs = softmax(log_unaries - np.tensordot(energies, beliefs), axis=1).astype(np.float32)
            return Answer(beliefs[list(query.targets) or slice(None)].ravel(), self.is_converged)

        return SimpleNamespace(answer=answer)

    def compute_tables(self, model):
        return model.weights[:, None, None] * model.pair_energy

    def reverse_table(self, table):
        return table.T


class SymmetricMeanField(MeanField):
    def reverse_table(self, table):
        return table


class OffByOneMeanField(MeanField):
    def compute_tables(self, model):
        tables = super().compute_tables(model)
        tables[-1:] = 0
        return tables


class UnconvergedMeanField(MeanField):
    is_converged = False


class StalledMeanField(UnconvergedMeanField):
    """It never claims convergence, so no single result is wrong."""

    sweep_count = 0


@pytest.mark.parametrize("backend_class", [MeanField, UnconvergedMeanField])
def test_correct_estimate_without_standard_errors_passes(backend_class):
    with register_object("sepset_backends", backend_class()):
        report = check_backend("naive")
    assert {record.status for record in report.records} == {"passed", "inconclusive", "declined"}


@pytest.mark.parametrize(
    ("backend_class", "check_name", "message"),
    [
        (SymmetricMeanField, "weak-couplings", "weak-full-grid .* naive mean field"),
        (OffByOneMeanField, "weak-couplings", "naive mean field"),
        (StalledMeanField, "accepts-something", "no result is accurate enough"),
    ],
)
def test_check_detects_defect_of_estimate_without_standard_errors(backend_class, check_name, message):
    with register_object("sepset_backends", backend_class()), pytest.raises(AssertionError, match=message):
        run_backend_check("naive", check_name)

"""The kit detects each defect that is planted in a conditional distribution, and passes the ones without it."""

from dataclasses import dataclass, replace
from itertools import product
from operator import and_, or_

import numpy as np
import pytest

import sepset as ss
from sepset.testing import ConformanceError, check_conditional
from tests.testing.registration import register_object

pytestmark = pytest.mark.once

PARENTS = [ss.CPT("A", [0, 1], [0.4, 0.6]), ss.CPT("B", [0, 1], [0.5, 0.5])]


@dataclass
class Exponential:
    """A waiting time with a rate for each assignment of two discrete parents."""

    rates: list
    variable = "X"
    states = ()
    parents = ("A", "B")

    def select_rates(self, parents):
        return np.array(self.rates)[parents.assignments]

    def compute_log_density(self, values, parents):
        rates = self.select_rates(parents)
        return np.where(values >= 0, np.log(rates) - rates * values, -np.inf)

    def draw_values(self, parents, rng):
        return rng.exponential(1 / self.select_rates(parents))

    def compute_moments(self, parents):
        return 1 / self.select_rates(parents), self.select_rates(parents) ** -2.0

    def fit_parameters(self, values, parents, weights):
        counts = np.bincount(parents.assignments, weights, 4)
        sums = np.bincount(parents.assignments, weights * values, 4)
        return replace(self, rates=self.estimate_rates(counts, sums).tolist())

    def estimate_rates(self, counts, sums):
        return np.divide(counts, sums, out=np.ones(4), where=counts > 0)

    def to_data(self):
        return {"type": type(self).__name__, "rates": self.rates}

    @classmethod
    def from_data(cls, data):
        return cls(data["rates"])


class RateAsScale(Exponential):
    def draw_values(self, parents, rng):
        return rng.exponential(self.select_rates(parents))


class SlightlyUnnormalized(Exponential):
    def compute_log_density(self, values, parents):
        return super().compute_log_density(values, parents) + 0.01


class SharedNoise(Exponential):
    def draw_values(self, parents, rng):
        return rng.exponential() / self.select_rates(parents)


class CenteredInBatch(Exponential):
    def compute_log_density(self, values, parents):
        return super().compute_log_density(values - values.min(), parents)


class PrivateGenerator(Exponential):
    def draw_values(self, parents, rng):
        return super().draw_values(parents, np.random.default_rng())


class SdAsVariance(Exponential):
    def compute_moments(self, parents):
        return 1 / self.select_rates(parents), 1 / self.select_rates(parents)


class UnweightedFit(Exponential):
    def fit_parameters(self, values, parents, weights):
        return super().fit_parameters(values, parents, np.ones_like(weights))


class PooledFit(Exponential):
    def estimate_rates(self, counts, sums):
        return np.full(4, counts.sum() / sums.sum())


class UnguardedFit(Exponential):
    def estimate_rates(self, counts, sums):
        with np.errstate(invalid="ignore"):
            return counts / sums


class MutatingFit(Exponential):
    def fit_parameters(self, values, parents, weights):
        self.rates = super().fit_parameters(values, parents, weights).rates
        return self


class RoundedData(Exponential):
    def to_data(self):
        return super().to_data() | {"rates": np.float32(self.rates).tolist()}


def check_exponential(conditional_class, rates=(0.7, 1.3, 2.1, 3.4)):
    with register_object("sepset_types", conditional_class):
        return check_conditional(conditional_class(list(rates)), PARENTS)


def test_correct_density_passes():
    declined_tasks = {record.task for record in check_exponential(Exponential).records if record.status != "passed"}
    assert declined_tasks == {"table", "factorization"}


@pytest.mark.parametrize(
    ("conditional_class", "check_name", "message"),
    [
        (RateAsScale, "draws", "the density gives that range"),
        (SlightlyUnnormalized, "draws", "the probability 1.00"),
        (SharedNoise, "draws", "every row got the draw"),
        (CenteredInBatch, "independent-rows", "passed alone"),
        (PrivateGenerator, "seeds", "other values for an equal rng"),
        (SdAsVariance, "moments", "gives the variance"),
        (UnweightedFit, "fit-weights", "repeated rows"),
        (PooledFit, "fit", "must maximize it"),
        (UnguardedFit, "fit-without-some-assignments", "returned nan"),
        (MutatingFit, "fit", "modified the conditional"),
        (RoundedData, "serialization", "after from_data"),
    ],
)
def test_check_detects_defect_of_density(conditional_class, check_name, message):
    with pytest.raises(ConformanceError) as error_info:
        check_exponential(conditional_class)
    assert message in error_info.value.report.failures[check_name]


def test_check_rejects_parameters_under_which_parent_has_no_effect():
    with pytest.raises(ConformanceError, match="the parent 'B' has no effect"):
        check_exponential(Exponential, rates=(1, 1, 2, 2))


@dataclass
class Gate:
    """The conjunction of its parents, which it factorizes with `operator`."""

    operator: object
    variable = "X"
    states = (0, 1)
    parents = ("A", "B")

    def tabulate(self, parent_states):
        return np.eye(2)[[int(all(labels)) for labels in product(*parent_states)]]

    def factorize(self, parents, new_name):
        auxiliary_name = new_name()
        yield ss.Deterministic(auxiliary_name, [0, 1], self.operator, list(parents))
        yield ss.Deterministic(self.variable, [0, 1], int, [auxiliary_name])


def test_check_compares_factorization_with_table():
    check_conditional(Gate(and_), PARENTS)
    with pytest.raises(ConformanceError, match="factorize gives"):
        check_conditional(Gate(or_), PARENTS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((Gate, PARENTS), "conditional must be an object"), ((Gate(and_), PARENTS[:1]), r"each of \['A', 'B'\]")],
)
def test_check_conditional_rejects_invalid_argument(arguments, message):
    with pytest.raises(ss.InvalidArgument, match=message):
        check_conditional(*arguments)

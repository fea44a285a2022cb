"""Conditionals as a plugin would write them, and a reference posterior by enumeration and quadrature."""

import importlib.util
import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy import special, stats

import sepset as ss
from sepset.plugin import ParentValues, hookimpl


def _load_example_poisson():
    path = Path(__file__).parents[2] / "examples" / "plugin" / "sepset_example" / "poisson.py"
    spec = importlib.util.spec_from_file_location("example_poisson", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.Poisson


class Poisson(_load_example_poisson()):
    """The example plugin's class, under a name that pickles can import."""


@dataclass(frozen=True, eq=False)
class Softmax:
    """A multinomial logistic regression on one-hot assignments of the discrete parents, and on the numeric ones."""

    variable: str
    states: tuple
    parents: tuple = ()
    coefficients: np.ndarray | None = None
    """(assignment_count + numeric_parent_count, state_count)."""

    def compute_log_density(self, values, parents):
        return self._compute_log_probabilities(parents)[np.arange(len(parents)), values]

    def draw_values(self, parents, rng):
        log_probabilities = self._compute_log_probabilities(parents)
        return np.argmax(log_probabilities + rng.gumbel(size=log_probabilities.shape), axis=1)

    def fit_parameters(self, values, parents, weights):
        design = _build_design(parents)
        free_count = len(self.states) - 1
        coefficients = np.zeros((design.shape[1], len(self.states)))
        for _ in range(12):
            probabilities = special.softmax(design @ coefficients, axis=1)[:, 1:]
            gradient = (design.T * weights) @ (np.eye(len(self.states))[values, 1:] - probabilities)
            covariances = probabilities[:, :, None] * (np.eye(free_count) - probabilities[:, None])
            hessian = np.einsum("r,ri,rj,rab->iajb", weights, design, design, covariances, optimize=True)
            step = np.linalg.lstsq(hessian.reshape(gradient.size, -1), gradient.ravel())[0]
            coefficients[:, 1:] += step.reshape(gradient.shape)
            if np.abs(step).max() < 1e-8:
                break
        return replace(self, coefficients=coefficients)

    def parameter_count(self, parent_states):
        sizes = [len(labels) for labels in parent_states]
        return (math.prod(filter(None, sizes)) + sizes.count(0)) * (len(self.states) - 1)

    def _compute_log_probabilities(self, parents):
        if self.coefficients is None:
            return np.full((len(parents), len(self.states)), -math.log(len(self.states)))
        return special.log_softmax(_build_design(parents) @ self.coefficients, axis=1)


def _build_design(parents):
    return np.hstack([np.eye(parents.assignment_count)[parents.assignments], parents.continuous])


@dataclass(frozen=True)
class Exponential:
    """A real variable with the mean `means[assignment]`, which has only the required members."""

    variable: str
    parents: tuple = ()
    means: tuple = (1.0,)
    states = ()

    def compute_log_density(self, values, parents):
        return stats.expon.logpdf(values, scale=np.array(self.means)[parents.assignments])

    def draw_values(self, parents, rng):
        return rng.exponential(np.array(self.means)[parents.assignments])


@dataclass(frozen=True)
class NoisyCopy:
    """A tabulated conditional with one parameter: it copies its binary parent, and flips it with some probability."""

    variable: str
    parents: tuple
    flip_probability: float = 0.25
    states = (0, 1)

    def tabulate(self, parent_states):
        return np.where(np.eye(2), 1 - self.flip_probability, self.flip_probability)

    def fit_parameters(self, values, parents, weights):
        return replace(self, flip_probability=np.average(values != parents.assignments, weights=weights))

    def parameter_count(self, parent_states):
        return 1


@hookimpl
def sepset_types():
    return [Poisson]


def enumerate_posterior(model, evidence, grids):
    """Return the assignments of all variables as columns by name, and their joint density with the evidence.

    `grids` has, for each unobserved numeric variable, equally spaced points that cover its support.
    """
    axes = []
    volume = 1.0
    for name in model.variables:
        labels = model.states.get(name)
        if name in evidence:
            axes.append([labels.index(evidence[name]) if labels else evidence[name]])
        else:
            axes.append(range(len(labels)) if labels else grids[name])
            volume *= 1 if labels else grids[name][1] - grids[name][0]
    columns = dict(zip(model.variables, (grid.ravel().astype(float) for grid in np.meshgrid(*axes)), strict=True))
    weights = np.full(len(columns[model.variables[0]]), float(volume))
    for name, conditional in model.conditionals.items():
        parent_states = [model.states.get(parent, ()) for parent in conditional.parents]
        parent_columns = np.reshape([columns[parent] for parent in conditional.parents], (-1, weights.size))
        parents = ParentValues(parent_states, parent_columns.T)
        values = columns[name].astype(int) if conditional.states else columns[name]
        if hasattr(conditional, "compute_log_density"):
            weights *= np.exp(conditional.compute_log_density(values, parents))
            continue
        rows = conditional.tabulate(parent_states)[parents.assignments]
        if conditional.states:
            weights *= rows[np.arange(values.size), values]
        else:
            weights *= stats.norm.pdf(values, rows[:, 0] + (rows[:, 2:] * parents.continuous).sum(axis=1), rows[:, 1])
    return columns, weights


def build_clinic_network():
    """Return a network with a density of each type, on discrete, continuous and count parents."""
    coefficients = np.array([[0, -1, 0.5], [0, 0.5, -1], [0, 0.8, -0.4], [0, 0.1, 0.2]])
    return ss.BayesianNetwork(
        [
            ss.CPT("Sex", ["f", "m"], [0.45, 0.55]),
            ss.CPT("Group", ["a", "b", "c"], [[0.2, 0.3, 0.5], [0.6, 0.3, 0.1]], ["Sex"]),
            ss.Gaussian("Age", ["Sex"], intercept=[0.0, 0.5], sd=[1.0, 0.8]),
            Poisson("Visits", ["Sex", "Age", "Group"], np.log([1, 2, 4, 3, 1.5, 0.5]), [0.3]),
            Softmax("Outcome", ("well", "ill", "worse"), ("Age", "Sex", "Visits"), coefficients),
            ss.CPT("Test", ["negative", "positive"], [[0.9, 0.1], [0.3, 0.7], [0.1, 0.9]], ["Outcome"]),
            ss.Gaussian("Cost", ["Visits", "Test"], intercept=[0.0, 2.0], weights=[0.5], sd=1.5),
        ]
    )


CLINIC_GRIDS = {"Age": np.linspace(-6, 6, 25), "Visits": np.arange(40.0), "Cost": np.linspace(-9, 30, 40)}


def build_poisson_hmm(length, rates=(1.0, 8.0), stay=0.9):
    transition = ss.CPT("State", [0, 1], [[stay, 1 - stay], [1 - stay, stay]], ["State[t-1]"])
    emission = Poisson("Count", ["State"], np.log(rates))
    return ss.BayesianNetwork([ss.Plate("t", length, [transition, emission], [ss.CPT("State", [0, 1], [0.5, 0.5])])])

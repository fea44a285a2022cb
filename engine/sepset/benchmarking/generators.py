"""Models and frames of any size, which depend only on the arguments of their generators."""

from __future__ import annotations

from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from sepset.inference.api import infer
from sepset.models.base import Model
from sepset.models.bayesian import BayesianNetwork
from sepset.models.cpt import CPT
from sepset.models.factor import Factor
from sepset.models.gaussian import Gaussian
from sepset.models.markov import MarkovNetwork
from sepset.models.pairwise import PairwiseMRF
from sepset.models.plates import Plate
from sepset.utils.typing import Floats

if TYPE_CHECKING:
    import pandas as pd


def generate_network(variable_count: int, window_size: int) -> BayesianNetwork:
    """Generate a discrete network in which each variable has two to four states, and up to three parents.

    Parameters
    ----------
    variable_count : int
        The number of variables, which are named "v0", "v1" and so on. Their labels are "s0", "s1" and so on.
    window_size : int
        The number of preceding variables from which the parents are drawn. It bounds the treewidth.

    Returns
    -------
    BayesianNetwork
        The network.
    """
    rng = np.random.default_rng(variable_count)
    state_counts = rng.integers(2, 5, variable_count)
    conditionals = []
    for child in range(variable_count):
        candidates = rng.permutation(range(max(child - window_size, 0), child))
        parents = candidates[: rng.integers(1, 4)].astype(int)
        table = rng.dirichlet(np.ones(state_counts[child]), tuple(state_counts[parents]))
        labels = [f"s{state}" for state in range(state_counts[child])]
        conditionals.append(CPT(f"v{child}", labels, table, [f"v{parent}" for parent in parents]))
    return BayesianNetwork(conditionals)


def generate_sparse_gaussian(variable_count: int, window_size: int, parent_count: int = 3) -> BayesianNetwork:
    """Generate a linear Gaussian network.

    Parameters
    ----------
    variable_count : int
        The number of variables, which are named 0, 1 and so on.
    window_size : int
        The number of preceding variables from which the parents are drawn.
    parent_count : int, default 3
        The largest number of parents.

    Returns
    -------
    BayesianNetwork
        The network.
    """
    rng = np.random.default_rng(variable_count)
    conditionals = []
    for variable in range(variable_count):
        parents = set()
        for _ in range(parent_count if variable else 0):
            parents.add(variable - 1 - int(rng.integers(min(variable, window_size))))
        weights = rng.uniform(-0.5, 0.5, len(parents))
        intercept, sd = rng.uniform(0.5, 1.5, 2)
        conditionals.append(Gaussian(variable, sorted(parents), intercept=intercept, weights=weights, sd=sd))
    return BayesianNetwork(conditionals)


def generate_hmm_tables(state_count: int, symbol_count: int = 16) -> tuple[Floats, Floats, Floats]:
    """Generate the tables of a hidden Markov model.

    Parameters
    ----------
    state_count : int
        The number of hidden states.
    symbol_count : int, default 16
        The number of observable symbols.

    Returns
    -------
    tuple of ndarray
        The first three arguments of `generate_hmm`.
    """
    rng = np.random.default_rng(state_count)
    initial_probabilities, *transitions = rng.dirichlet(np.ones(state_count), state_count + 1)
    return initial_probabilities, np.array(transitions), rng.dirichlet(np.ones(symbol_count), state_count)


def generate_hmm(initial_probabilities: Any, transitions: Any, emissions: Any, step_count: int) -> BayesianNetwork:
    """Build a hidden Markov model with the plate variables "State" and "Symbol".

    Parameters
    ----------
    initial_probabilities : array_like of shape (state_count,)
        The distribution of the first state.
    transitions : array_like of shape (state_count, state_count)
        The distribution of the next state, for each state.
    emissions : array_like of shape (state_count, symbol_count)
        The distribution of the symbol, for each state.
    step_count : int
        The length of the plate.

    Returns
    -------
    BayesianNetwork
        The network.
    """
    states = range(len(initial_probabilities))
    step_conditionals = [
        CPT("State", states, transitions, ["State[t-1]"]),
        CPT("Symbol", range(len(emissions[0])), emissions, ["State"]),
    ]
    initial_conditional = CPT("State", states, initial_probabilities)
    return BayesianNetwork([Plate("t", step_count, step_conditionals, first=[initial_conditional])])


def generate_markov_grid(side_length: int) -> MarkovNetwork:
    """Generate a binary grid with a factor of normally distributed energies on each edge.

    Parameters
    ----------
    side_length : int
        The number of rows and of columns.

    Returns
    -------
    MarkovNetwork
        The grid.
    """
    rng = np.random.default_rng(side_length)
    variables = np.arange(side_length * side_length).reshape(side_length, side_length)
    edges = [edge for row_or_column in (*variables, *variables.T) for edge in pairwise(row_or_column)]
    return MarkovNetwork([Factor.from_energy(edge, rng.normal(size=(2, 2))) for edge in edges])


def generate_pairwise_grid(side_length: int, label_count: int) -> PairwiseMRF:
    """Generate a grid with normally distributed energies, and a separate table on each edge.

    Parameters
    ----------
    side_length : int
        The number of rows and of columns.
    label_count : int
        The number of labels.

    Returns
    -------
    PairwiseMRF
        The grid.
    """
    rng = np.random.default_rng(side_length)
    edge_count = 2 * side_length * (side_length - 1)
    pair_energy = 0.7 * rng.normal(size=(edge_count, label_count, label_count))
    return PairwiseMRF.grid(rng.normal(size=(side_length, side_length, label_count)), pair_energy)


def generate_ising_grid(side_length: int, coupling: float, field_sd: float = 0.0) -> PairwiseMRF:
    """Generate an Ising grid with open boundaries. The label 0 is the spin -1.

    Parameters
    ----------
    side_length : int
        The number of rows and of columns.
    coupling : float
        The coupling over the temperature. An infinite grid is ordered above 0.4407.
    field_sd : float, default 0.0
        The standard deviation of the normally distributed fields, over the temperature.

    Returns
    -------
    PairwiseMRF
        The grid.
    """
    fields = field_sd * np.random.default_rng(side_length).normal(size=(side_length, side_length, 1))
    return PairwiseMRF.grid(fields * [1, -1], [[-1, 1], [1, -1]], coupling)


def sample_cases(model: Model, row_count: int, missing_fraction: float, backend: str | None = None) -> pd.DataFrame:
    """Draw a frame from a model, and remove cells at random.

    Parameters
    ----------
    model : Model
        The model.
    row_count : int
        The number of rows.
    missing_fraction : float
        The probability that a cell is missing.
    backend : str, optional
        The backend that draws the rows. By default, the cheapest exact one.

    Returns
    -------
    pandas.DataFrame
        A column for each variable.
    """
    frame = infer(model, backend).sample(row_count, seed=0)
    rng = np.random.default_rng(2)
    for name in frame:
        frame[name] = frame[name].mask(rng.random(row_count) < missing_fraction)
    return frame

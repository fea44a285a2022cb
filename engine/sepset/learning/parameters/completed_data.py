"""Fits to rows whose missing values are imputed, as structural EM needs them."""

from sepset.data.sharded_data import ShardedData
from sepset.data.training_data import TrainingData
from sepset.learning.parameters.selection import get_learner_data, iter_automatic_learners, run_learner
from sepset.learning.parameters.tied_tables import TiedTables
from sepset.models.bayesian import BayesianNetwork
from sepset.plugin import FitSettings
from sepset.utils.typing import Floats


def fit_completed_data(
    tables: TiedTables, data: TrainingData | ShardedData, settings: FitSettings, grids: Floats
) -> tuple[Floats, Floats]:
    """Fit `tables.model` with a registered learner, and return its probabilities and its Gaussian parameters.

    `grids` is the resolution of the observed values, which the imputed ones would hide.
    """
    data = ShardedData.from_rows(data, settings.options).replace_grids(grids)
    learner = next(iter_automatic_learners(tables.model, data, settings), None)
    fit_tied_tables = getattr(learner, "fit_tied_tables", None)
    if learner is not None and fit_tied_tables is not None:
        probabilities, gaussian_parameters = fit_tied_tables(tables, get_learner_data(learner, data), settings)
        return probabilities, gaussian_parameters
    fitted_model, _ = run_learner(tables.model, data, settings)
    assert isinstance(fitted_model, BayesianNetwork)
    fitted_tables = TiedTables(fitted_model, settings)
    return fitted_tables.probabilities, fitted_tables.gaussian_parameters

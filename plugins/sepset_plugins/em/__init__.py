"""The learner `em`: counting and expectation-maximization for Bayesian networks."""

from typing import Any

from sepset import BayesianNetwork, Model, toolkit
from sepset.plugin import Declined, FitInfo, FitSettings, Learner, hookimpl


class EMLearner:
    """Bayesian networks by counting, or by EM if a missing value has an observed child."""

    name = "em"
    options = ("fixed", "update", "backend")
    continuous = True
    automatic = True
    sharded = True

    def assess(self, model: Model, data: toolkit.ShardedData, settings: FitSettings) -> Declined | None:
        """Accept a Bayesian network."""
        return None if isinstance(model, BayesianNetwork) else Declined("it needs a BayesianNetwork")

    def fit(self, model: Model, data: toolkit.ShardedData, settings: FitSettings) -> tuple[Model, FitInfo]:
        """Return the network of maximum posterior density, and the report of the fit."""
        from sepset_plugins.em.driver import fit_network

        assert isinstance(model, BayesianNetwork)
        if not all(map(toolkit.is_built_in, model.network_arrays.conditionals)):
            from sepset_plugins.em.conditionals.partition import fit_plugin_network

            return fit_plugin_network(model, data, settings)
        return fit_network(model, data, settings)

    def fit_tied_tables(
        self, tables: toolkit.TiedTables, data: toolkit.ShardedData, settings: FitSettings
    ) -> tuple[Any, Any]:
        """Return the probabilities and the Gaussian parameters that fit complete rows."""
        from sepset_plugins.em.steps import EMSteps

        parameters, _ = EMSteps(tables, data, settings).complete_case_fit
        return parameters.probabilities, parameters.gaussian_parameters


@hookimpl
def sepset_learners() -> list[Learner]:
    """Register the learner."""
    return [EMLearner()]

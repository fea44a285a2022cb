"""The learners `likelihood` and `pseudo-likelihood`, for undirected models, chain graphs and conditional fits."""

from sepset import CPT, BayesianNetwork, ChainGraph, LogLinear, MarkovNetwork, Model, PairwiseMRF, toolkit
from sepset.plugin import Declined, FitInfo, FitSettings, Learner, hookimpl

_NETWORK_LEARNER_NAME = "em"


class LikelihoodLearner:
    """Undirected models, chain graphs and conditional fits, by L-BFGS on the likelihood."""

    name = "likelihood"
    options = ("given", "fixed", "update", "l1", "l2", "backend")
    continuous = True
    automatic = True
    sharded = True

    def assess(self, model: Model, data: toolkit.ShardedData, settings: FitSettings) -> Declined | None:
        """Accept the built-in model classes. A joint fit of a Bayesian network is accepted only by name."""
        if isinstance(model, ChainGraph):
            return None
        if not isinstance(model, BayesianNetwork):
            return _assess_undirected_model(model)
        if {"l1", "l2"}.intersection(settings.requested_options):
            return Declined("l1 and l2 are for undirected models. The tables of a Bayesian network take prior=")
        if not settings.given:
            return None if settings.method else Declined(f"it leaves Bayesian networks to {_NETWORK_LEARNER_NAME!r}")
        if all(isinstance(declaration, CPT) for declaration in model.declarations):
            return None
        return Declined(
            "a conditional fit of a Bayesian network supports only CPTs, without plates, compact conditionals or "
            "Gaussians. Fit model.to_markov() instead"
        )

    def fit(self, model: Model, data: toolkit.ShardedData, settings: FitSettings) -> tuple[Model, FitInfo]:
        """Return the model of maximum penalized likelihood, and the report of the fit."""
        if isinstance(model, BayesianNetwork) and not settings.given:
            return toolkit.run_learner(model, data, settings._replace(method=_NETWORK_LEARNER_NAME))
        from sepset_plugins.gradient_fit.likelihood import maximize_likelihood

        if isinstance(model, BayesianNetwork):
            chain_graph, info = maximize_likelihood(ChainGraph(model.declarations), data, settings)
            assert isinstance(chain_graph, ChainGraph)
            return BayesianNetwork(chain_graph.parts), info
        return maximize_likelihood(model, data, settings)


class PseudoLikelihoodLearner:
    """Undirected models of any treewidth, by L-BFGS on the pseudo-likelihood."""

    name = "pseudo-likelihood"
    options = ("given", "l1", "l2")
    automatic = True
    sharded = True

    def assess(self, model: Model, data: toolkit.ShardedData, settings: FitSettings) -> Declined | None:
        """Accept the built-in undirected model classes."""
        if isinstance(model, BayesianNetwork | ChainGraph):
            return Declined("it requires an undirected model. Omit method, or fit model.to_markov()")
        return _assess_undirected_model(model)

    def fit(self, model: Model, data: toolkit.ShardedData, settings: FitSettings) -> tuple[Model, FitInfo]:
        """Return the model of maximum penalized pseudo-likelihood, and the report of the fit."""
        from sepset_plugins.gradient_fit.pseudo_likelihood import maximize_pseudo_likelihood

        return maximize_pseudo_likelihood(model, data, settings)


def _assess_undirected_model(model: Model) -> Declined | None:
    if isinstance(model, MarkovNetwork | PairwiseMRF | LogLinear):
        return None
    return Declined(f"it does not know the parameters of a {type(model).__name__}. Fit model.to_markov() instead")


@hookimpl
def sepset_learners() -> list[Learner]:
    """Register the learners. The likelihood is tried first."""
    return [LikelihoodLearner(), PseudoLikelihoodLearner()]

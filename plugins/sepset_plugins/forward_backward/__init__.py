"""The `forward-backward` backend: inference in hidden Markov models, directly on their plates."""

from typing import Any

import sepset as ss
from sepset.plugin import Assessment, Cost, Declined, Options, Solver, hookimpl
from sepset_plugins.forward_backward.hmm_detection import detect_hmm

_QUERY_TYPES = (ss.queries.Marginals, ss.queries.LogPartition, ss.queries.MPE, ss.queries.Sample)
_OVERHEAD_OPERATIONS = 1e5  # spent in Python


class ForwardBackwardBackend:
    """Exact. Hidden Markov models that are written with plates, without unrolling them."""

    name = "forward-backward"
    continuous = True
    options = ("seed",)

    def assess(self, model: ss.Model, query: ss.queries.Query[Any], options: Options) -> Assessment:
        """Return the cost of `query`, or decline if `model` is not a hidden Markov model."""
        hmm = detect_hmm(model)
        if isinstance(hmm, Declined):
            return hmm
        if type(query) not in _QUERY_TYPES or (type(query) is ss.queries.MPE and model.domain.has_continuous):
            return Declined("it supports only marginals, the probability of evidence, samples, and the discrete MPE")
        state_count = len(hmm.state_variable.labels)
        step_count = hmm.state_variable.size
        draw_count = getattr(query, "count", 0)
        # The matrix product processes eight states per instruction.
        step_operations = state_count * (state_count / 8 + 2 + draw_count * 10) + 20
        memory = 40.0 * step_count * (state_count + 8)
        return Cost(_OVERHEAD_OPERATIONS + step_count * step_operations, memory, exact=True, any_evidence=True)

    def prepare(self, model: ss.Model, options: Options) -> Solver:
        """Return the solver for `model`, and import the kernels."""
        from sepset_plugins.forward_backward.solver import HMMSolver

        hmm = detect_hmm(model)
        assert not isinstance(hmm, Declined)
        return HMMSolver(hmm)


@hookimpl
def sepset_backends() -> list[ForwardBackwardBackend]:
    """Register the `forward-backward` backend."""
    return [ForwardBackwardBackend()]

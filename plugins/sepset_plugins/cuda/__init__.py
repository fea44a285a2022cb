"""The backends for NVIDIA GPUs, which `device="cuda"` enables. They need the extra `cuda`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import sepset as ss
from sepset import toolkit
from sepset.plugin import Assessment, Declined, ExpectationEngine, Options, Solver, hookimpl
from sepset_plugins.cuda.device import check_gpu, require_gpu

if TYPE_CHECKING:
    from sepset_kernels.jit import Codes, Floats


class _CudaBackend:
    """The attributes that all the backends share. Their modules import the compiler, and so are loaded on demand."""

    device = "cuda"
    require_device = staticmethod(require_gpu)


class CudaExactBackend(_CudaBackend):
    """Exact. Runs the plans of junction-tree and elimination on a GPU."""

    name = "cuda-exact"
    accelerates = ("junction-tree", "elimination")
    options = ("seed",)

    def assess(self, model: ss.Model, query: ss.queries.Query[Any], options: Options) -> Assessment:
        """Return a lower bound on the cost of `query`, and defer planning until it is needed."""
        refusal = check_gpu()
        if refusal is not None:
            return refusal
        from sepset_plugins.cuda.exact import assess_query

        return assess_query(model, query, options, is_named=options.backend == self.name)

    def prepare(self, model: ss.Model, options: Options) -> Solver:
        """Return the solver for `model`."""
        from sepset_plugins.cuda.exact import CudaExactSolver

        return CudaExactSolver(model, options)

    def create_expectation_engine(
        self, form: toolkit.ArrayForm, codes: Codes, weights: Floats, options: Options
    ) -> ExpectationEngine | Declined:
        """Return an engine that runs the batched plan of the rows on the GPU."""
        refusal = check_gpu()
        if refusal is not None:
            return refusal
        from sepset_plugins.cuda.runner import CudaRunner, check_state_counts

        return check_state_counts(form.sizes) or toolkit.BatchedPlan(form, codes, weights, options, CudaRunner)


class CudaLoopyBPBackend(_CudaBackend):
    """Approximate. The marginals of a pairwise model by belief propagation on a GPU."""

    name = "cuda-loopy-bp"
    accelerates = ("loopy-bp",)
    options = ("seed", "iterations", "time_limit", "tolerance", "damping")

    def assess(self, model: ss.Model, query: ss.queries.Query[Any], options: Options) -> Assessment:
        """Return the cost of `query` if this backend or `loopy-bp` is named."""
        refusal = check_gpu()
        if refusal is not None:
            return refusal
        from sepset_plugins.cuda.loopy_bp import assess_query

        return assess_query(model, query, options, is_named=options.backend == self.name)

    def prepare(self, model: ss.Model, options: Options) -> Solver:
        """Return the solver for `model`."""
        from sepset_plugins.cuda.loopy_bp import CudaLoopyBPSolver

        return CudaLoopyBPSolver(model, options, allows_fallback=options.backend != self.name)


class CudaGibbsBackend(_CudaBackend):
    """Approximate. Markov chains on a pairwise model, with single-site updates on a GPU."""

    name = "cuda-gibbs"
    accelerates = ("gibbs",)
    options = ("seed", "samples", "iterations", "time_limit", "tolerance", "chains")

    def assess(self, model: ss.Model, query: ss.queries.Query[Any], options: Options) -> Assessment:
        """Return the cost of `query` if this backend or `gibbs` is named."""
        refusal = check_gpu()
        if refusal is not None:
            return refusal
        from sepset_plugins.cuda.gibbs import assess_query

        return assess_query(model, query, options, is_named=options.backend == self.name)

    def prepare(self, model: ss.Model, options: Options) -> Solver:
        """Return the solver for `model`."""
        from sepset_plugins.cuda.gibbs import CudaGibbsSolver

        return CudaGibbsSolver(model, options, allows_fallback=options.backend != self.name)


@hookimpl
def sepset_backends() -> list[_CudaBackend]:
    """Register the GPU backends."""
    return [CudaExactBackend(), CudaGibbsBackend(), CudaLoopyBPBackend()]

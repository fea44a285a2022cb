"""The list of the toolkit's stable exports."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sepset.approximate.cost_estimates import APPROXIMATION_NOT_REQUESTED, BACKEND_NOT_NAMED
    from sepset.data.evidence import Evidence
    from sepset.exact.cpu_workspace import load_leaf_tables
    from sepset.exact.output_spec import OutputSpec, get_output_spec
    from sepset.exact.plan import ContractionStep, Plan
    from sepset.exact.planner import Planner, get_frame_planner, get_general_planner, get_query_planner
    from sepset.exact.runner import PlanRunner, ResourceLimits
    from sepset.exact.workspace import LinearRangeError, Workspace, normalize_root_table
    from sepset.inference.delegation import delegate_query
    from sepset.learning.expectation.batched_plan import BatchedPlan
    from sepset.learning.expectation.engines import create_expectation_engine
    from sepset.learning.parameters.selection import run_learner
    from sepset.models.array_form import ArrayForm
    from sepset.runtime.budget import Budget
    from sepset.runtime.cache import LastResult, TypedCache
    from sepset.runtime.progress import ProgressBar
    from sepset.runtime.thread_pool import ThreadPool
    from sepset.sampling.checked_samplers import SamplerOutputError
    from sepset.sampling.sampler_backend import SamplingSolver
    from sepset.utils.numerics import log_allowing_zero, log_sum_exp

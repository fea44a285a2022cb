"""The list of the toolkit's provisional exports, which may change between releases."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sepset.approximate.cost_estimates import (
        FALLBACK_THRESHOLD_OPERATIONS,
        GraphSolver,
        answer_impossible_evidence,
        assess_approximate_backend,
        check_lowering_memory,
        check_planning_feasibility,
        estimate_graph_bytes,
        estimate_min_planning_operations,
        validate_damping,
    )
    from sepset.approximate.factor_graph import FactorGraph, label_components, to_array_form
    from sepset.approximate.initial_states import (
        find_initial_states,
        generate_mode_candidates,
        get_start_codes,
        list_label_swaps,
        sample_posterior_states,
    )
    from sepset.approximate.local_search import Incumbent, LocalSearch
    from sepset.approximate.markov_chains import ChainBatch, MCMCMoves, create_generator_state
    from sepset.approximate.mcmc_context import MCMCContext
    from sepset.approximate.message_passing import MessagePassingState
    from sepset.approximate.mini_buckets import WeightedMiniBuckets
    from sepset.approximate.sweep_budget import SweepBudget, iterate_sweeps
    from sepset.approximate.sweep_schedule import SweepSchedule, SweepSummary, allocate_thread_scratch, plan_sweep
    from sepset.data.sharded_data import ShardedData
    from sepset.exact.forward_backward import ForwardBackwardRunner
    from sepset.exact.gaussian_density import compute_gaussian_log_densities
    from sepset.exact.output_spec import get_query_variables
    from sepset.exact.planning_memory import check_planning_memory
    from sepset.exact.sparse_qr import compute_sparsity_pattern, find_fill_reducing_order
    from sepset.inference.delegation import SubquerySolver
    from sepset.inference.densities.blocks import HiddenBlocks
    from sepset.inference.densities.completions import CompletedRows, Completions, complete_families
    from sepset.inference.densities.forward_sampling import ForwardSampler
    from sepset.inference.densities.network import DensityNetwork
    from sepset.inference.densities.placeholders import (
        build_placeholder,
        compute_placeholder_log_densities,
        replace_with_placeholders,
    )
    from sepset.inference.registered_samplers import find_samplers
    from sepset.io.parsing.block_errors import PROPERTY_PATTERN
    from sepset.io.parsing.expression_evaluator import (
        ExpressionEvaluator,
        ExpressionLanguage,
        select_by_condition,
        select_by_index,
    )
    from sepset.io.parsing.expression_operators import (
        COMMON_FUNCTIONS,
        LabelValue,
        add_gaussian_noise,
        add_values,
        as_number,
        check_nonnegative,
        compare_values,
        wrap_numeric_function,
        wrap_reduction,
    )
    from sepset.io.parsing.expression_parser import ExpressionNode, GenieParser, HuginParser
    from sepset.io.parsing.float_parsing import may_underflow, parse_floats
    from sepset.io.parsing.lazy_format import LazyFormat
    from sepset.io.parsing.limits import LONG_TEXT_CHARACTERS, MAX_LIST_CHARACTERS, describe_long_list
    from sepset.io.parsing.network_builder import NetworkBuilder
    from sepset.io.parsing.network_export import (
        MAX_SMALL_TABLE_ENTRIES,
        ExportedNode,
        NoisyMaxParameters,
        assign_identifiers,
        compute_node_positions,
        export_nodes,
        format_gaussian_mean,
        format_nested_array,
        is_identifier_for,
        quote_string,
    )
    from sepset.io.parsing.probability_blocks import (
        PROBABILITY_BLOCK_PATTERN,
        add_probability_block,
        collect_probability_block,
        create_block_builder,
    )
    from sepset.io.parsing.table_layouts import measure_column_error, measure_row_error, reverse_axes
    from sepset.io.parsing.tokenizer import TOKEN_PATTERN, SourceText, unescape_string
    from sepset.io.parsing.xml_document import XmlDocument, encode_xml_lines
    from sepset.io.serialization import to_stored_data
    from sepset.learning.expectation.continuous_summary import summarize_continuous_variables
    from sepset.learning.expectation.counting import (
        build_graph_from_form,
        build_table_graph,
        compute_incident_factor_mask,
        compute_log_score,
        compute_slot_factors,
        compute_start_offsets,
        concatenate_ranges,
        count_block_entries,
        count_entries,
        count_observed_entries,
    )
    from sepset.learning.expectation.engines import RowPartitions
    from sepset.learning.expectation.expected_counts import DiscreteEStep
    from sepset.learning.expectation.full_conditionals import FullConditionals, estimate_pseudo_likelihood_operations
    from sepset.learning.expectation.gaussian_prior import GaussianPrior, PriorSpecification
    from sepset.learning.expectation.hybrid_plans import HybridEStep
    from sepset.learning.expectation.majority_values import find_group_ties
    from sepset.learning.expectation.regression import RegressionLayout
    from sepset.learning.expectation.resolution import (
        compute_column_scales,
        compute_min_sds,
        compute_resolution_sds,
        is_constant,
        measure_grids,
    )
    from sepset.learning.optimize.convergence import (
        DEFAULT_TOLERANCE,
        Iterate,
        OptimizationRun,
        RestartingRun,
        select_best_run,
        split_trace,
    )
    from sepset.learning.optimize.lbfgs import CONVERGENCE_WINDOW_ITERATIONS, Penalties, maximize_lbfgs
    from sepset.learning.optimize.line_search import RejectedStep, search_by_backtracking
    from sepset.learning.optimize.stationarity import (
        STATIONARITY_WINDOW_ITERATIONS,
        EstimatedStep,
        StationaryRun,
        is_stationary,
    )
    from sepset.learning.parameters.tied_tables import (
        TiedTables,
        assign_table_priors,
        find_conditional_members,
        reshape_prior,
    )
    from sepset.models.conditional import get_shared_conditional
    from sepset.models.factor import build_factor_from_log_values, build_unchecked_factor
    from sepset.models.parent_values import expand_assignments
    from sepset.models.plates import map_conditionals
    from sepset.models.rounding import NEGATIVE_TOLERANCE
    from sepset.models.sufficient_statistics import (
        ContinuousSummary,
        CountStatistics,
        NetworkStatistics,
        RegressionMoments,
        require_statistics_sizes,
    )
    from sepset.models.table_validation import MAX_ENERGY
    from sepset.models.tabulation import create_evaluator, fit_conditional, is_built_in
    from sepset.results.densities import compute_moments
    from sepset.runtime.blas_threads import limit_blas_threads
    from sepset.runtime.options import validate_non_negative
    from sepset.runtime.shards.base import Shards
    from sepset.sampling.sampler_backend import warn_about_skipped_sampler
    from sepset.sampling.weighted_draws import WeightedDraws, collect_weighted_draws
    from sepset.utils.connected_components import label_connected_components
    from sepset.utils.numerics import MAX_GAUSSIAN_MAGNITUDE, allocate_aligned_zeros, get_code_dtype

"""Comparisons of sampling and message passing. A slow peer runs a fraction of the job, and its time is scaled up."""

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

import sepset as ss
from benchmarks import workloads
from benchmarks.compare import peers
from benchmarks.compare.gpu_peers import build_pgmax_run
from benchmarks.compare.harness import Comparison, ComparisonJob, Implementation, ReportJob
from benchmarks.compare.scaling import measure_job
from benchmarks.compare.timing import print_header, print_row
from benchmarks.scaling.message_passing import ADDITIONAL_JOBS
from sepset.runtime.resources import get_usable_cpu_count

_ROW_COUNT = 200_000
_PEER_DRAW_COUNT = 10_000
_SPIN_GLASS_SWEEP_COUNT = 1000
_BP_ITERATION_COUNT = 200
_BP_DAMPING = 0.5
_MAX_PRODUCT_COUPLING = 0.3  # weak enough for nearly all messages to converge, so that the answers can be compared


def _ignore_warnings(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap `function`, since these jobs fix the amount of work whether or not it converges."""

    def call_function(argument: Any) -> Any:
        with warnings.catch_warnings(action="ignore"):
            return function(argument)

    return call_function


def _build_sepset_marginals(model: ss.Model, backend: str, **options: Any) -> Implementation:
    def compute_marginals(evidence: Any) -> Any:
        return ss.infer(model, backend, **options).marginals(evidence).flat

    return Implementation(_ignore_warnings(compute_marginals), np.asarray)


def compare_ancestral_sampling(name: str) -> Comparison:
    model = workloads.load_network(name)

    def compute_frequencies(code_columns: list[Any]) -> Any:
        frequencies = []
        for codes, state_count in zip(code_columns, model.domain.sizes, strict=True):
            frequencies.append(np.bincount(codes, minlength=state_count) / len(codes))
        return np.concatenate(frequencies)

    def build_pyagrum() -> Implementation:
        network = peers.to_pyagrum_network(model)
        generator = peers.import_pyagrum(2).BNDatabaseGenerator(network)
        generator.network = network  # the generator does not keep it alive

        def extract_frequencies(_: Any) -> Any:
            frame = generator.to_pandas(with_labels=False)
            return compute_frequencies([frame[variable].to_numpy(int) for variable in model.variables])

        return Implementation(
            lambda _: generator.drawSamples(_PEER_DRAW_COUNT), extract_frequencies, scale=_ROW_COUNT / _PEER_DRAW_COUNT
        )

    implementation = Implementation(
        lambda model_copy: ss.infer(model_copy).sample(_ROW_COUNT),
        lambda frame: compute_frequencies([column.cat.codes for _, column in frame.items()]),
        lambda _: workloads.copy_network(model),
    )
    return Comparison([None], lambda: implementation, {"pyAgrum": [build_pyagrum]}, tolerance=0.03)


def _build_pyagrum_sampler(model: Any, engine_name: str, draw_count: int) -> Implementation:
    network = peers.to_pyagrum_network(model)
    gum = peers.import_pyagrum(2)

    def estimate_marginals(evidence: dict[Any, int]) -> Any:
        gum.initRandom(1)  # the error of its few draws is close to the tolerance, so make it reproducible
        engine = getattr(gum, engine_name)(network)
        engine.setEvidence(evidence)
        engine.setEpsilon(1e-300)
        engine.setMinEpsilonRate(0)
        engine.setMaxTime(1e6)
        engine.setMaxIter(_PEER_DRAW_COUNT)
        if engine_name == "GibbsSampling":
            engine.setBurnIn(0)
            engine.setDrawnAtRandom(False)
            engine.setNbrDrawnVar(len(model.variables) - len(evidence))
        engine.makeInference()
        assert engine.nbrIterations() == _PEER_DRAW_COUNT
        return np.concatenate([engine.posterior(variable).toarray() for variable in model.variables])

    encode_evidence = partial(peers.encode_evidence, model)
    return Implementation(estimate_marginals, np.asarray, encode_evidence, draw_count / _PEER_DRAW_COUNT)


def compare_likelihood_weighting(name: str) -> Comparison:
    model = workloads.load_network(name)
    draw_count = 1_000_000
    return Comparison(
        [workloads.sample_three_leaves(model)],
        partial(_build_sepset_marginals, model, "ancestral", samples=draw_count),
        {"pyAgrum": [partial(_build_pyagrum_sampler, model, "WeightedSampling", draw_count)]},
        tolerance=0.1,
    )


def compare_gibbs_updates(name: str) -> Comparison:
    model = workloads.load_network(name)
    draw_count = 640_000
    return Comparison(
        [workloads.sample_three_leaves(model)],
        partial(_build_sepset_marginals, model, "gibbs", samples=draw_count, blocks=False, tempering=False),
        {"pyAgrum": [partial(_build_pyagrum_sampler, model, "GibbsSampling", draw_count)]},
        tolerance=0.2,
    )


def compare_spin_glass(side_length: str) -> Comparison:
    model = workloads.generate_spin_glass(int(side_length))
    options = {"iterations": _SPIN_GLASS_SWEEP_COUNT, "blocks": False, "tempering": False}
    chain_count = 32 if model.arrays.state_count < 1 << 16 else 16
    spin_count = len(model.domain)

    def build_dwave() -> Implementation:
        import dimod
        from dwave.samplers import SimulatedAnnealingSampler

        problem = dimod.BQM.from_numpy_vectors(model.unary_energy[:, 1], (*model.edges.T, model.weights), 0, "SPIN")
        run_chain = partial(
            SimulatedAnnealingSampler().sample,
            problem,
            proposal_acceptance_criteria="Gibbs",
            beta_schedule_type="custom",
            beta_schedule=[1.0] * _SPIN_GLASS_SWEEP_COUNT,
            num_reads=1,
        )

        def run_two_chains(_: Any) -> Any:
            with ThreadPoolExecutor(2) as pool:
                return list(pool.map(lambda _: run_chain(), range(2)))

        return Implementation(run_two_chains, lambda runs: [runs[0].first.energy / spin_count], scale=chain_count / 2)

    def estimate_energy_per_spin(_: Any) -> Any:
        draws = ss.infer(model, "gibbs", **options).sample(4)
        return [model.energy(draws).mean() / spin_count]

    implementation = Implementation(
        _ignore_warnings(lambda _: ss.infer(model, "gibbs", **options).marginals()),
        _ignore_warnings(estimate_energy_per_spin),
    )
    return Comparison([None], lambda: implementation, {"dwave-samplers": [build_dwave]}, tolerance=0.02)


def compare_belief_propagation(label_count: str) -> Comparison:
    model = workloads.generate_pairwise_grid(128, int(label_count))
    options = {"iterations": _BP_ITERATION_COUNT, "damping": _BP_DAMPING, "tolerance": 1e-300}

    def build_pgmax() -> Implementation:
        run_bp, get_marginals = build_pgmax_run(model, _BP_ITERATION_COUNT, _BP_DAMPING)
        run_bp()  # graph construction and compilation are not timed
        return Implementation(lambda _: run_bp(), get_marginals)

    sepset_factory = partial(_build_sepset_marginals, model, "loopy-bp", **options)
    return Comparison([None], sepset_factory, {"PGMax": [build_pgmax]}, tolerance=1e-4)


def compare_max_product(label_count: str) -> Comparison:
    """Compare the energy for each variable. One of Sepset's iterations is two sweeps, and one of PGMax's is one."""
    model = workloads.generate_pairwise_grid(128, int(label_count))
    model = model.copy_with_energies(model.unary_energy, _MAX_PRODUCT_COUPLING * model.pair_energy)
    options = {"iterations": _BP_ITERATION_COUNT // 2, "damping": _BP_DAMPING, "tolerance": 1e-300}

    def compute_mean_energy(labels: Any) -> Any:
        return [model.energy(labels.reshape(model.shape)) / len(model.domain)]

    def build_pgmax() -> Implementation:
        run_bp, get_beliefs = build_pgmax_run(model, _BP_ITERATION_COUNT, _BP_DAMPING, temperature=0.0)
        run_bp()  # graph construction and compilation are not timed

        def decode_energy(final_state: Any) -> Any:
            return compute_mean_energy(get_beliefs(final_state).reshape(len(model.domain), -1).argmax(axis=1))

        return Implementation(lambda _: run_bp(), decode_energy)

    implementation = Implementation(
        lambda _: ss.infer(model, "loopy-bp", **options).mpe(), lambda mpe: compute_mean_energy(mpe.to_array())
    )
    return Comparison([None], lambda: implementation, {"PGMax": [build_pgmax]}, tolerance=0.005)


def report_additional_scaling() -> None:
    thread_counts = sorted({1, 2, get_usable_cpu_count()})
    speedup_titles = [f"speedup on {thread_count}" for thread_count in thread_counts[1:]]
    print_header("job", "seconds on one thread", *speedup_titles, "tasks", "serial", "identical")
    for name, build_job in ADDITIONAL_JOBS.items():
        print_row(name, *measure_job(build_job(), thread_counts))


BENCHMARKS = {
    "ancestral": ComparisonJob(
        "200,000 rows into a DataFrame; pyAgrum's generator only draws them, and is timed on 10,000",
        compare_ancestral_sampling,
        networks=("alarm", "andes", "munin", "generated-medium"),
    ),
    "likelihood_weighting": ComparisonJob(
        "All marginals from 1,000,000 weighted draws; pyAgrum is timed on 10,000",
        compare_likelihood_weighting,
        networks=("alarm", "hepar2", "andes", "generated-medium"),
    ),
    "gibbs_updates": ComparisonJob(
        "All marginals from 640,000 sweeps of single-site updates; pyAgrum is timed on 10,000",
        compare_gibbs_updates,
        networks=("sachs", "alarm", "hepar2", "generated-small"),
    ),
    "spin_glass": ComparisonJob(
        "1,000 Gibbs sweeps of 16 chains on a spin glass; dwave-samplers is timed on one chain in each of two threads",
        compare_spin_glass,
        sizes=("256",),
    ),
    "belief_propagation": ComparisonJob(
        "200 damped iterations of loopy BP on a 128 x 128 grid with full tables, by the number of labels",
        compare_belief_propagation,
        sizes=("2", "8"),
    ),
    "max_product": ComparisonJob(
        "200 damped sweeps of max-product on a 128 x 128 grid with full tables, by the number of labels",
        compare_max_product,
        sizes=("2", "8"),
    ),
    "message_passing_scaling": ReportJob("More jobs of message passing on several threads", report_additional_scaling),
}

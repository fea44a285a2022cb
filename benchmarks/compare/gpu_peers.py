"""PGMax and THRML on a grid, on whichever device JAX finds."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import sepset as ss


def build_pgmax_run(
    model: ss.PairwiseMRF, iteration_count: int, damping: float, temperature: float = 1.0
) -> tuple[Callable[[], Any], Any]:
    """Return a function that runs loopy BP and waits, and one that converts its result to flat marginals."""
    import jax.extend
    import jax.lib
    from pgmax import fgraph, fgroup, infer, vgroup

    jax.lib.xla_bridge = jax.extend.backend  # where PGMax still looks for `get_backend`
    variables = vgroup.NDVarArray(num_states=model.unary_energy.shape[1], shape=(len(model.domain),))
    graph = fgraph.FactorGraph(variable_groups=variables)
    scopes = [[variables[first_node], variables[second_node]] for first_node, second_node in model.edges.tolist()]
    graph.add_factors(fgroup.PairwiseFactorGroup(variables_for_factors=scopes, log_potential_matrix=-model.pair_energy))
    inferer = infer.build_inferer(graph.bp_state, backend="bp")
    initial_state = jax.device_put(inferer.init(evidence_updates={variables: -model.unary_energy}))
    run_bp = jax.jit(partial(inferer.run, num_iters=iteration_count, damping=damping, temperature=temperature))

    def get_marginals(final_state: Any) -> Any:
        return np.asarray(infer.get_marginals(inferer.get_beliefs(final_state))[variables]).ravel()

    return lambda: jax.block_until_ready(run_bp(initial_state)), get_marginals


def build_thrml_run(model: ss.PairwiseMRF, sweep_count: int, chain_count: int) -> tuple[Callable[[], Any], Any]:
    """Return a function that runs checkerboard Gibbs sweeps and waits, and one that converts its result to marginals.

    THRML records only the final states, so it does less than Sepset, which counts every sweep. A binary model must be
    a spin glass, for which THRML has a faster sampler.
    """
    import equinox
    import jax
    import thrml

    variable_count, label_count = model.unary_energy.shape
    nodes = [thrml.SpinNode() if label_count == 2 else thrml.CategoricalNode() for _ in range(variable_count)]
    colors = np.indices(model.shape).sum(axis=0).ravel() % 2
    blocks = [thrml.Block([nodes[index] for index in np.flatnonzero(colors == color).tolist()]) for color in (0, 1)]
    all_nodes = thrml.Block(nodes)
    endpoints = [thrml.Block([nodes[index] for index in column]) for column in model.edges.T.tolist()]
    if label_count == 2:
        unary_factor = thrml.models.SpinEBMFactor([all_nodes], jax.numpy.asarray(-model.unary_energy[:, 1]))
        pair_weights = -model.weights * model.pair_energy[1, 1]
        pair_factor = thrml.models.SpinEBMFactor(endpoints, jax.numpy.asarray(pair_weights))
        sampler = thrml.models.SpinGibbsConditional()
    else:
        unary_factor = thrml.models.CategoricalEBMFactor([all_nodes], jax.numpy.asarray(-model.unary_energy))
        pair_factor = thrml.models.SquareCategoricalEBMFactor(endpoints, jax.numpy.asarray(-model.pair_energy))
        sampler = thrml.models.CategoricalGibbsConditional(label_count)
    program = thrml.FactorSamplingProgram(
        thrml.BlockGibbsSpec(blocks, []), [sampler] * 2, [unary_factor, pair_factor], []
    )
    schedule = thrml.SamplingSchedule(n_warmup=sweep_count, n_samples=1, steps_per_sample=1)
    rng = np.random.default_rng(0)
    state_dtype = np.bool_ if label_count == 2 else np.uint8
    initial_states = [
        jax.numpy.asarray(rng.integers(label_count, size=(chain_count, len(block.nodes))).astype(state_dtype))
        for block in blocks
    ]
    keys = jax.random.split(jax.random.key(0), chain_count)

    def run_chain(key: Any, states: Any) -> Any:
        return thrml.sample_states(key, program, schedule, states, [], [all_nodes])[0][0]

    run_chains = equinox.filter_jit(jax.vmap(run_chain))

    def get_marginals(final_states: Any) -> Any:
        states = np.asarray(final_states).astype(np.uint8)
        return np.stack([(states == label).mean(axis=0) for label in range(label_count)], axis=1).ravel()

    return lambda: jax.block_until_ready(run_chains(keys, initial_states)), get_marginals

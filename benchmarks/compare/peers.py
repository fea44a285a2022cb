"""Conversion of Sepset's networks to the models of peer libraries, with identical parameters."""

from importlib.util import find_spec
from typing import Any

import numpy as np

import sepset as ss

HAS_COMPILED_KNOWLEDGE = find_spec("ck") is not None


def import_pyagrum(thread_count: int = 1) -> Any:
    import pyagrum

    pyagrum.setNumberOfThreads(thread_count)
    return pyagrum


def to_pyagrum_network(model: ss.BayesianNetwork) -> Any:
    """Return the network with state codes as its labels, so that pyAgrum never parses a label as an interval."""
    gum = import_pyagrum()
    network = gum.BayesNet()
    for name, labels in model.states.items():
        network.add(gum.LabelizedVariable(name, "", len(labels)))
    for factor in model.factors:
        *parents, child = factor.variables
        for parent in reversed(parents):
            network.addArc(parent, child)
        network.cpt(child).fillWith(factor.values.ravel().tolist())
    return network


def encode_evidence(model: ss.BayesianNetwork, evidence: dict[Any, Any]) -> dict[Any, int]:
    return {name: model.states[name].index(label) for name, label in evidence.items()}


def compile_marginals_program(model: ss.BayesianNetwork, compiler_name: str) -> tuple[Any, dict[Any, Any]]:
    """Return compiled-knowledge's program for all marginals, and its variables by name."""
    from ck.pgm import PGM
    from ck.pgm_circuit.marginals_program import MarginalsProgram
    from ck.pgm_compiler import NamedPGMCompiler

    pgm = PGM()
    variables = {name: pgm.new_rv(str(name), len(labels)) for name, labels in model.states.items()}
    for factor in model.factors:
        *parents, child = (variables[name] for name in factor.variables)
        table = pgm.new_factor(child, *parents).set_dense()
        table.set_iter(np.moveaxis(factor.values, -1, 0).ravel().tolist())
    return MarginalsProgram(NamedPGMCompiler[compiler_name](pgm)), variables

"""Sepset: fast inference, exact or with honest errors, in probabilistic graphical models."""

from typing import TYPE_CHECKING

from sepset.utils.garbage_collection import suspend_garbage_collection
from sepset.utils.lazy_exports import define_lazy_exports

with suspend_garbage_collection():
    from sepset import examples, queries
    from sepset.chain_graph import ChainGraph, Component
    from sepset.data.evidence import Likelihood, OneOf
    from sepset.errors import (
        EvidenceError,
        FormatError,
        ImpossibleEvidence,
        InvalidArgument,
        ModelError,
        NotConverged,
        SepsetError,
        TooCostly,
        Unsupported,
    )
    from sepset.graphs.structure import Structure
    from sepset.inference.api import Inference, infer
    from sepset.inference.independence_tests import factorizes, independencies
    from sepset.io.model_files import read, write
    from sepset.io.pickle_migration import migrate_pickle
    from sepset.io.pickling import from_pickle_data
    from sepset.io.serialization import from_data
    from sepset.models.base import Model
    from sepset.models.bayesian import BayesianNetwork
    from sepset.models.compact_conditionals import Deterministic, NoisyMax, NoisyOr
    from sepset.models.cpt import CPT
    from sepset.models.factor import Factor
    from sepset.models.features import Feature
    from sepset.models.gaussian import Gaussian
    from sepset.models.loglinear import LogLinear
    from sepset.models.markov import MarkovNetwork
    from sepset.models.pairwise import PairwiseMRF
    from sepset.models.plates import Plate
    from sepset.registry import backends

__all__ = [
    "CPT",
    "BayesianNetwork",
    "ChainGraph",
    "Component",
    "Deterministic",
    "EvidenceError",
    "Factor",
    "Feature",
    "FormatError",
    "Gaussian",
    "ImpossibleEvidence",
    "Inference",
    "InvalidArgument",
    "Likelihood",
    "LogLinear",
    "MarkovNetwork",
    "Model",
    "ModelError",
    "NoisyMax",
    "NoisyOr",
    "NotConverged",
    "OneOf",
    "PairwiseMRF",
    "Plate",
    "SepsetError",
    "Structure",
    "TooCostly",
    "Unsupported",
    "backends",
    "check_independence",
    "examples",
    "factorizes",
    "fit",
    "from_data",
    "from_pickle_data",
    "independencies",
    "infer",
    "learn_structure",
    "migrate_pickle",
    "queries",
    "read",
    "read_cases",
    "write",
    "write_cases",
]


if TYPE_CHECKING:
    from sepset.io.csv import read_cases, write_cases
    from sepset.learning.api import fit
    from sepset.learning.structure.api import learn_structure
    from sepset.learning.structure.independence_api import check_independence
else:
    __getattr__, __dir__ = define_lazy_exports(
        __name__,
        {
            "sepset.io.csv": ["read_cases", "write_cases"],
            "sepset.learning.api": ["fit"],
            "sepset.learning.structure.api": ["learn_structure"],
            "sepset.learning.structure.independence_api": ["check_independence"],
        },
    )

"""The unpickler that maps the names of commit 9c57b96 to the present classes, or to placeholders."""

import dataclasses
import os
import pickle
import pkgutil
import struct
import zlib
from functools import partial
from typing import Any

from joblib.numpy_pickle import NumpyUnpickler
from joblib.numpy_pickle_utils import _validate_fileobject_and_memmap

from sepset.errors import FormatError
from sepset.io.pickle_migration import estimators, models
from sepset.io.pickle_migration.placeholders import ObjectPlaceholder, TuplePlaceholder
from sepset.models.pairwise import PairwiseMRF
from sepset.utils.files import FilePath

_REPLACEMENTS: dict[str, Any] = {
    # A string is the present path of a class.
    "sepset.classify.generative:NaiveBayes": "sepset.classify:NaiveBayes",
    "sepset.classify.generative:TreeAugmented": "sepset.classify:TreeAugmented",
    "sepset.classify.logistic:Logistic": "sepset.classify:Logistic",
    "sepset.crf.estimator:SequenceCRF": "sepset.crf:SequenceCRF",
    "sepset.crf.pixels.estimator:PixelCRF": "sepset.crf:PixelCRF",
    "sepset.crf.schemes:Entity": "sepset.crf:Entity",
    "sepset.domain:Domain": "sepset.data.domain:Domain",
    "sepset.domain:Numbered": "sepset.data.domain:IntegerDomain",
    "sepset.evidence:Likelihood": "sepset:Likelihood",
    "sepset.evidence:OneOf": "sepset:OneOf",
    "sepset.inference:Inference": "sepset:Inference",
    "sepset.learning.info:FitInfo": "sepset.models.fit_info:FitInfo",
    "sepset.models.chain_graph:ChainGraph": "sepset:ChainGraph",
    "sepset.models.chain_graph:Component": "sepset:Component",
    "sepset.models.conditional:Renamed": "sepset.models.conditional:RenamedConditional",
    "sepset.models.gates:Deterministic": "sepset:Deterministic",
    "sepset.models.gates:NoisyMax": "sepset:NoisyMax",
    "sepset.models.gates:NoisyOr": "sepset:NoisyOr",
    "sepset.models.cpt:CPT": models.build_cpt,
    "sepset.models.factor:_build": models.build_factor,
    "sepset.crf.skips:capitalised": estimators.DEFAULT_SKIP_RULE,
    "sepset.classify.arrays:NumberReader": ObjectPlaceholder,
    "sepset.classify.naive:NaiveFit": ObjectPlaceholder,
    "sepset.classify.naive:_Normals": ObjectPlaceholder,
    "sepset.crf.derived:Derived": ObjectPlaceholder,
    "sepset.crf.features:_Function": ObjectPlaceholder,
    "sepset.graphs.links:Links": ObjectPlaceholder,
    "sepset.arrays:ArrayForm": TuplePlaceholder,
    "sepset.classify.tables:ClassTables": TuplePlaceholder,
    "sepset.crf.derived:_Plan": TuplePlaceholder,
    "sepset.crf.given:Given": TuplePlaceholder,
    "sepset.crf.pixels.field:Weights": TuplePlaceholder,
    "sepset.crf.pixels.inputs:Scale": TuplePlaceholder,
    "sepset.crf.pixels.reader:Reader": TuplePlaceholder,
    "sepset.crf.tagger:Tagger": TuplePlaceholder,
    "sepset.crf.weights:Bans": TuplePlaceholder,
    "sepset.crf.weights:ChainWeights": TuplePlaceholder,
    "sepset.learning.statistics:Background": TuplePlaceholder,
    "sepset.learning.statistics:Moments": TuplePlaceholder,
    "sepset.learning.statistics:Spreads": TuplePlaceholder,
    "sepset.learning.statistics:Statistics": TuplePlaceholder,
    "sepset.learning.statistics:Totals": TuplePlaceholder,
    "sepset_kernels.tagging:Weights": TuplePlaceholder,
}
"""What replaces each name that has moved, or that was internal. Other names are looked up as usual."""

_PROJECT_PACKAGES = {"sepset", "sepset_kernels", "sepset_plugins"}
_CORRUPTION_ERRORS = (EOFError, IndexError, KeyError, pickle.UnpicklingError, struct.error, zlib.error)


def load_released_pickle(path: FilePath) -> Any:
    """Return the content of the pickle at `path`, as `migrate_pickle` documents."""
    filename = os.fspath(path)
    # joblib's unpickler reads plain pickles too. It has no public way to take a subclass, or to decompress a file.
    with open(filename, "rb") as file, _validate_fileobject_and_memmap(file, filename, None) as (stream, _):
        try:
            return _ReleaseUnpickler(filename, stream, ensure_native_byte_order=True).load()
        except FormatError as error:
            raise FormatError(f"Cannot migrate {filename}: {error}") from None
        except _CORRUPTION_ERRORS as error:
            raise FormatError(f"Cannot migrate {filename}: it is not a pickle, or it is truncated.") from error


class _ReleaseUnpickler(NumpyUnpickler):  # type: ignore[misc]
    """An unpickler that replaces old names, and initializes Sepset's objects instead of copying their attributes."""

    dispatch = NumpyUnpickler.dispatch.copy()

    def find_class(self, module_name: str, name: str) -> Any:
        path = f"{module_name}:{name}"
        if path in _REPLACEMENTS:
            replacement = _REPLACEMENTS[path]
            return pkgutil.resolve_name(replacement) if isinstance(replacement, str) else replacement
        try:
            value = super().find_class(module_name, name)
        except AttributeError, ImportError:
            if _is_project_module(module_name):
                raise _build_unsupported_error(f"{module_name}.{name}") from None
            raise
        return _get_released_attribute if value is getattr else value

    def load_build(self) -> None:
        instance, state = self.stack[-2:]
        if isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict):  # attributes and slots
            state = (state[0] or {}) | state[1]
        if isinstance(state, dict) and _restore_instance(instance, state):
            self.stack.pop()
        else:
            super().load_build()

    dispatch[pickle.BUILD[0]] = load_build


def _is_project_module(module_name: str) -> bool:
    return module_name.partition(".")[0] in _PROJECT_PACKAGES


def _get_released_attribute(owner: Any, name: str) -> Any:
    """Replace `getattr`, through which pickles named the private constructor of `PairwiseMRF`."""
    if name == "_from_parts" and isinstance(owner, type) and issubclass(owner, PairwiseMRF):
        return partial(models.build_pairwise_mrf, owner)
    return getattr(owner, name)


def _restore_instance(instance: Any, state: models.State) -> bool:
    """Initialize `instance` from `state` and return True, or return False if its attributes can be copied."""
    instance_type = type(instance)
    for base_type in instance_type.__mro__:
        if _is_project_module(base_type.__module__) and base_type.__name__ in estimators.DESCRIBERS:
            estimators.restore_estimator(instance, base_type, state)
            return True
        if base_type in models.RESTORERS:
            models.RESTORERS[base_type](instance, state)
            if base_type is not instance_type:  # keep what a subclass has added
                for name in state.keys() - vars(instance).keys() - models.INTERNAL_ATTRIBUTES:
                    vars(instance)[name] = state[name]
            return True
    if instance_type in (ObjectPlaceholder, TuplePlaceholder) or not _is_project_module(instance_type.__module__):
        return False
    if dataclasses.is_dataclass(instance):
        models.restore_dataclass(instance, state)
        return True
    if any(name.startswith("_") for name in state):
        raise _build_unsupported_error(instance_type.__name__)
    return False


def _build_unsupported_error(name: str) -> FormatError:
    return FormatError(
        f"it holds a {name}, which is neither a model nor an estimator, and cannot be rebuilt. "
        "Load the file with commit 9c57b96, and pickle it again without that object."
    )

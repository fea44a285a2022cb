"""The plugin API: the hook marker, and the protocols of the objects that hooks register."""

from typing import TYPE_CHECKING

from sepset.models.conditional import Conditional, DensityConditional, FittableConditional
from sepset.models.parent_values import ParentValues
from sepset.plugin.assessment import Assessment, Cost, Declined, Deferred
from sepset.plugin.backends import Answer, Backend, Solver
from sepset.plugin.formats import Format
from sepset.plugin.hooks import hookimpl
from sepset.plugin.samplers import Chains, ChainStarter, Drawer, Draws, Sampler
from sepset.results.mixture import Mixture
from sepset.runtime.options import Options
from sepset.utils.files import decode, line_error, unpacked
from sepset.utils.lazy_exports import define_lazy_exports
from sepset.utils.names import suggestion

__all__ = [
    "Answer",
    "Assessment",
    "Backend",
    "ChainStarter",
    "Chains",
    "Column",
    "Conditional",
    "Cost",
    "Declined",
    "Deferred",
    "DensityConditional",
    "Drawer",
    "Draws",
    "ExpectationEngine",
    "FitInfo",
    "FitSettings",
    "FittableConditional",
    "Format",
    "IndependenceStatistic",
    "IndependenceTest",
    "Learner",
    "Measure",
    "Mixture",
    "Options",
    "ParentValues",
    "PixelFeature",
    "Regions",
    "Sampler",
    "Score",
    "Search",
    "SearchProblem",
    "Solver",
    "StructureData",
    "Text",
    "TextFeature",
    "TrainingData",
    "decode",
    "hookimpl",
    "line_error",
    "suggestion",
    "unpacked",
]

if TYPE_CHECKING:
    from sepset.plugin.features import PixelFeature, TextFeature
    from sepset.plugin.learners import ExpectationEngine, FitInfo, FitSettings, Learner, TrainingData
    from sepset.plugin.regions import Measure, Regions
    from sepset.plugin.structure import (
        IndependenceStatistic,
        IndependenceTest,
        Score,
        Search,
        SearchProblem,
        StructureData,
    )
    from sepset.plugin.text import Column, Text
else:
    __getattr__, __dir__ = define_lazy_exports(
        __name__,
        {
            "sepset.plugin.features": ["PixelFeature", "TextFeature"],
            "sepset.plugin.learners": ["ExpectationEngine", "FitInfo", "FitSettings", "Learner", "TrainingData"],
            "sepset.plugin.regions": ["Measure", "Regions"],
            "sepset.plugin.structure": [
                "IndependenceStatistic",
                "IndependenceTest",
                "Score",
                "Search",
                "SearchProblem",
                "StructureData",
            ],
            "sepset.plugin.text": ["Column", "Text"],
        },
    )

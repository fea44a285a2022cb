"""Query objects, which `Inference.run` answers. Plugins can define further query classes."""

from sepset.queries.base import Derived, Query
from sepset.queries.rows import (
    FeatureCounts,
    LogLikelihood,
    Predict,
    PredictProba,
    RowCounts,
    RowLogPartition,
    RowQuery,
)
from sepset.queries.single import (
    MPE,
    ExpectedCounts,
    Joint,
    LogEvidence,
    LogPartition,
    MarginalMAP,
    Marginals,
    Sample,
    Top,
    Trace,
)

__all__ = [
    "MPE",
    "Derived",
    "ExpectedCounts",
    "FeatureCounts",
    "Joint",
    "LogEvidence",
    "LogLikelihood",
    "LogPartition",
    "MarginalMAP",
    "Marginals",
    "Predict",
    "PredictProba",
    "Query",
    "RowCounts",
    "RowLogPartition",
    "RowQuery",
    "Sample",
    "Top",
    "Trace",
]

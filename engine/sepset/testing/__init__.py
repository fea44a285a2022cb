"""The conformance kit, which checks plugins against exact results and the rules of their protocols."""

from sepset.registry import plugged_in
from sepset.testing.backends import Check, backend_checks, check_backend
from sepset.testing.catalog import build_model
from sepset.testing.conditionals import check_conditional
from sepset.testing.formats import check_format
from sepset.testing.frames import build_frame
from sepset.testing.independence_tests import check_independence_test
from sepset.testing.learners import check_learner
from sepset.testing.report import ConformanceError, Report
from sepset.testing.scenarios import random_evidence, random_model
from sepset.testing.scores import check_score
from sepset.testing.searches import check_search

__all__ = [
    "Check",
    "ConformanceError",
    "Report",
    "backend_checks",
    "build_frame",
    "build_model",
    "check_backend",
    "check_conditional",
    "check_format",
    "check_independence_test",
    "check_learner",
    "check_score",
    "check_search",
    "plugged_in",
    "random_evidence",
    "random_model",
]

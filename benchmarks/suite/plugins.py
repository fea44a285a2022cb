"""Benchmarks of every installed backend, learner, score and search, on the standard workloads that it accepts."""

import sepset as ss
from sepset import benchmarking

_NAMES_BY_KIND = ss.backends().summaries_by_kind


class Backends(benchmarking.BackendBenchmark):
    names = tuple(_NAMES_BY_KIND["backend"])


class Learners(benchmarking.LearnerBenchmark):
    names = tuple(_NAMES_BY_KIND["learner"])


class Scores(benchmarking.ScoreBenchmark):
    names = tuple(_NAMES_BY_KIND["score"])


class Searches(benchmarking.SearchBenchmark):
    names = tuple(_NAMES_BY_KIND["search"])

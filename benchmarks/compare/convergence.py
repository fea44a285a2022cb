"""The accuracy of estimates that are reported as converged, on models where samplers mix slowly."""

import os
from concurrent.futures import ProcessPoolExecutor

import sepset as ss
import sepset.runtime.options
from benchmarks import hard_models
from benchmarks.compare.harness import ReportJob
from benchmarks.compare.timing import print_header, print_row
from sepset.runtime.budget import DEFAULT_MAX_OPERATIONS

SEED_COUNT = int(os.environ.get("SEPSET_SEEDS", 17))
_DEFAULT_LIMITS = (DEFAULT_MAX_OPERATIONS, sepset.runtime.options.DEFAULT_TOLERANCE)
_REDUCED_LIMITS = (DEFAULT_MAX_OPERATIONS / 16, 4 * sepset.runtime.options.DEFAULT_TOLERANCE)
_NOT_APPLICABLE = "not applicable"
# The title, query name, backend, and (operation budget, tolerance) of each column.
_METHODS = (
    ("marginals", "marginals", None, _DEFAULT_LIMITS),
    ("log Z", "log_partition", None, _REDUCED_LIMITS),
    ("gibbs", "marginals", "gibbs", _REDUCED_LIMITS),
    ("mini-bucket", "marginals", "mini-bucket", _REDUCED_LIMITS),
    ("ancestral", "marginals", "ancestral", _REDUCED_LIMITS),
)


def report_convergence() -> None:
    print_header("family", *(method[0] for method in _METHODS))
    all_errors = [[] for _ in _METHODS]
    with ProcessPoolExecutor() as pool:
        for family in hard_models.FAMILIES:
            rows = list(pool.map(_measure_errors, [family] * SEED_COUNT, range(SEED_COUNT)))
            columns = [[error for error in column if error != _NOT_APPLICABLE] for column in zip(*rows, strict=True)]
            print_row(family, *map(_format_counts, columns))
            for errors, column in zip(all_errors, columns, strict=True):
                errors += column
    print_row("all", *map(_format_counts, all_errors))
    largest_errors = [max((error for error in errors if error is not None), default=0) for errors in all_errors]
    print_row("largest error, over its bound", *(f"{error:.2f}" for error in largest_errors))


def _measure_errors(family, seed):
    hard_model = hard_models.create_hard_model(family, seed)
    errors = []
    for _, query_name, backend, (operations, tolerance) in _METHODS:
        is_mixture = hard_model.model.domain.has_continuous
        sepset.runtime.options.DEFAULT_MAX_OPERATIONS = DEFAULT_MAX_OPERATIONS if is_mixture else operations
        if query_name == "log_partition" and hard_model.log_partition is None:
            errors.append(_NOT_APPLICABLE)
            continue
        try:
            errors.append(hard_models.measure_error(hard_model, query_name, backend, seed, tolerance, threads=1))
        except ss.Unsupported, ss.TooCostly:
            errors.append(_NOT_APPLICABLE)
    return errors


def _format_counts(errors):
    if not errors:
        return ""
    incorrect_count = sum(error is not None and error > 1 for error in errors)
    return f"{len(errors) - errors.count(None) - incorrect_count} / {errors.count(None)} / {incorrect_count}"


BENCHMARKS = {
    "convergence": ReportJob(
        "Estimates on hard models: converged and right / NotConverged / converged and wrong", report_convergence
    )
}

"""The single path from the data that a user passes to a learner to its domain and its encoded rows."""

from collections.abc import Iterable, Sequence
from typing import Any

from sepset.data.cases import require_frame
from sepset.data.column_types import build_column_domain, infer_domain
from sepset.data.dask_frames import is_partitioned, materialize_frame
from sepset.data.domain import Domain
from sepset.data.partitioned_frames import PartitionedFrame
from sepset.data.sharded_data import ShardedData
from sepset.data.states import States
from sepset.data.training_data import TrainingData
from sepset.errors import EvidenceError, TooCostly
from sepset.runtime.job_threads import share_threads
from sepset.runtime.options import Options
from sepset.utils.names import as_names
from sepset.utils.typing import Labels, Name

MAX_SEARCH_COLUMNS = 10_000
"""The limit on a frame whose columns all become variables. A search holds dense matrices over all their pairs."""


def encode_sharded_input(
    raw_data: Any,
    weights: Any,
    options: Options,
    variables: Domain | Sequence[Name] | None,
    states: States | None = None,
    continuous: Iterable[Name] = (),
) -> tuple[Domain, ShardedData]:
    """Validate and encode the rows, which for a Dask frame stay on its workers. Learners never see the frame.

    Parameters
    ----------
    raw_data : DataFrame, mapping or array
        A frame of any supported library, the evidence on a model with plates, or the labels of a `PairwiseMRF`.
    weights : array_like or None
        The weight of each row.
    options : Options
        Their executor computes a Dask frame.
    variables : Domain, sequence of names, or None
        A model's domain; or the names of the variables whose labels are to be inferred, with None for all columns.
    states, continuous
        The declarations that take precedence over inferred labels.
    """
    if is_partitioned(raw_data):
        return _encode_dask_frame(raw_data, weights, options, variables, states, continuous)
    frame, (weights,) = materialize_frame(raw_data, options, weights)
    with share_threads(options.threads):
        if isinstance(variables, Domain):
            domain = variables
        else:
            names = _list_column_names(frame) if variables is None else variables
            domain, frame = infer_domain(names, frame, states, continuous)
        rows = TrainingData.from_input(domain, frame, weights)
    return domain, ShardedData.from_rows(rows, options)


def _encode_dask_frame(
    frame: Any,
    weights: Any,
    options: Options,
    variables: Domain | Sequence[Name] | None,
    states: States | None,
    continuous: Iterable[Name],
) -> tuple[Domain, ShardedData]:
    if isinstance(variables, Domain):
        return variables, PartitionedFrame(frame, options, weights, domain=variables).encode_rows(variables)
    names = _list_column_names(frame._meta) if variables is None else variables
    partitioned_frame = PartitionedFrame(frame, options, weights, domain=Domain(dict.fromkeys(names, ())))

    def infer_labels(column_indices: list[int]) -> dict[int, Labels | None]:
        return partitioned_frame.inspect_columns(column_indices).infer_labels(column_indices)

    domain = build_column_domain(names, partitioned_frame.columns, states, continuous, infer_labels)
    return domain, partitioned_frame.encode_rows(domain)


def _list_column_names(frame: Any) -> Sequence[Name]:
    require_frame(frame)
    column_count = frame.shape[1]
    if not 0 < column_count <= MAX_SEARCH_COLUMNS:
        error_type = TooCostly if column_count else EvidenceError
        raise error_type(
            f"The frame has {column_count:,} columns, but a search takes from 1 to {MAX_SEARCH_COLUMNS:,}."
        )
    return as_names(frame.columns.tolist(), "The names of the columns")

"""The report that `Inference.explain` returns."""

from collections.abc import Mapping
from dataclasses import dataclass

from sepset.plugin import Assessment, Cost
from sepset.utils.formatting import DisplayTable, format_byte_size


@dataclass(frozen=True)
class Explanation:
    """The backend that is selected for a query, and the reason for rejecting each other backend.

    Attributes
    ----------
    backend : str or None
        The name of the selected backend, or None if no backend accepts the query.
    cost : Cost or None
        Its estimated cost.
    verdicts : mapping
        For each backend, a description of its cost or of its reason for declining.
    """

    backend: str | None
    cost: Cost | None
    verdicts: Mapping[str, str]

    def __repr__(self) -> str:
        return self._build_table().to_text()

    def _repr_html_(self) -> str:
        return self._build_table().to_html()

    def _build_table(self) -> DisplayTable:
        return DisplayTable(["backend", "verdict"], self.verdicts.items(), len(self.verdicts))


def format_verdict(assessment: Assessment, is_selected: bool, selected_cost: Cost | None) -> str:
    """Describe why a backend is or is not selected. `assessment` must not be `Deferred`."""
    if not isinstance(assessment, Cost):
        return f"not used: {assessment.reason}"  # type: ignore[union-attr]
    accuracy = "exact" if assessment.exact else "approximate"
    cost_text = f"{accuracy}, {assessment.operations:.2g} operations, {format_byte_size(assessment.memory)}"
    if is_selected:
        return f"chosen: {cost_text}"
    if selected_cost is not None and assessment.operations < selected_cost.operations:
        return f"not used: the chosen one is exact or serves all evidence ({cost_text})"
    return f"not used: it costs no less ({cost_text})"

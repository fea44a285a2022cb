"""The base class of results that display as tables."""

from sepset.results.info import Info
from sepset.utils.formatting import DisplayTable


class TabularResult:
    """A result that prints as a text table, and displays as an HTML table in a notebook."""

    __slots__ = ()
    info: Info

    def _build_table(self) -> DisplayTable:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._build_table().to_text()

    def _repr_html_(self) -> str:
        return self._build_table().to_html(self.info.caption)

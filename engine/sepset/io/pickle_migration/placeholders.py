"""Placeholders that receive the contents of internal objects, until the public object that holds them is rebuilt."""

from typing import TYPE_CHECKING, Any, Self


class ObjectPlaceholder:
    """An internal object, with the attributes that it had when it was pickled."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


class TuplePlaceholder(tuple[Any, ...]):
    """An internal named tuple, or the constructor arguments of an internal object."""

    def __new__(cls, *fields: Any) -> Self:
        """Take the fields as separate arguments, as a named tuple does."""
        return super().__new__(cls, fields)

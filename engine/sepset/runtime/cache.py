"""A cache whose entries are identified by their classes."""

from typing import Any


class TypedCache:
    """Holds one instance of each class that is requested. It is safe to use from several threads.

    A module defines a class for what it caches, so entries cannot collide and need no casts.
    """

    def __init__(self) -> None:
        self._entries: dict[type, Any] = {}

    def get_entry[Entry](self, entry_class: type[Entry]) -> Entry:
        """Return the instance of a class, which is created on first use.

        Parameters
        ----------
        entry_class : type
            A class whose constructor needs no arguments.

        Returns
        -------
        object
            The cached instance.
        """
        entry: Entry | None = self._entries.get(entry_class)
        if entry is None:
            entry = self._entries.setdefault(entry_class, entry_class())
        return entry


class LastResult[Value]:
    """A cache of one value. A subclass for each use is an entry of a `TypedCache`."""

    def __init__(self) -> None:
        self._item: tuple[object, Value] | None = None

    def get_value(self, key: object) -> Value | None:
        """Return the cached value.

        Parameters
        ----------
        key : object
            The key, which is compared by equality.

        Returns
        -------
        object or None
            The value, or None if it was stored under another key.
        """
        item = self._item
        if item is not None and item[0] == key:
            return item[1]
        return None

    def set_value(self, key: object, value: Value) -> None:
        """Replace the cached value.

        Parameters
        ----------
        key : object
            The key.
        value : object
            The value.
        """
        self._item = (key, value)

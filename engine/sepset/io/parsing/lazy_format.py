"""A file format that imports its reader and writer on first use, to keep plugin discovery fast."""

from collections.abc import Callable, Sequence
from functools import cached_property
from importlib import import_module
from typing import Any


class LazyFormat:
    """A `Format` that imports its reader and writer on first use.

    Parameters
    ----------
    name : str
        The name of the format.
    suffixes : sequence of str
        Its file suffixes, in lower case and with the leading dot.
    package : str
        The name of a package whose module `reader` defines `read_model(content)`, and whose module `writer` defines
        `write_model(model)`.

    Attributes
    ----------
    name : str
        The name of the format.
    suffixes : sequence of str
        Its file suffixes.
    """

    def __init__(self, name: str, suffixes: Sequence[str], package: str) -> None:
        self.name = name
        self.suffixes = suffixes
        self._package = package

    def read(self, content: bytes) -> Any:
        """Parse a model from the content of a file.

        Parameters
        ----------
        content : bytes
            The decompressed content.

        Returns
        -------
        Model
            The result of the package's `read_model`.
        """
        return self._read_model(content)

    def write(self, model: Any) -> bytes:
        """Serialize a model.

        Parameters
        ----------
        model : Model
            The model to serialize.

        Returns
        -------
        bytes
            The result of the package's `write_model`.
        """
        writer_module = import_module(f"{self._package}.writer")
        content: bytes = writer_module.write_model(model)
        return content

    @cached_property
    def _read_model(self) -> Callable[[bytes], Any]:
        return import_module(f"{self._package}.reader").read_model  # type: ignore[no-any-return]

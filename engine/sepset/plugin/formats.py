"""The protocol of file formats."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from sepset.models.base import Model


class Format(Protocol):
    """A file format, which converts between bytes and models. Sepset opens, decompresses and replaces the files.

    Attributes
    ----------
    name : str
        The name of the format.
    suffixes : sequence of str
        The file name suffixes, in lowercase and with the leading dot.
    """

    name: str
    suffixes: Sequence[str]

    def read(self, content: bytes) -> Model:
        """Parse a model.

        Parameters
        ----------
        content : bytes
            The decompressed content of a file.

        Returns
        -------
        Model
            The model.

        Raises
        ------
        FormatError
            If the content is invalid. The message names the line.
        """

    def write(self, model: Model) -> bytes:
        """Serialize a model.

        Parameters
        ----------
        model : Model
            The model.

        Returns
        -------
        bytes
            The content of a file from which `read` restores the same probabilities.

        Raises
        ------
        FormatError
            If the format cannot represent the model.
        """

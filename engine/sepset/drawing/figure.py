"""The result type of `draw`."""

import os
from dataclasses import dataclass

from sepset.errors import FormatError
from sepset.utils import files


@dataclass(frozen=True, repr=False)
class Picture:
    """An SVG drawing of a model, as returned by `draw`. A notebook displays it.

    Attributes
    ----------
    svg : str
        The SVG document.
    """

    svg: str

    def save(self, path: files.FilePath) -> None:
        """Write the drawing to a file atomically, so that a failure leaves any existing file unchanged.

        Parameters
        ----------
        path : str or path-like
            The destination, whose name must end in `.svg`.

        Raises
        ------
        FormatError
            If `path` has another extension.
        """
        file_name = os.fspath(path)
        if os.path.splitext(file_name)[1].lower() != ".svg":
            raise FormatError(f"Cannot write {file_name}: a picture is SVG, so its name must end in .svg.")
        files.write_file_atomically(file_name, f"{self.svg}\n".encode())

    def _repr_svg_(self) -> str:
        return self.svg

    def __repr__(self) -> str:
        return "<Picture: a notebook shows it, and .save(path) writes it as SVG>"

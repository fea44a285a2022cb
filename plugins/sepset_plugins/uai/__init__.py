"""The format of the UAI inference competitions. The model reader and writer are imported on first use."""

import os
from collections.abc import Callable

import sepset as ss
from sepset.plugin import Format, hookimpl, unpacked
from sepset.toolkit import LazyFormat
from sepset_plugins.uai.evidence import parse_evidence, parse_query

__all__ = ["read_evidence", "read_query"]


def read_evidence(path: str | os.PathLike[str], *, encoding: str | None = None) -> dict[int, int]:
    """Read the observations in a UAI `.evid` file.

    Parameters
    ----------
    path : str or os.PathLike
        The file, which may be compressed with gzip.
    encoding : str, optional
        Its text encoding. The default is UTF-8.

    Returns
    -------
    dict of int to int
        The index of the observed state, keyed by the index of each observed variable.

    Raises
    ------
    FormatError
        If the file is malformed, or has more than one sample.

    Examples
    --------
    >>> from pathlib import Path
    >>> from sepset_plugins.uai import read_evidence
    >>> _ = Path("student.evid").write_text("2  3 1  4 0")
    >>> read_evidence("student.evid")
    {3: 1, 4: 0}
    """
    return _parse_file(path, encoding, parse_evidence)


def read_query(path: str | os.PathLike[str], *, encoding: str | None = None) -> list[int]:
    """Read the query variables in a UAI `.query` file.

    Parameters
    ----------
    path : str or os.PathLike
        The file, which may be compressed with gzip.
    encoding : str, optional
        Its text encoding. The default is UTF-8.

    Returns
    -------
    list of int
        The indices of the query variables.

    Raises
    ------
    FormatError
        If the file is malformed.
    """
    return _parse_file(path, encoding, parse_query)


class UaiFormat(LazyFormat):
    """The UAI model format. It also exposes the evidence and query readers, which `sepset uai` uses."""

    read_evidence = staticmethod(read_evidence)
    read_query = staticmethod(read_query)

    def __init__(self) -> None:
        super().__init__("uai", (".uai",), __name__)


def _parse_file[Result](
    path: str | os.PathLike[str], encoding: str | None, parse_content: Callable[[bytes], Result]
) -> Result:
    try:
        return parse_content(unpacked(path, encoding))
    except ss.FormatError as error:
        raise ss.FormatError(f"Cannot read {os.fspath(path)}: {error}") from None


@hookimpl
def sepset_formats() -> list[Format]:
    """Register the UAI format."""
    return [UaiFormat()]

"""Reading and writing model files. This module selects a format plugin, which converts between bytes and models."""

import os
import warnings
from typing import Any

from sepset.errors import FormatError, ModelError, TooCostly, Unsupported
from sepset.models.base import Model
from sepset.models.rounding import UNEXPLAINED_ROWS, describe_unexplained_rows
from sepset.plugin import Format
from sepset.registry import get_registry
from sepset.utils.files import FilePath, unpacked, write_file_atomically
from sepset.utils.names import format_values, suggestion
from sepset.utils.typing import Name


def read(path: FilePath, format: str | None = None, *, encoding: str | None = None) -> Any:
    """Read a model or a fitted estimator from a file.

    Parameters
    ----------
    path : str or os.PathLike
        The file, which may be compressed with gzip.
    format : str, optional
        The name of its format: "bif", "dsc", "net", "sepset", "uai", "xdsl", "xmlbif", or one that a plugin adds. By
        default, the suffix of `path` determines it.
    encoding : str, optional
        Its text encoding, such as "cp1252" or "utf-16". The default is UTF-8, or the one that an XML file declares.

    Returns
    -------
    object
        The model. A `.sepset` file can also contain a conditional, a factor or a fitted estimator.

    Raises
    ------
    FormatError
        If the format is unknown, or the file is malformed or describes something that Sepset cannot represent.
    OSError
        If the file cannot be opened.

    Examples
    --------
    >>> import sepset as ss
    >>> ss.write(ss.examples.student(), "student.bif")
    >>> ss.read("student.bif").states["G"]
    ('g1', 'g2', 'g3')
    """
    file_name = os.fspath(path)
    unexplained_rows: list[tuple[Name, float]] = []
    context_token = UNEXPLAINED_ROWS.set(unexplained_rows)
    try:
        content = unpacked(file_name, encoding)
        model = find_format(file_name, format).read(content)
    except (FormatError, ModelError) as error:
        raise FormatError(f"Cannot read {file_name}: {error}") from None
    finally:
        UNEXPLAINED_ROWS.reset(context_token)
    if unexplained_rows:
        warnings.warn(f"{file_name}: {describe_unexplained_rows(unexplained_rows)}", stacklevel=2)
    return model


def write(model: Any, path: FilePath, format: str | None = None) -> None:
    """Write a model or a fitted estimator to a file.

    The file is replaced atomically, so a failure leaves an existing file unchanged.

    Parameters
    ----------
    model : object
        The model. The format "sepset" also accepts a conditional, a factor or a fitted estimator.
    path : str or os.PathLike
        The file to write. It is compressed with gzip if its name ends in `.gz`.
    format : str, optional
        The name of the format: "bif", "dsc", "net", "sepset", "uai", "xdsl", "xmlbif", or one that a plugin adds. By
        default, the suffix of `path` determines it.

    Raises
    ------
    FormatError
        If the format is unknown or cannot represent `model`, or if an estimator is not fitted.
    OSError
        If the file cannot be written.

    Examples
    --------
    >>> import sepset as ss
    >>> ss.write(ss.examples.student(), "student.txt", format="uai")
    >>> ss.read("student.txt", format="uai").variables
    (0, 1, 2, 3, 4)
    """
    if not hasattr(model, "to_data"):
        raise FormatError(f"write takes a model and then a path, but got a {type(model).__name__} first.")
    file_name = os.fspath(path)
    try:
        file_format = find_format(file_name, format)
        if not isinstance(model, Model) and not getattr(file_format, "holds_estimators", False):
            raise FormatError(f"the format {file_format.name!r} only holds models. Use the suffix .sepset.")
        if hasattr(model, "fit") and not any(attribute.endswith("_") for attribute in vars(model)):
            raise FormatError(f"the {type(model).__name__} is not fitted yet. Call its fit method first.")
        content = file_format.write(model)
    except (FormatError, ModelError, TooCostly, Unsupported) as error:
        raise FormatError(f"Cannot write {file_name}: {error}") from None
    write_file_atomically(file_name, content)


def find_format(path: str, name: str | None = None) -> Format:
    """Return the registered format that has `name` or, if that is None, the suffix of `path`. Or raise FormatError."""
    registry = get_registry()
    formats = registry.formats
    if name is None:
        uncompressed_path = path.lower().removesuffix(".gz")
        suffix = uncompressed_path[uncompressed_path.rfind(".") :]
        for file_format in formats.values():
            if suffix in file_format.suffixes:
                return file_format
        key_type = "suffix"
        requested_key = os.path.splitext(uncompressed_path)[1]
        format_by_key = {key: file_format for file_format in formats.values() for key in file_format.suffixes}
    else:
        key_type = "name"
        requested_key = str(name).lower()
        format_by_key = {key.lower(): file_format for key, file_format in formats.items()}
    if requested_key not in format_by_key:
        format_advice = ", or pass format=" if name is None else ""
        raise FormatError(
            f"no format has the {key_type} {requested_key!r}.{suggestion(requested_key, format_by_key)} Use one of "
            f"{format_values(sorted(format_by_key))}{format_advice}.{registry.format_load_failures()}"
        )
    return format_by_key[requested_key]

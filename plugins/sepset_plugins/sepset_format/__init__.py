"""The native format: the `to_data()` result of a model or a fitted estimator, as JSON. Reading it runs no code."""

from collections.abc import Sequence
from typing import Any

from sepset.plugin import Format, hookimpl


class SepsetFormat:
    """The `.sepset` file format, which stores every model and fitted estimator without loss."""

    name = "sepset"
    holds_estimators = True
    suffixes: Sequence[str] = (".sepset",)

    def read(self, content: bytes) -> Any:
        """Reconstruct the object in the content of a file, or raise FormatError."""
        from sepset_plugins.sepset_format.documents import read_document  # reading any other format loads this plugin

        return read_document(content)

    def write(self, model: Any) -> bytes:
        """Serialize a model, a conditional, a factor or a fitted estimator, or raise FormatError."""
        from sepset_plugins.sepset_format.documents import write_document

        return write_document(model)


@hookimpl
def sepset_formats() -> list[Format]:
    """Register the native format."""
    return [SepsetFormat()]

"""The types that a label can have, and their conversion to pandas."""

from __future__ import annotations

import datetime
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from sepset.utils.typing import Label

if TYPE_CHECKING:
    import pandas as pd

LABEL_TYPE_NAMES = "str, int, bool, float, bytes, Decimal, a date, a time, a duration, a pandas Period or an Interval"
_STANDARD_TYPES = (str, int, float, bytes, datetime.date, datetime.time, datetime.timedelta)


class OrderedLabels(tuple[Label, ...]):
    """The categories of an ordered categorical column. A sample of such a variable is ordered too."""

    __slots__ = ()


def unwrap_scalar(value: Any) -> Any:
    """Return the Python or pandas equivalent of a NumPy scalar, and any other value unchanged."""
    if not isinstance(value, np.generic):
        return value
    if value.dtype.kind in "mM" and isinstance(value.item(), int):  # the standard library has no nanoseconds
        import pandas as pd

        return pd.Series([value]).iloc[0]
    return value.item()


def is_label(value: object) -> bool:
    """Return whether `value` has a label type, and is not a missing value such as NaN or NaT."""
    label_types: tuple[type, ...] = _STANDARD_TYPES
    # A value of these types can exist only if its module has been imported.
    if "decimal" in sys.modules:
        label_types += (sys.modules["decimal"].Decimal,)
    if "pandas" in sys.modules:
        label_types += (sys.modules["pandas"].Interval, sys.modules["pandas"].Period)
    return isinstance(value, label_types) and bool(value == value)


def build_label_index(labels: Sequence[Any], name: Any = None) -> pd.Index[Any]:
    """Return a pandas index of `labels` in which each label keeps its type."""
    import pandas as pd

    # pandas would convert 1 to 1.0 in a list that also has a float or None.
    has_mixed_types = len(set(map(type, labels))) > 1
    dtype = object if has_mixed_types else None
    index: pd.Index[Any] = pd.Index(list(labels), dtype=dtype, name=name, tupleize_cols=False)
    return index

"""Type aliases shared by the engine."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Name = str | int
type Label = Any
"""A hashable scalar, such as a str, a number, a date or an interval. `sepset.utils.label_types` lists the types."""
type Labels = tuple[Label, ...]

type Floats = NDArray[np.float64]
type Indices = NDArray[np.int64]
type Flags = NDArray[np.bool_]
type Codes = NDArray[np.int32]
"""The indices of labels among their variable's states, with -1 for a missing value."""

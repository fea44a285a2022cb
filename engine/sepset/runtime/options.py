"""The options of an `Inference` object, and the validation of option values."""

from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

from sepset.errors import InvalidArgument
from sepset.runtime.budget import DEFAULT_MAX_OPERATIONS, Budget
from sepset.runtime.cache import TypedCache
from sepset.runtime.executors import as_cluster
from sepset.runtime.resources import get_usable_cpu_count, get_usable_memory
from sepset.utils.names import format_values, suggestion

if TYPE_CHECKING:
    from sepset.runtime.executors.base import Cluster

RESOURCE_OPTIONS = ("memory_limit", "threads", "executor", "device")
"""The options that every backend accepts."""
DEFAULT_TOLERANCE = 0.005
"""The largest standard error of a probability that counts as converged."""
_BUDGET_OPTIONS = ("samples", "iterations", "time_limit")
_INTEGER_OPTION_MINIMUMS = {"seed": 0, "samples": 1, "iterations": 1, "threads": 1}
_POSITIVE_OPTION_HINTS = {
    "memory_limit": "of bytes, such as 256e6",
    "time_limit": "of seconds",
    "tolerance": "such as 0.001",
}
_INFINITY_THRESHOLD = 1e18
"""An option value of at least this size is treated as infinite."""
_USABLE_TIME_FRACTION = 0.97
"""The fraction of `time_limit` that a budget gets. The remainder covers the last iteration and building the result."""


class Options:
    """The validated options of an `Inference` object, with defaults for the resource limits.

    A backend reads its own options with `get`.

    Parameters
    ----------
    given : mapping
        The keyword options that were passed to `infer`. A value of None is ignored.
    backend : str, optional
        The name of the backend that the user requested.
    approximate : bool, default False
        Whether approximate answers are allowed.

    Attributes
    ----------
    backend : str or None
        The name of the backend that the user requested.
    approximate : bool
        Whether approximate answers are allowed. It is true if a backend was requested.
    memory_limit : float
        The bytes that one query may allocate.
    threads : int
        The number of threads.
    device : str
        The device whose backends may answer, in addition to those on the CPU.
    cluster : Cluster or None
        The adapter of the `executor` option.
    cache : TypedCache
        A cache in which `assess` can store work for `prepare`. It has the lifetime of the `Inference` object.

    Raises
    ------
    InvalidArgument
        If the value of a common option is invalid.
    """

    def __init__(self, given: Mapping[str, Any], backend: str | None = None, approximate: bool = False) -> None:
        self.approximate = approximate or backend is not None
        self.backend = backend
        self._values = {name: validate_option(name, value) for name, value in given.items() if value is not None}
        if self._values.get("time_limit", 0) >= _INFINITY_THRESHOLD:
            del self._values["time_limit"]
        self.memory_limit: float = self._values.get("memory_limit") or get_usable_memory() / 2
        self.threads: int = self._values.get("threads") or get_usable_cpu_count()
        self.device: str = self._values.get("device", "cpu")
        self.cluster: Cluster | None = self._values.get("executor")
        self.cache = TypedCache()

    def get(self, name: str, default: Any = None) -> Any:
        """Return the value that the user passed for an option.

        Parameters
        ----------
        name : str
            The name of the option.
        default : object, optional
            The value to return if the option was not passed.

        Returns
        -------
        object
            The value of the option, or `default`.
        """
        return self._values.get(name, default)

    def copy_for_backend(self, backend: str, **overrides: Any) -> Options:
        """Copy the options for a backend to which another backend delegates a query.

        Parameters
        ----------
        backend : str
            The name of the backend that receives the copy.
        **overrides
            Options to replace. None removes an option.

        Returns
        -------
        Options
            The copy, with an empty `cache`.
        """
        return Options(self._values | overrides, backend)

    def copy_without_cache(self) -> Options:
        """Copy the options for use with another model.

        Returns
        -------
        Options
            The copy, with an empty `cache`.
        """
        return Options(self._values, self.backend, self.approximate)

    def __reduce__(self) -> tuple[Any, ...]:
        """Serialize for a worker: one thread, no executor, and the same memory limit, so that plans are identical."""
        worker_values = self._values | {"memory_limit": self.memory_limit, "threads": 1, "executor": None}
        return Options, (worker_values, self.backend, self.approximate)

    @property
    def tolerance(self) -> float:
        """The standard error at which a sampler stops."""
        return float(self.get("tolerance", DEFAULT_TOLERANCE))

    @property
    def has_budget(self) -> bool:
        """Whether the user set `samples`, `iterations` or `time_limit`, and so accepts an unconverged result."""
        return any(name in self._values for name in _BUDGET_OPTIONS)

    def budget(self) -> Budget:
        """Return the budget of the running query.

        Returns
        -------
        Budget
            The current budget, or a new one if none is active.
        """
        return Budget.get_current() or self.create_budget()

    def create_budget(self) -> Budget:
        """Create the budget of a query that starts now.

        Returns
        -------
        Budget
            A budget of `time_limit` if that option is set, and otherwise of a fixed number of operations.
        """
        time_limit = self.get("time_limit")
        if time_limit is None:
            return Budget(operations=DEFAULT_MAX_OPERATIONS)
        return Budget(_USABLE_TIME_FRACTION * time_limit)

    def get_deadline(self) -> float:
        """Return the time at which the running query must stop.

        Returns
        -------
        float
            A value of `time.monotonic()`, or inf if there is no time limit.
        """
        return self.budget().deadline


def validate_option(name: str, value: Any) -> Any:
    """Validate and convert the value of a common option. Backends validate their own options."""
    if name in _INTEGER_OPTION_MINIMUMS:
        return validate_integer(name, value, _INTEGER_OPTION_MINIMUMS[name])
    if name in _POSITIVE_OPTION_HINTS:
        if isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0:
            raise InvalidArgument(
                f"{name} must be a positive number {_POSITIVE_OPTION_HINTS[name]}, but got {value!r}."
            )
        return min(float(value), _INFINITY_THRESHOLD)
    if name == "executor":
        return as_cluster(value)
    return value


def validate_integer(name: str, value: Any, minimum: int) -> int:
    """Return `value` as an int of at least `minimum`, or raise `InvalidArgument`. A float such as 1e6 is accepted."""
    is_integer = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if isinstance(value, bool) or not is_integer or value < minimum:
        raise InvalidArgument(f"{name} must be an integer, at least {minimum}, but got {value!r}.")
    return int(value)


def validate_non_negative(name: str, value: Any) -> float:
    """Validate an option that must be a finite, non-negative number.

    Parameters
    ----------
    name : str
        The name of the option, for the error message.
    value : object
        Its value.

    Returns
    -------
    float
        The value.

    Raises
    ------
    InvalidArgument
        If the value is invalid.
    """
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < _INFINITY_THRESHOLD:
        raise InvalidArgument(f"{name} must be a finite number, at least 0, but got {value!r}.")
    return float(value)


def validate_choice(name: str, value: Any, choices: Sequence[Any]) -> Any:
    """Return `value` if it is one of `choices`, or raise `InvalidArgument`."""
    if not isinstance(value, str | None) or value not in choices:
        hint = suggestion(value, [choice for choice in choices if choice])
        raise InvalidArgument(f"{name} must be one of {format_values(choices)}, but got {value!r}.{hint}")
    return value

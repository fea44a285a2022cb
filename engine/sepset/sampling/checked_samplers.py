"""Proxies that validate what a sampler plugin returns, before it reaches a kernel or a result."""

import math
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from sepset.data.evidence import Evidence
from sepset.errors import InvalidArgument, Unsupported
from sepset.plugin import Draws
from sepset.utils.typing import Codes, Floats, Indices

_CHAINS_MEMBERS = ("count", "operations", "advance", "codes")
_MAX_TOTAL_PROBABILITY_ERROR = 0.01  # allows sums in single precision


class SamplerOutputError(Unsupported):
    """A sampler returned a value that violates its protocol."""


class CheckedDrawer:
    """A `Drawer` whose draws are validated. It has the optional attributes that the wrapped drawer has."""

    def __init__(self, drawer: Any) -> None:
        self._drawer = drawer

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # unpickling looks up names before `_drawer` is set
            raise AttributeError(name)
        value = getattr(self._drawer, name)
        if name == "focus":
            return lambda evidence, targets: CheckedDrawer(value(evidence, targets))
        return self._draw_and_validate if name == "draw" else value

    def _draw_and_validate(self, evidence: Evidence, count: int, seed: int) -> Draws:
        """Return the drawer's draws. The range of the codes is validated later, for the rows that are used."""
        draws = self._drawer.draw(evidence, count, seed)
        if not isinstance(draws, Draws):
            raise SamplerOutputError(f"draw must return Draws, but returned a {type(draws).__name__}.")
        codes, log_weights = draws
        if not _is_array(codes, "biu") or codes.ndim != 2 or codes.shape[1] not in (count, 0):
            raise SamplerOutputError(
                f"Draws.codes must be integers of shape (variable_count, {count}), but is {_describe_array(codes)}."
            )
        if log_weights is None:
            return draws
        if not _is_array(log_weights, "iuf") or log_weights.shape != codes.shape[1:]:
            raise SamplerOutputError(
                f"Draws.log_weights must be floats of shape {codes.shape[1:]}, but is {_describe_array(log_weights)}."
            )
        log_weights = np.asarray(log_weights, np.float64)
        if not log_weights.max(initial=-math.inf) < math.inf:
            raise SamplerOutputError("Draws.log_weights must not contain NaN or inf. Use -inf for a weight of zero.")
        return Draws(codes, log_weights)


class CheckedChainStarter(CheckedDrawer):
    """A `ChainStarter` whose chains are validated.

    `sizes` has the state count of each variable, and `chain_count` is the value of the option `chains`, if it was set.
    If `verifies_dispersion`, chains that all start in the same state never count as converged.
    """

    def __init__(self, starter: Any, sizes: Indices, chain_count: int | None, verifies_dispersion: bool) -> None:
        super().__init__(starter)
        self._sizes = sizes
        self._chain_count = chain_count
        self._verifies_dispersion = verifies_dispersion

    def start(self, evidence: Evidence, seed: int) -> Iterator[list[CheckedChains]]:
        """Yield each of the starter's lists of batches."""
        batch_lists = self._drawer.start(evidence, seed)
        if not isinstance(batch_lists, Iterable):
            raise SamplerOutputError(f"start must yield lists of Chains, but returned a {type(batch_lists).__name__}.")
        list_count = 0
        for batches in batch_lists:
            list_count += 1
            yield self._wrap_batches(batches)
        if list_count == 0:
            raise SamplerOutputError("start must yield at least one list of Chains. Decline the query in assess.")

    def _wrap_batches(self, batches: Any) -> list[CheckedChains]:
        if not isinstance(batches, Sequence) or not batches:
            raise SamplerOutputError(f"start must yield nonempty lists of Chains, but yielded {batches!r}.")
        checked_batches = [CheckedChains(batch, self._sizes) for batch in batches]
        chain_count = sum(batch.count for batch in checked_batches)
        if self._chain_count not in (None, chain_count):
            raise InvalidArgument(
                f"chains is {self._chain_count}, but this sampler started {chain_count} chains. Omit the option. "
                "A sampler reads it with options.get('chains')."
            )
        if self._verifies_dispersion and _have_identical_states(checked_batches):
            for batch in checked_batches:
                batch.dispersed = False
        return checked_batches


class CheckedChains:
    """A batch of `Chains` whose attributes, states and first sums are validated."""

    def __init__(self, chains: Any, sizes: Indices) -> None:
        missing_names = [name for name in _CHAINS_MEMBERS if not hasattr(chains, name)]
        if missing_names:
            raise SamplerOutputError(f"The chains {chains!r} lack {', '.join(missing_names)}.")
        if not isinstance(chains.count, Integral) or int(chains.count) < 1:
            raise SamplerOutputError(f"Chains.count must be a positive integer, but is {chains.count!r}.")
        if not isinstance(chains.operations, Real) or not 0 < float(chains.operations) < math.inf:
            raise SamplerOutputError(f"Chains.operations must be positive and finite, but is {chains.operations!r}.")
        call_operations = getattr(chains, "call_operations", 0.0)
        if not isinstance(call_operations, Real) or not 0 <= float(call_operations) < math.inf:
            raise SamplerOutputError(f"Chains.call_operations must be in [0, inf), but is {call_operations!r}.")
        task_count = getattr(chains, "task_count", 1)
        if not isinstance(task_count, Integral) or int(task_count) < 1:
            raise SamplerOutputError(f"Chains.task_count must be a positive integer, but is {task_count!r}.")
        if task_count != 1 and not hasattr(chains, "set_pool"):
            raise SamplerOutputError(f"Chains.task_count is {task_count}, so the chains need the method set_pool.")
        self._chains = chains
        self._sizes = sizes
        self._has_validated_sums = False
        self.count = int(chains.count)
        self.operations = float(chains.operations)
        self.call_operations = float(call_operations)
        self.task_count = int(task_count)
        self.set_pool = getattr(chains, "set_pool", None)
        self.create_sums = getattr(chains, "create_sums", None)
        self.add_moments = getattr(chains, "add_moments", None)
        self.dispersed = bool(getattr(chains, "dispersed", True))

    @property
    def shared(self) -> tuple[object, ...]:
        """The objects that are sent to an executor once for all batches."""
        return (*getattr(self._chains, "shared", ()), self._sizes)

    @property
    def has_mixed(self) -> bool:
        """Whether the chains pass the sampler's own test of mixing, if it has one."""
        return bool(getattr(self._chains, "has_mixed", True))

    def advance(self, sweeps: int, sums: Floats | None) -> None:
        """Advance the chains. Only the first `sums`, which starts at zero, is validated, since that reads all of it."""
        self._chains.advance(sweeps, sums)
        if not isinstance(sums, np.ndarray) or self._has_validated_sums:
            return
        self._has_validated_sums = True
        state_totals = sums.sum(axis=1) / (sweeps * self.count)
        variable_totals = np.add.reduceat(state_totals, self._sizes.cumsum() - self._sizes)
        is_valid = np.abs(variable_totals - 1) <= _MAX_TOTAL_PROBABILITY_ERROR
        if not is_valid.all():
            variable_index = int(is_valid.argmin())
            raise SamplerOutputError(
                "In each sweep, advance must add a total of 1 to the rows of each variable in sums, also of an "
                f"observed one, but it added {variable_totals[variable_index]:.3g} for variable {variable_index}."
            )

    def codes(self) -> Codes:
        """Return the current states, as (variable_count, chain_count)."""
        codes = self._chains.codes()
        shape = (self._sizes.size, self.count)
        if not _is_array(codes, "biu") or codes.shape != shape:
            raise SamplerOutputError(
                f"Chains.codes must return integers of shape {shape}, but returned {_describe_array(codes)}."
            )
        require_existing_states(codes, self._sizes)
        return np.ascontiguousarray(codes, np.int32)


def require_existing_states(codes: Codes, sizes: Indices) -> None:
    """Raise `SamplerOutputError` unless each row of `codes` is below its item of `sizes`, and not negative."""
    if codes.min() < 0 or (codes.max(axis=1) >= sizes).any():
        raise SamplerOutputError(
            "It drew a state that does not exist. Each code must be in [0, state count of its variable)."
        )


def _have_identical_states(batches: Sequence[CheckedChains]) -> bool:
    first_state = batches[0].codes()[:, :1].copy()
    return all((batch.codes() == first_state).all() for batch in batches)


def _is_array(value: Any, dtype_kinds: str) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in dtype_kinds


def _describe_array(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"an array of {value.dtype} with shape {value.shape}"
    return f"a {type(value).__name__}"

"""The lookup of registered searches, scores and tests, and the validation of what is passed to them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from sepset.errors import EvidenceError, InvalidArgument
from sepset.registry import get_registry
from sepset.runtime.options import Options, validate_choice
from sepset.utils.names import format_values, suggestion

if TYPE_CHECKING:
    from sepset.plugin import StructureData

_REGISTRY_ATTRIBUTES = {"method": "searches", "score": "scores", "test": "independence_tests"}


def get_registered_object(parameter: str, name: Any) -> Any:
    """Return the object that `name` selects as the value of `parameter`: "method", "score" or "test"."""
    registry = get_registry()
    objects_by_name = getattr(registry, _REGISTRY_ATTRIBUTES[parameter])
    try:
        return objects_by_name[validate_choice(parameter, name, list(objects_by_name))]
    except InvalidArgument as error:
        raise InvalidArgument(f"{error}{registry.format_load_failures()}") from None


def create_options(search: Any, values: Mapping[str, Any]) -> Options:
    """Return `values` as options, with the search's `option_defaults` for those that are absent or None."""
    passed_values = {name: value for name, value in values.items() if value is not None}
    return Options({**getattr(search, "option_defaults", {}), **passed_values})


def require_declared_options(options: Mapping[str, Any], plugin_objects: Iterable[Any], function: Any) -> None:
    """Raise `InvalidArgument` for an option of `function` that none of `plugin_objects` declares. None is skipped."""
    if not options:
        return
    selected_objects = [plugin_object for plugin_object in plugin_objects if plugin_object is not None]
    declared_names = {name for selected in selected_objects for name in getattr(selected, "options", ())}
    for name in options:
        if name not in declared_names:
            valid_names = sorted({*declared_names, *function.__kwdefaults__})
            selected_names = format_values([selected.name for selected in selected_objects])
            selection = f" with {selected_names}" if selected_names else ""
            raise InvalidArgument(
                f"{function.__name__}{selection} takes no option {name!r}. It takes {', '.join(valid_names)}."
                f"{suggestion(name, valid_names)}"
            )


def require_sample_size(data: StructureData, consumer: str) -> None:
    """Raise `EvidenceError` if the weights are normalized, since `consumer` reads their sum as the sample size."""
    total_weight = data.total_weight
    if total_weight < min(data.row_count, 2):
        raise EvidenceError(
            f"The weights count as {total_weight:.3g} rows, which is too few for {consumer}. "
            "Scale them so that they sum to the number of rows."
        )

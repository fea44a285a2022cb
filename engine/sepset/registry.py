"""Plugin discovery, and the registry of the objects that plugins provide."""

from __future__ import annotations

import inspect
import os
import pkgutil
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple, get_protocol_members

import pluggy

from sepset import plugin as plugin_api
from sepset.plugin.hooks import HookSpecifications
from sepset.utils.entry_points import find_entry_points
from sepset.utils.formatting import format_text_table

if TYPE_CHECKING:
    from sepset.plugin import Backend, Format, IndependenceTest, Learner, Score, Search


class _PluginKind(NamedTuple):
    """One kind of registered object."""

    heading: str
    attribute: str  # of `Registry`
    protocol: str | None = None  # a name in `sepset.plugin`; objects of a kind without a protocol are classes


_KINDS_BY_HOOK = {
    "sepset_backends": _PluginKind("backend", "backends", "Backend"),
    "sepset_samplers": _PluginKind("backend", "backends", "Backend"),
    "sepset_learners": _PluginKind("learner", "learners", "Learner"),
    "sepset_scores": _PluginKind("score", "scores", "Score"),
    "sepset_independence_tests": _PluginKind("independence test", "independence_tests", "IndependenceTest"),
    "sepset_searches": _PluginKind("search", "searches", "Search"),
    "sepset_formats": _PluginKind("format", "formats", "Format"),
    "sepset_types": _PluginKind("type", "types"),
    "sepset_text_features": _PluginKind("text feature", "text_features"),
    "sepset_pixel_features": _PluginKind("pixel feature", "pixel_features"),
}
_CLASS_ATTRIBUTES_BY_HOOK = {
    "sepset_types": ["__name__"],
    "sepset_text_features": ["__name__", "columns"],
    "sepset_pixel_features": ["__name__", "measures"],
}

_REGISTRATION_LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child must not inherit the lock from another thread
    os.register_at_fork(
        before=_REGISTRATION_LOCK.acquire,
        after_in_parent=_REGISTRATION_LOCK.release,
        after_in_child=_REGISTRATION_LOCK.release,
    )


class _DeferredPlugin(NamedTuple):
    """A built-in plugin that is not imported until one of its `attributes` of `Registry` is read."""

    name: str
    reference: str
    attributes: frozenset[str]


class _ObjectsByName[Item]:
    """An attribute of `Registry`, which loads the deferred plugins that contribute to it."""

    def __set_name__(self, owner: type, attribute: str) -> None:
        self._attribute = attribute

    def __get__(self, registry: Registry, owner: type | None = None) -> dict[str, Item]:
        return registry.get_objects(self._attribute)


class Registry:
    """The registered objects of each kind, by name."""

    backends: _ObjectsByName[Backend] = _ObjectsByName()
    learners: _ObjectsByName[Learner] = _ObjectsByName()
    scores: _ObjectsByName[Score] = _ObjectsByName()
    independence_tests: _ObjectsByName[IndependenceTest] = _ObjectsByName()
    searches: _ObjectsByName[Search] = _ObjectsByName()
    formats: _ObjectsByName[Format] = _ObjectsByName()
    types: _ObjectsByName[Any] = _ObjectsByName()
    text_features: _ObjectsByName[Any] = _ObjectsByName()
    pixel_features: _ObjectsByName[Any] = _ObjectsByName()

    def __init__(self, entry_points: Iterable[tuple[str, str]]) -> None:
        self._objects_by_attribute: dict[str, dict[str, Any]] = {kind.attribute: {} for kind in _KINDS_BY_HOOK.values()}
        self._failures: dict[str, str] = {}
        self._deferred_plugins: list[_DeferredPlugin] = []
        self._complete_attributes: set[str] = set()
        self._manager = pluggy.PluginManager("sepset")
        self._manager.add_hookspecs(HookSpecifications)
        for name, reference in sorted(entry_points, key=_get_load_order):
            attributes = _predict_attributes(reference)
            if attributes:
                self._deferred_plugins.append(_DeferredPlugin(name, reference, attributes))
            else:
                self._load_plugin(name, reference, is_built_in=_is_built_in(reference))

    @property
    def failures(self) -> dict[str, str]:
        """The error message of each plugin that failed to load."""
        self._load_deferred_plugins(self._objects_by_attribute)
        return self._failures

    def get_objects(self, attribute: str) -> dict[str, Any]:
        """Return the objects of one kind by name, such as those of the attribute "backends"."""
        if attribute not in self._complete_attributes:
            self._load_deferred_plugins([attribute])
        return self._objects_by_attribute[attribute]

    @contextmanager
    def register_temporarily(self, plugin: object) -> Iterator[None]:
        """Register the objects of `plugin` for the duration of a `with` block."""
        self._load_deferred_plugins(self._objects_by_attribute)
        previous_objects = self._objects_by_attribute
        self._register_plugin(plugin, is_built_in=False)
        try:
            yield
        finally:
            self._objects_by_attribute = previous_objects

    def format_load_failures(self) -> str:
        """Describe the plugins that failed to load, for an error about a name that they might have provided."""
        return _format_failures(self.failures, " ")

    def _load_deferred_plugins(self, attributes: Collection[str]) -> None:
        with _REGISTRATION_LOCK:
            for plugin in list(self._deferred_plugins):
                if not plugin.attributes.isdisjoint(attributes):
                    self._load_plugin(plugin.name, plugin.reference, is_built_in=True)
                    self._deferred_plugins.remove(plugin)
            self._complete_attributes.update(attributes)

    def _load_plugin(self, name: str, reference: str, is_built_in: bool) -> None:
        try:
            # Without a colon, `resolve_name` would report a module's ImportError as a missing attribute of its package.
            plugin = pkgutil.resolve_name(reference if ":" in reference else f"{reference}:")
            self._register_plugin(plugin, is_built_in)
        except Exception as error:
            self._failures[name] = f"{type(error).__name__}: {error}"

    def _register_plugin(self, plugin: object, is_built_in: bool) -> None:
        """Register every object that the hooks of `plugin` return, or raise an exception and register none."""
        with _REGISTRATION_LOCK:
            objects_by_hook = _call_hooks(plugin, self._manager)
            kinds = {hook_name: _KINDS_BY_HOOK[hook_name] for hook_name in objects_by_hook}
            if not is_built_in:  # it must not take the name of a deferred plugin's object
                self._load_deferred_plugins([kind.attribute for kind in kinds.values()])
            # Each merge can raise, so all of them precede the assignment.
            objects_by_attribute = dict(self._objects_by_attribute)
            for hook_name, kind in kinds.items():
                name_attribute = "__name__" if kind.protocol is None else "name"
                objects_by_attribute[kind.attribute] = _merge_objects(
                    objects_by_attribute[kind.attribute], objects_by_hook[hook_name], name_attribute
                )
            self._objects_by_attribute = objects_by_attribute


@cache
def get_registry() -> Registry:
    """Return the registry of all installed plugins. A plugin that fails to load does not affect the others."""
    return Registry(find_entry_points("sepset"))


@contextmanager
def plugged_in(plugin: object) -> Iterator[None]:
    """Register a plugin that is not installed, for the duration of a `with` block.

    Parameters
    ----------
    plugin : module, object or function
        A module or an object with hook implementations, or a single function that is marked with `hookimpl`.

    Yields
    ------
    None
        The plugin is registered until the block ends.

    Raises
    ------
    TypeError
        If the plugin implements no hook, or a hook returns an invalid object.
    ValueError
        If the name of one of its objects is already registered.
    """
    if isinstance(plugin, FunctionType):
        plugin = type("Plugin", (), {plugin.__name__: staticmethod(plugin)})
    with get_registry().register_temporarily(plugin):
        yield


class BackendList(tuple[str, ...]):
    """A tuple of backend names that prints the registered objects of every kind, as tables.

    Attributes
    ----------
    summaries : dict
        The first line of each backend's docstring.
    summaries_by_kind : dict
        The same for each kind of object, such as "backend", "learner", "score" or "format".
    failures : dict
        The error message of each plugin that failed to load.
    """

    summaries: dict[str, str]
    summaries_by_kind: dict[str, dict[str, str]]
    failures: dict[str, str]

    def __repr__(self) -> str:
        tables = [
            format_text_table([kind, "summary"], summaries.items())
            for kind, summaries in self.summaries_by_kind.items()
            if summaries
        ]
        return "\n\n".join(tables) + _format_failures(self.failures, "\n")


def backends() -> BackendList:
    """List the installed backends and samplers, and the other objects that plugins have registered.

    Returns
    -------
    BackendList
        A tuple of the names of the backends and samplers. It prints a table for each kind of registered object, which
        its `summaries_by_kind` attribute holds. Its `failures` attribute maps each plugin that failed to load to the
        error message.

    Examples
    --------
    >>> import sepset as ss
    >>> "junction-tree" in ss.backends()
    True
    """
    registry = get_registry()
    backend_list = BackendList(registry.backends)
    backend_list.summaries_by_kind = {}
    for kind in _KINDS_BY_HOOK.values():
        objects_by_name = registry.get_objects(kind.attribute)
        summaries = {name: _get_summary(registered_object) for name, registered_object in objects_by_name.items()}
        backend_list.summaries_by_kind[kind.heading] = summaries
    backend_list.summaries = backend_list.summaries_by_kind["backend"]
    backend_list.failures = dict(registry.failures)
    return backend_list


def _get_summary(registered_object: object) -> str:
    """Return the suffixes of a format, or the first line of any other object's docstring."""
    if hasattr(registered_object, "suffixes") and hasattr(registered_object, "read"):
        return "Files named " + ", ".join(f"*{suffix}" for suffix in registered_object.suffixes)
    docstring = registered_object.__doc__ or ""
    return docstring.strip().partition("\n")[0]


def _get_load_order(entry_point: tuple[str, str]) -> tuple[bool, str]:
    """Return a sort key that puts the built-in plugins first, so that no other plugin can take their names."""
    name, reference = entry_point
    return not _is_built_in(reference), name


def _is_built_in(reference: str) -> bool:
    return reference.startswith("sepset_plugins.")


def _predict_attributes(reference: str) -> frozenset[str]:
    """Return the attributes of `Registry` whose hooks the source of a built-in plugin names, without importing it.

    The result is empty for any other plugin, whose hooks could be defined elsewhere, and if the source is unavailable.
    """
    if not _is_built_in(reference):
        return frozenset()
    try:
        specification: Any = find_spec(reference)
        source = specification.loader.get_data(specification.origin)
    except AttributeError, ImportError, OSError:
        return frozenset()
    return frozenset(kind.attribute for hook_name, kind in _KINDS_BY_HOOK.items() if hook_name.encode() in source)


def _format_failures(failures: dict[str, str], prefix: str) -> str:
    return "".join(f"{prefix}The plugin {name!r} failed to load: {message}" for name, message in failures.items())


def _call_hooks(plugin: object, manager: pluggy.PluginManager) -> dict[str, list[Any]]:
    """Call the hooks that `plugin` implements, and return the validated objects by hook name."""
    # The manager holds one plugin at a time, which attributes each error, such as a misspelled hook, to its cause.
    manager.register(plugin, "plugin")
    try:
        manager.check_pending()
        hook_callers = manager.get_hookcallers(plugin)
        if not hook_callers:
            raise TypeError("it implements no hook. Mark each hook with @sepset.plugin.hookimpl.")
        return {
            hook_name: _validate_objects(hook_name, getattr(manager.hook, hook_name)())
            for hook_name in _KINDS_BY_HOOK
            if getattr(manager.hook, hook_name) in hook_callers
        }
    finally:
        manager.unregister(name="plugin")


def _validate_objects(hook_name: str, hook_results: list[Any]) -> list[Any]:
    """Return the objects in the lists that a hook returned, with each sampler adapted to a backend."""
    hook_objects: list[Any] = []
    for hook_result in hook_results:
        if not isinstance(hook_result, list | tuple):
            raise TypeError(f"{hook_name} must return a list, but got a {type(hook_result).__name__}.")
        hook_objects.extend(hook_result)
    for hook_object in hook_objects:
        missing_attributes = [name for name in _list_required_attributes(hook_name) if not hasattr(hook_object, name)]
        if missing_attributes:
            raise TypeError(f"{hook_name} returned {hook_object!r}, which lacks {', '.join(missing_attributes)}.")
        if _KINDS_BY_HOOK[hook_name].protocol is not None and _has_unbound_methods(hook_object, hook_name):
            raise TypeError(f"{hook_name} returned the class {hook_object.__name__}, but must return an instance.")
    if hook_name == "sepset_samplers":
        from sepset.sampling.sampler_backend import SamplerBackend

        return list(map(SamplerBackend, hook_objects))
    return hook_objects


def _has_unbound_methods(hook_object: object, hook_name: str) -> bool:
    """Return whether `hook_object` is a class whose methods need an instance."""
    if not isinstance(hook_object, type):
        return False
    members = (inspect.getattr_static(hook_object, name) for name in _list_required_attributes(hook_name))
    return any(isinstance(member, FunctionType) for member in members)


@cache
def _list_required_attributes(hook_name: str) -> list[str]:
    protocol = _KINDS_BY_HOOK[hook_name].protocol
    if protocol is None:
        return _CLASS_ATTRIBUTES_BY_HOOK[hook_name]
    return sorted(get_protocol_members(getattr(plugin_api, protocol)))


def _merge_objects(registered_objects: dict[str, Any], new_objects: list[Any], name_attribute: str) -> dict[str, Any]:
    """Return a copy of `registered_objects` with `new_objects` added, or raise `ValueError` for a duplicate name."""
    objects_by_name = dict(registered_objects)
    for new_object in new_objects:
        name = getattr(new_object, name_attribute)
        if name in objects_by_name:
            raise ValueError(f"the name {name!r} is already registered.")
        objects_by_name[name] = new_object
    return objects_by_name

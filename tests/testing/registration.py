"""Temporary registration of the plugins that the tests of the kit define."""

from types import SimpleNamespace

from sepset.plugin import hookimpl
from sepset.testing import backend_checks, plugged_in


def register_object(hook_name, plugin_object):
    """Return a context manager in which the hook `hook_name` provides `plugin_object`."""
    hook = hookimpl(lambda: [plugin_object])
    return plugged_in(type("Plugin", (SimpleNamespace,), {hook_name: staticmethod(hook)}))


def run_backend_check(backend_name, check_name, **options):
    """Run one of the checks of a backend."""
    [check] = [check for check in backend_checks(backend_name, **options) if check.name == check_name]
    check()

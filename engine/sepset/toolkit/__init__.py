"""The parts of the engine that plugins share: the array form, the exact planner, samplers' moves and parsers.

The manual's page on plugins lists the stable names. The others are provisional, and may change between releases. Each
is imported on first use, to keep start-up fast.
"""

import re
import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

# A pattern finds the exports several times as fast as parsing their lists, for which every process waits.
_INDENTED_IMPORT = re.compile(r"^ +from (?P<module>\S+) import (?P<names>\([^)]*\)|.*)", re.MULTILINE)

if TYPE_CHECKING:
    # These modules are the only lists of exports: type checkers read them, and so does `_find_export_modules`.
    from sepset.toolkit.provisional import *
    from sepset.toolkit.stable import *
else:

    def __getattr__(name: str) -> Any:
        modules = _find_export_modules()
        if name == "__all__":
            return sorted(modules)
        if name not in modules:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = getattr(import_module(modules[name]), name)
        setattr(sys.modules[__name__], name, value)
        return value

    def __dir__() -> list[str]:
        return sorted(_find_export_modules())


@cache
def _find_export_modules() -> dict[str, str]:
    """Return the module that defines each export, from the `TYPE_CHECKING` blocks of the lists."""
    modules: dict[str, str] = {}
    for file_name in ("stable.py", "provisional.py"):
        source = Path(__file__).with_name(file_name).read_text(encoding="utf-8")
        for statement in _INDENTED_IMPORT.finditer(source):
            for name in re.findall(r"\w+", statement["names"]):
                modules[name] = statement["module"]
    return modules

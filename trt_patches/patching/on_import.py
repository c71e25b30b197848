"""Calls back once a module is imported.

wrapt does the work, but importing it can take longer than this whole package may. So it is
imported only when the awaited module is.
"""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any


def when_imported(name: str, callback: Callable[[Any], None]) -> None:
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Tripwire(name, callback))


class _Tripwire:
    def __init__(self, name: str, callback: Callable[[Any], None]) -> None:
        self._name, self._callback = name, callback

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self not in sys.meta_path:
            return None
        sys.meta_path.remove(self)
        importlib.import_module("wrapt").register_post_import_hook(self._callback, name)
        return importlib.util.find_spec(name)

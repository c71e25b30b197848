"""Finds the patches, and reads their records without importing them."""

from __future__ import annotations

import ast
import difflib
import functools
import importlib
import pkgutil
import re
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from .patch import Patch

Names = str | Iterable[str]

_ROOT = Path(__file__).parent.parent / "patches"
GROUPS = {
    found.name: group
    for group in ("operators", "lowering", "engines", "entry")
    for found in pkgutil.iter_modules([str(_ROOT / group)])
}
NAMES = tuple(GROUPS)


def load(name: str) -> ModuleType:
    """This imports torch and TensorRT."""
    return importlib.import_module(f"trt_patches.patches.{GROUPS[name]}.{name}")


@functools.cache
def record(name: str) -> Patch:
    finder = pkgutil.get_importer(str(_ROOT / GROUPS[name]))
    source = finder.find_spec(name).loader.get_source(name)  # type: ignore[union-attr, call-arg]
    [call] = [
        node.value
        for node in ast.parse(source).body
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "PATCH"
    ]
    assert isinstance(call, ast.Call)
    return Patch(**{str(field.arg): ast.literal_eval(field.value) for field in call.keywords})


def parse(names: Names, source: str) -> list[str]:
    """Parses patch names as users write them. `source` says where they were given."""
    words = re.split(r"[,\s]+", names) if isinstance(names, str) else map(str, names)
    parsed = [word.strip().lower().replace("-", "_") for word in words if word.strip()]
    for name in parsed:
        if name not in NAMES:
            hint = "".join(
                f" (did you mean {n!r}?)" for n in difflib.get_close_matches(name, NAMES, 1)
            )
            raise ValueError(f"{source}: unknown patch {name!r}{hint}. Known: {', '.join(NAMES)}")
    return parsed

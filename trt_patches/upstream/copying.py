"""The forward hooks of a graph module, which a deep copy of it lacks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

_OPTIONS = "_forward_pre_hooks_with_kwargs _forward_hooks_with_kwargs _forward_hooks_always_called"


def hook_copier(source: GraphModule, is_kept: Callable[[Any], bool]) -> Callable[[Any], None]:
    """The result gives a module those hooks that the source has by then, and keeps no weights."""
    hooks = {name: vars(source)[name] for name in ("_forward_pre_hooks", "_forward_hooks")}
    options = {name: vars(source)[name] for name in _OPTIONS.split()}

    def give(copy: Any) -> None:
        for name, table in hooks.items():
            vars(copy)[name].update({key: hook for key, hook in table.items() if is_kept(hook)})
        for name, table in options.items():
            vars(copy)[name].update(table)

    return give


def after_each_copy(gm: GraphModule, action: Callable[[GraphModule], None]) -> None:
    gm._register_deepcopy_hook(action)

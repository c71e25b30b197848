"""The forward hooks of a graph module, which its copies and its pickles lack."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Mapping
from typing import Any

from torch.fx import Graph, GraphModule

_OPTIONS = "_forward_pre_hooks_with_kwargs _forward_hooks_with_kwargs _forward_hooks_always_called"


def hook_copier(source: GraphModule, is_kept: Callable[[Any], bool]) -> Callable[[Any], None]:
    """The result gives a module those hooks that the source has by then, and keeps no weights."""
    hooks = {name: vars(source)[name] for name in ("_forward_pre_hooks", "_forward_hooks")}
    options = {name: vars(source)[name] for name in _OPTIONS.split()}

    def give(twin: Any) -> None:
        for name, table in hooks.items():
            vars(twin)[name].update({key: hook for key, hook in table.items() if is_kept(hook)})
        for name, table in options.items():
            vars(twin)[name].update(table)

    return give


def after_each_deep_copy(gm: GraphModule, action: Callable[[GraphModule], None]) -> None:
    if action not in gm._deepcopy_hooks:
        gm._register_deepcopy_hook(action)


def after_each_copy(gm: GraphModule, action: Callable[[GraphModule], None]) -> None:
    """Deep or shallow. Each graph module has a class of its own, so no other is affected."""

    def shallow_copy(self: GraphModule) -> GraphModule:
        action(twin := GraphModule.__copy__(self))
        return twin

    after_each_deep_copy(gm, action)
    type(gm).__copy__ = shallow_copy  # type: ignore[method-assign]


def before_each_pickle(
    gm: GraphModule, change: Callable[[Graph], None], lengths: Mapping[str, int]
) -> None:
    """A pickle holds the code of the graph as `change` leaves it. Loading would drop its `meta`.

    It also asserts the `lengths` of some expressions over the arguments, such as `x[0]`.
    """

    def reduce(self: GraphModule) -> Any:
        change(graph := copy.deepcopy(self.graph))
        load, (body, _) = GraphModule.__reduce__(self)
        _, (changed, imports) = GraphModule(self, graph).__reduce__()
        return load, (body | {"meta": {}, "_code": _asserting(changed["_code"], lengths)}, imports)

    type(gm).__reduce__ = reduce  # type: ignore[method-assign]


def _asserting(code: str, lengths: Mapping[str, int]) -> str:
    """The graph has only the items, not their containers. Loading traces this code."""
    before, signature, body = re.split(r"(def forward.*\n)", code, maxsplit=1)
    for name, length in lengths.items():
        message = f"{name} was compiled with a length of {length}"
        signature += f"    torch.ops.aten._assert_scalar(len({name}) == {length}, {message!r})\n"
    return before + "torch.fx.wrap('len')\n" * bool(lengths) + signature + body

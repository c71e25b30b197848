"""Inlines the parts of a re-partitioned subgraph into its parent, so that none is nested."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg


class Split(torch.nn.Module):
    """Stands where the engine would, until partitioning is over. `parts` is a compiled module."""

    def __init__(self, parts: GraphModule) -> None:
        super().__init__()
        self.parts = parts

    def set_output_tensors_as_unowned(self, enabled: bool) -> None:
        """Upstream calls this method and the next on an engine.

        They have already been called on the parts.
        """

    def setup_engine(self) -> None:
        pass


def splice(compiled: GraphModule) -> None:
    calls = compiled.graph.find_nodes(op="call_module") if isinstance(compiled, GraphModule) else ()
    splits = [n for n in calls if isinstance(compiled.get_submodule(n.target), Split)]
    for call in splits:
        parts = getattr(compiled, call.target).parts
        delattr(compiled, call.target)
        with compiled.graph.inserting_before(call):
            results = _copy_in(compiled, call, parts)
        _replace(call, results)
    if splits:
        compiled.recompile()


def _copy_in(compiled: GraphModule, call: Node, parts: GraphModule) -> Any:
    """Upstream recognizes engines by their names, and when saving it matches nodes by name too."""
    graph, suffix = compiled.graph, str(call.target).removeprefix("_run_on_acc")
    copies: dict[Node, Any] = dict(
        zip(parts.graph.find_nodes(op="placeholder"), call.args, strict=True)
    )
    for node in (n for n in parts.graph.nodes if n.op not in ("placeholder", "output")):
        name, target = f"{node.name}_of{suffix}", node.target
        if node.op in ("call_module", "get_attr"):
            held, target = operator.attrgetter(node.target)(parts), name
            if isinstance(held, torch.Tensor) and not isinstance(held, torch.nn.Parameter):
                compiled.register_buffer(name, held)
            else:
                setattr(compiled, name, held)
        args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = graph.create_node(node.op, target, args, kwargs, name)
        copies[node].meta = dict(node.meta)
    return map_arg(parts.graph.output_node().args[0], copies.__getitem__)


def _replace(call: Node, results: Any) -> None:
    several = isinstance(results, (tuple, list))
    for user in list(call.users):
        if several and user.target is operator.getitem:
            user.replace_all_uses_with(results[user.args[1]])
            call.graph.erase_node(user)
        else:
            whole = results[0] if several and len(results) == 1 else results
            user.args, user.kwargs = map_arg(
                (user.args, user.kwargs),
                lambda node: whole if node is call else node,  # noqa: B023
            )
    call.graph.erase_node(call)

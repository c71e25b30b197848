"""Leaving nodes to PyTorch, and saying why."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

from torch.fx import Node

from trt_patches import upstream
from trt_patches.errors import LOG
from trt_patches.fx.marks import CONVERTIBLE, DECLINED, LEFT
from trt_patches.fx.nodes import describe
from trt_patches.patching import compilation
from trt_patches.patching.edits import Edits
from trt_patches.upstream.interpreter import is_converting

from . import route

Declines = Callable[[Node, Any], str | None]  # given a node and the settings, the reason if any


def keep_in_pytorch(edits: Edits, declines: Declines | None = None) -> None:
    """Hides every converter, the user's too, from the nodes for which `declines` has a reason.

    With or without that function, it makes `leave_to_pytorch` work.
    """
    edits.intercept(upstream.hook("converter_lookup"), _lookup)
    if declines:
        route.PLACE.add(edits, declines)


def leave_to_pytorch(nodes: Iterable[Node], reason: str) -> None:
    """Marks these very nodes, for the next time that their graph is partitioned."""
    for node in nodes:
        node.meta[LEFT] = reason


def declined(patch: str, node: Node, reason: str | None) -> bool:
    """Logs a reason once, though a node is looked up many times."""
    compilation.note(patch, reason)
    if reason and node.meta.get(DECLINED) != reason:
        node.meta[DECLINED] = reason
        LOG.debug("%s runs in PyTorch: %s", describe(node), reason)
    return bool(reason)


def may_choose(settings: Any) -> bool:
    """Whether a node may be declined for speed alone. It may not if an engine must hold it."""
    return not (getattr(settings, "require_full_compilation", False) or is_converting())


def _lookup(inner: Callable[..., Any], registry: Any, node: Node) -> Any:
    """The registry raises KeyError if no converter takes the node."""
    if not isinstance(node, Node):
        return inner(registry, node)
    node.meta.pop(CONVERTIBLE, None)
    # A tuple cannot enter an engine, so its elements are picked where it is made.
    wholes = node.all_input_nodes[:1] if node.target is operator.getitem else ()
    calls = (each for each in (node, *wholes) if each.op == "call_function")
    if any(_is_refused(call, registry.compilation_settings) for call in calls):
        raise KeyError(f"{node} runs in PyTorch")
    found = inner(registry, node)
    node.meta[CONVERTIBLE] = True
    return found


def _is_refused(node: Node, settings: Any) -> bool:
    reasons = ((step.patch, step.action(node, settings)) for step in route.PLACE.steps)
    return declined("", node, node.meta.get(LEFT)) or any(
        declined(patch, node, reason) for patch, reason in reasons
    )

"""Steps around the converter of one node."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Node

from trt_patches import upstream
from trt_patches.patching import compilation
from trt_patches.patching.edits import Edits
from trt_patches.upstream import interpreter
from trt_patches.upstream.pytorch import real_tensors

from . import route

Convert = Callable[[Sequence[Any]], Any]  # runs the node's converter on these positional operands
Adapter = Callable[[Convert, Node, Any, Any], Any]


def adapt(edits: Edits, takes: Callable[[Node], bool], adapter: Adapter) -> None:
    """`adapter(convert, node, args, kwargs)` gives the result of each node that it `takes`."""
    observe(edits)
    edits.intercept(upstream.hook("call_converter"), _call_converter)
    route.CONVERT.add(edits, (takes, adapter))


def observe(edits: Edits) -> None:
    """Makes `upstream.interpreter` know the current node and the errors that TensorRT logs."""
    upstream.hook("constant")
    edits.intercept(upstream.hook("run_node"), _run_node)
    if upstream.has("branch_interpreter"):
        edits.intercept(upstream.hook("branch_interpreter").run_node, _run_node_of_branch)
    edits.intercept(upstream.hook("logger"), interpreter.listen)


def _run_node(inner: Callable[..., Any], owner: Any, node: Node) -> Any:
    # torch.compile converts under a fake mode, but constants need real memory.
    with compilation.during(interpreter=owner, node=node, branch=""), real_tensors():
        return route.CONVERT.chain("run_node", inner)(owner, node)


def _run_node_of_branch(inner: Callable[..., Any], owner: Any, node: Node) -> Any:
    with compilation.during(node=node, branch=f"{owner.name_prefix}/"):
        return inner(owner, node)


def _call_converter(
    inner: Callable[..., Any], owner: Any, target: Any, args: Any, kwargs: Any
) -> Any:
    node = interpreter.current_node()
    actions = (step.action for step in route.CONVERT.steps if step.function == "call_converter")
    adapters = [adapter for takes, adapter in actions if takes(node)]

    def convert(depth: int, operands: Sequence[Any]) -> Any:
        if depth == len(adapters):
            return inner(owner, target, tuple(operands), kwargs)
        return adapters[depth](functools.partial(convert, depth + 1), node, operands, kwargs)

    return convert(0, args)

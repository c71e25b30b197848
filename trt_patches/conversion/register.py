"""Registers a function of tensors and sizes as a Torch-TensorRT converter."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from trt_patches import upstream
from trt_patches.errors import ConversionError
from trt_patches.fx.nodes import describe, tensors_of, value_of
from trt_patches.network import HELD, MAX_RANK, Dim, Net, Tensor
from trt_patches.patching.edits import Edits
from trt_patches.upstream import interpreter
from trt_patches.upstream.registry import Validator, override_converter

from .operands import Operands, engine_dtype


@dataclass(frozen=True)
class Call:
    """The node being converted."""

    net: Net
    node: Node

    @property
    def dtype(self) -> torch.dtype:
        """PyTorch's type for the (first) result."""
        return engine_dtype(tensors_of(self.node)[0].dtype)

    def uses(self, index: int) -> bool:
        """Whether the graph reads that one of several results."""
        return any(user.args[1:] == (index,) for user in self.node.users)


def register(
    edits: Edits,
    target: Any,
    function: Callable[..., Any],
    accepts: Validator | None = None,
    stock: Callable[[Node], bool] | None = None,
) -> None:
    """`function(call, *args, **kwargs)` mirrors the operator's ATen signature.

    A node runs in PyTorch if TensorRT cannot hold its tensors or `accepts` says no. The stock
    converters see only the nodes that `stock` picks, and see them first.
    """

    def validator(node: Node, settings: Any = None) -> bool:
        if not _holdable(node, settings):
            return False
        recorded = all(value_of(n) is not None for n in (node, *node.all_input_nodes))
        return accepts is None or (recorded and accepts(node, settings))

    def converter(ctx: Any, target: Any, args: Any, kwargs: Any, name: str) -> Any:
        node = interpreter.current_node()
        cause = None
        # torch.compile converts under a fake mode, but constants need real memory.
        with interpreter.logged_errors() as errors, _disable_current_modes():
            try:
                result = _convert(function, node, args, kwargs, name)
            except Exception as error:
                cause = error
        if errors or cause:
            said = f"TensorRT says: {errors[0]}" if errors else f"{type(cause).__name__}: {cause}"
            raise ConversionError(
                f"could not convert {describe(node)}. {said}. To run it in PyTorch, pass "
                f"torch_executed_ops={{{upstream.hook('qualified_name')(target)!r}}}"
            ) from cause
        return result

    interpreter.observe(edits)
    override_converter(edits, target, converter, validator, stock)


def _convert(function: Callable[..., Any], node: Node, args: Any, kwargs: Any, name: str) -> Any:
    net = interpreter.network(interpreter.current(), name)
    operands = Operands(net, interpreter.current())
    schema = getattr(node.target, "_schema", None)
    names = [entry.name for entry in schema.arguments] if schema else ["left", "right"]
    result = function(
        Call(net, node),
        *map(operands.convert, node.args, args, names),
        **{key: operands.convert(node.kwargs[key], kwargs[key], key) for key in kwargs},
    )
    given = tree_leaves((args, kwargs))

    def finish(value: Any, recorded: Any) -> Any:
        if not isinstance(value, Tensor):
            return value.raw if isinstance(value, Dim) else value
        if isinstance(recorded, torch.Tensor) and engine_dtype(recorded.dtype) in HELD:
            value = value.cast(engine_dtype(recorded.dtype))
        if any(value.raw is operand for operand in given):  # it may become an engine's output
            value = value.copy()
        if len(value.raw.shape) != value.rank:  # also makes TensorRT check the new layers now
            raise ValueError(f"expected a result of rank {value.rank}")
        return value.raw

    if isinstance(result, tuple):
        return tuple(map(finish, result, value_of(node) or [None] * len(result)))
    return finish(result, value_of(node))


def _holdable(node: Node, settings: Any) -> bool:
    # Torch-TensorRT rewrites complex tensors as real ones, and the records may lag behind.
    held = set(HELD) | {torch.complex64}
    if getattr(settings, "truncate_double", False):
        held.add(torch.float64)
    if upstream.is_rtx() and not upstream.tensorrt_at_least("1.6"):
        held.remove(torch.int8)
    results = tensors_of(node)
    if any(t.dtype == torch.uint8 for t in results) and any(u.op != "output" for u in node.users):
        return False  # an engine holds uint8 only at its inputs and outputs
    tensors = results + tensors_of((node.args, node.kwargs))
    return all(t.dtype in held and t.dim() <= MAX_RANK for t in tensors)

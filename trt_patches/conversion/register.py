"""Registers a function of tensors and sizes as a Torch-TensorRT converter."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from trt_patches import upstream
from trt_patches.errors import ConversionError
from trt_patches.fx.nodes import describe, tensors_of, value_of
from trt_patches.network import BYTES, HELD, Dim, Net, Tensor
from trt_patches.patching import compilation
from trt_patches.patching.edits import Edits
from trt_patches.pipeline import observe
from trt_patches.pipeline.placement import Declines, declined
from trt_patches.upstream import interpreter
from trt_patches.upstream.pytorch import schema_of, tree_leaves
from trt_patches.upstream.registry import Picks, override_converter

from .limits import too_large, unholdable
from .operands import Operands, engine_dtype


@dataclass(frozen=True)
class Call:
    """The node being converted."""

    net: Net
    node: Node

    @property
    def dtype(self) -> torch.dtype:
        """The type in which to make the (first) result: PyTorch's, or int32 for uint8."""
        dtype = engine_dtype(tensors_of(self.node)[0].dtype)
        return torch.int32 if dtype in BYTES else dtype

    @property
    def settings(self) -> Any:
        return interpreter.current().compilation_settings

    def uses(self, index: int) -> bool:
        """Whether the graph reads that one of several results."""
        return any(user.args[1:] == (index,) for user in self.node.users)


def register(
    edits: Edits,
    target: Any,
    function: Callable[..., Any],
    declines: Declines | None = None,
    *,
    takes: Picks | None = None,
    stock: Picks | None = None,
    any_volume: bool = False,
) -> None:
    """`function(call, *args, **kwargs)` mirrors the operator's ATen signature.

    It converts every node of the operator, or just those that `takes` picks. A node of ours runs in
    PyTorch if TensorRT cannot hold its tensors or `declines` gives a reason. The upstream
    converters have the first try at the nodes that `stock` picks. `any_volume` says that the
    function has run right beyond 2**31 elements.
    """

    def is_ours(node: Node) -> bool:
        """Whether we convert the node.

        A graph that was not exported may lack the metadata that we need to decide.
        """
        judged = _is_recorded(node) or not (declines or takes)
        return judged and (takes is None or takes(node))

    def leaves_to_stock(node: Node) -> bool:
        return not is_ours(node) or (stock is not None and stock(node))

    def validator(node: Node, settings: Any = None) -> bool:
        return is_ours(node) and not declined(
            edits.name,
            node,
            unholdable(node, settings)
            or (None if any_volume else too_large(node))
            or (declines(node, settings) if declines else None),
        )

    def converter(ctx: Any, target: Any, args: Any, kwargs: Any, name: str) -> Any:
        compilation.note(edits.name)
        node = interpreter.current_node()
        cause = None
        with interpreter.logged_errors() as errors:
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

    observe(edits)
    override_converter(edits, target, converter, validator, leaves_to_stock)


def current_net(role: str) -> Net:
    """The `Net` for layers that are added beside an upstream converter's layers.

    `role` keeps their names distinct.
    """
    return _net(f"{interpreter.current_name()}_{role}")


def _net(name: str) -> Net:
    owner = interpreter.current()
    return Net(owner.ctx.net, name, interpreter.constant_maker(owner))


def _is_recorded(node: Node) -> bool:
    return all(value_of(n) is not None for n in (node, *node.all_input_nodes))


def _convert(function: Callable[..., Any], node: Node, args: Any, kwargs: Any, name: str) -> Any:
    net = _net(name)
    operands = Operands(net, interpreter.current())
    schema = schema_of(node.target)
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

    if isinstance(result, (tuple, list)):
        return tuple(map(finish, result, value_of(node) or [None] * len(result)))
    return finish(result, value_of(node))

"""Python's arithmetic on dynamic sizes, as in `x / x.shape[0] ** 0.5` or `int(length * 0.6)`"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from trt_patches import upstream
from trt_patches.conversion.operands import as_tensor
from trt_patches.conversion.register import Call, register
from trt_patches.fx.families import packets
from trt_patches.fx.nodes import (
    bounds,
    is_dynamic,
    is_size_arithmetic,
    packet_of,
    tensors_of,
    value_of,
)
from trt_patches.network import Dim, Size, Tensor, full, product
from trt_patches.patching import compilation
from trt_patches.patching.case import Case, length, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import keep_in_pytorch
from trt_patches.upstream.interpreter import is_converting
from trt_patches.upstream.pytorch import schema_of

PATCH = Patch(
    fault="A negative size's `%` has the wrong sign. Through 2.14 `size / 3` is silently rounded "
    "to an integer, and a float made from a size, as in a resize by 0.6, cannot enter an engine. "
    "Neither can a comparison of sizes. Filling a dynamic shape with an integer can fail, and so "
    "does an activation whose parameter is computed from a size.",
    fix="Follows Python's rules. A float that determines a size is computed in PyTorch, in "
    "float64. Such an activation runs in PyTorch too.",
    symptoms=("is of type : <class 'torch.SymBool'>",),
)

Number = Tensor | float | Dim
_IN_FLOAT32: dict[Any, Callable[..., Tensor]] = {
    **{f: f for f in (operator.add, operator.sub, operator.mul, operator.truediv, operator.neg)},
    operator.pow: Tensor.power,
    torch.sym_float: lambda x: x,
}
_CONVERTED_TRUTHS = (operator.eq, torch.sym_not)
_ACTIVATIONS = packets("leaky_relu elu softplus")


def _of_floats(function: Callable[..., Tensor], call: Call, *numbers: Number) -> Tensor:
    return function(*(as_tensor(call.net, n, torch.float32) for n in numbers))


def modulo(call: Call, left: Size, right: Size) -> Tensor:
    return (as_tensor(call.net, left, torch.int64) % right).reshape((1,))


def power(call: Call, left: Size, right: int) -> Size:
    return product([left] * right)


def filled(call: Call, size: list[Size], fill_value: Number, **options: Any) -> Tensor:
    if isinstance(fill_value, Tensor):
        return fill_value.cast(call.dtype).broadcast_to(size)
    return full(call.net, size, fill_value, call.dtype)


def _fill_is_beyond_stock(node: Node) -> bool:
    """It takes only a constant, and fills a dynamic shape by adding that to a range times 0.

    That fails for a number as a boolean, beyond int32, and before a division of opposite signs.
    """
    result, value = value_of(node), node.args[1]
    is_whole = not (result.is_floating_point() or result.is_complex() or isinstance(value, bool))
    return isinstance(value, Node) or (is_whole and is_dynamic(result.shape))


def _is_float(node: Node) -> bool:
    return isinstance(value_of(node), torch.SymFloat)


def _is_negative_modulo(node: Node) -> bool:
    return is_size_arithmetic(node) and min(bounds(n)[0] for n in value_of(node.args)) < 0


def _is_whole_power(node: Node) -> bool:
    return is_size_arithmetic(node) and isinstance(node.args[1], int)


def _needs_float64(node: Node) -> bool:
    """Whether the float's last digits can reach a size, a comparison, a float64 or the caller."""
    return any(
        _needs_float64(user)
        if _is_float(user) and user.target in _IN_FLOAT32
        else _reads_all_digits(user)
        for user in node.users
    )


def _reads_all_digits(node: Node) -> bool:
    if node.op == "output":  # of a graph that is being converted, it is only the engine's edge
        return not is_converting()
    is_double = any(tensor.dtype == torch.float64 for tensor in tensors_of(node))
    return is_double or node.target is torch.ops.aten.arange.start_step or _is_number(node)


def _is_number(node: Node) -> bool:
    return isinstance(value_of(node), (torch.SymInt, torch.SymFloat, torch.SymBool))


def _is_truth_in_pytorch(node: Node) -> bool:
    if not isinstance(value_of(node), torch.SymBool):
        return False
    is_returned = any(user.op == "output" for user in node.users) and not is_converting()
    is_converted = node.target in _CONVERTED_TRUTHS and not is_returned
    return not is_converted or any(map(_is_truth_in_pytorch, node.all_input_nodes))


def _beyond_an_engine(node: Node, settings: Any) -> str | None:
    is_python = schema_of(node.target) is None and node.target is not operator.getitem
    if is_python and _is_float(node) and (node.target not in _IN_FLOAT32 or _needs_float64(node)):
        return "the result depends on this float's last digits"
    if any(map(_is_truth_in_pytorch, node.all_input_nodes)):
        return "a comparison of sizes cannot enter an engine"
    if node.target in _CONVERTED_TRUTHS and _is_truth_in_pytorch(node):
        return "the model returns this comparison of sizes"
    if packet_of(node) in _ACTIVATIONS and any(isinstance(n, Node) for n in node.args[1:2]):
        return "the activation layer takes only a constant parameter"
    return None


def _floats_as_scalars(inner: Callable[..., Any], part: GraphModule, *a: Any, **kw: Any) -> Any:
    """They are declared with one axis, but the runtimes pass them with none."""
    inputs = inner(part, *a, **kw)
    floats = {node.name for node in part.graph.find_nodes(op="placeholder") if _is_float(node)}
    compilation.note(__name__, floats)
    return [
        type(spec)(shape=(), dtype=spec.dtype, name=spec.name) if spec.name in floats else spec
        for spec in inputs
    ]


def install(edits: Edits) -> None:
    keep_in_pytorch(edits, _beyond_an_engine)
    for target, function in _IN_FLOAT32.items():
        register(edits, target, functools.partial(_of_floats, function), takes=_is_float)
    register(edits, operator.mod, modulo, takes=_is_negative_modulo)
    register(edits, operator.pow, power, takes=_is_whole_power)
    register(edits, torch.ops.aten.full.default, filled, takes=_fill_is_beyond_stock)
    if not upstream.does("floats as engine inputs"):
        edits.intercept(upstream.hook("engine_inputs"), _floats_as_scalars)


def cases() -> list[Case]:
    return [
        Case(
            "a third of a size, and a negative one's remainder",
            lambda x: x * (x.shape[0] / 3) + (5 - x.shape[0]) % 4,
            rows(),
            length(),
        )
    ]

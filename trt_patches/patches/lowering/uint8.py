"""Works on uint8 tensors as int32, since an engine holds uint8 only at its inputs and outputs."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from trt_patches import upstream
from trt_patches.fx.emit import cast, emit
from trt_patches.fx.families import GATHERS, SPLITS, VIEWS, packets
from trt_patches.fx.nodes import packet_of, tensors_of, value_of
from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Pass, Purpose, keep_in_pytorch, rewrite, route

PATCH = Patch(
    fault="Rearranging, indexing, padding or computing with uint8 tensors fails the build, splits "
    "the engine or does not wrap around.",
    fix="Works in int32, and wraps results as PyTorch does.",
)

aten = torch.ops.aten
# These only move or pick values.
_IN_RANGE = VIEWS | SPLITS | GATHERS
_IN_RANGE |= packets(
    "cat diagonal where slice_scatter select_scatter index_copy masked_scatter copy amax amin max "
    "min maximum minimum sort topk argmax argmin abs sign relu any pixel_shuffle pixel_unshuffle "
    "reflection_pad1d reflection_pad2d reflection_pad3d "
    "replication_pad1d replication_pad2d replication_pad3d"
)
_WRAPPING = packets(
    "constant_pad_nd index_put scatter scatter_add sum prod cumsum full floor_divide"
)
_INDEXING = (aten.index, aten.index_put)


class _Widening:
    def __init__(self) -> None:
        self._wide: dict[Node, Node] = {}  # by the uint8 node that each stands for

    def rewrite(self, node: Node) -> None:
        recorded = tensors_of(node)
        if node.target is operator.getitem:
            return self._take_part(node)
        if packet_of(node) is aten._to_copy:
            return self._cast(node)
        kwargs = {k: torch.int32 if v is torch.uint8 else v for k, v in node.kwargs.items()}
        args, kwargs = map_arg((_wrapped_numbers(node), kwargs), self._widened)
        wide = emit(node, node.target, *args, **kwargs)
        if len(recorded) > 1 or not isinstance(value_of(node), torch.Tensor):
            self._wide[node] = wide
            return None
        return self._replace(node, wide, wraps=packet_of(node) not in _IN_RANGE)

    def _take_part(self, node: Node) -> None:
        whole: Any = node.args[0]
        if whole in self._wide:
            self._replace(node, emit(node, node.target, self._wide[whole], node.args[1]), False)

    def _cast(self, node: Node) -> None:
        source: Any = node.args[0]
        if value_of(node).device == value_of(source).device:
            self._replace(node, self._widened(source), wraps=value_of(source).dtype != torch.bool)

    def _replace(self, node: Node, wide: Node, wraps: bool) -> None:
        """The uint8 result is made too, and dropped later if only int32 replacements read it."""
        dtype = value_of(node).dtype
        if dtype != torch.uint8:
            node.replace_all_uses_with(cast(wide, dtype))
            return
        wide = cast(wide, torch.int32)
        if wraps:
            carry = emit(node, aten.floor_divide.default, wide, 256)
            wide = emit(node, aten.sub.Tensor, wide, emit(node, aten.mul.Tensor, carry, 256))
        narrow = cast(cast(wide, torch.float32), torch.uint8)
        self._wide[narrow] = wide
        node.replace_all_uses_with(narrow)

    def _widened(self, node: Node) -> Node:
        if not _has_bytes(node) or not isinstance(value_of(node), torch.Tensor):
            return node
        if node not in self._wide:  # TensorRT converts uint8 only to and from floats
            self._wide[node] = cast(cast(node, torch.float32), torch.int32)
        return self._wide[node]


def _wrapped_numbers(node: Node) -> tuple[Any, ...]:
    """Beside a uint8 tensor, PyTorch takes -1 for 255."""
    dtypes = {tensor.dtype for tensor in tensors_of(node.args)}
    if dtypes != {torch.uint8} or not _is_pointwise(node) or value_of(node).is_floating_point():
        return node.args
    wraps = packet_of(node) is not aten.pow
    return tuple(n % 256 if wraps and type(n) is int else n for n in node.args)


def _is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def _has_bytes(argument: Any) -> bool:
    return any(tensor.dtype == torch.uint8 for tensor in tensors_of(argument))


def _is_known(node: Node) -> bool:
    packet = packet_of(node)
    if packet in _INDEXING and _has_bytes(node.args[1]):  # an old spelling of a mask
        return False
    if packet is aten.where and _has_bytes(node.args[0]):
        return False
    if packet is aten.view and node.target is not aten.view.default:  # as another type
        return False
    known = packet in _IN_RANGE or packet in _WRAPPING or _is_pointwise(node)
    return known or packet in (aten._to_copy, operator.getitem)


def _widen(gm: GraphModule) -> bool:
    calls = (node for node in gm.graph.nodes if node.op == "call_function")
    nodes = [n for n in calls if _has_bytes((n, n.args)) and tensors_of(n) and _is_known(n)]
    widening = _Widening()
    for node in nodes:
        with gm.graph.inserting_before(node):
            widening.rewrite(node)
    return bool(nodes)


def _computes_in_bytes(node: Node, settings: Any) -> str | None:
    if not str(node.target).startswith(("aten.", "prims.")) or packet_of(node) is aten.sym_size:
        return None
    if packet_of(node) is aten._to_copy:
        inside = _has_bytes(node) and any(user.op != "output" for user in node.users)
        return "an engine holds uint8 only at its inputs and outputs" if inside else None
    return "an engine cannot compute with uint8" if _has_bytes((node, node.args)) else None


def _refused_by_stock(inner: Callable[..., bool], node: Node) -> bool:
    """Upstream would leave the cast that produces an output to PyTorch."""
    last = packet_of(node) is aten._to_copy and all(user.op == "output" for user in node.users)
    return not last and inner(node)


def install(edits: Edits) -> None:
    rewrite(edits, route.REPRESENT, Pass(_widen, Purpose.SPEED))
    keep_in_pytorch(edits, _computes_in_bytes)
    if upstream.has("makes_uint8"):
        edits.intercept(upstream.hook("makes_uint8"), _refused_by_stock)


def _as_bytes(x: torch.Tensor) -> torch.Tensor:
    image = (x * 255).to(torch.uint8)
    return F.pad(image[1:, :, [2, 1, 0]].permute(2, 0, 1).flip(2) + 100, (1, 1)) / 255


def cases() -> list[Case]:
    return [Case("an image of bytes", _as_bytes, [(torch.rand(7, 8, 3),)])]

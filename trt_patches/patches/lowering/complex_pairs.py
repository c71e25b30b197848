"""Holds each complex tensor as two real ones, and leaves other complex operators to PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from trt_patches import upstream
from trt_patches.fx.emit import emit
from trt_patches.fx.families import GATHERS, VIEWS, packets
from trt_patches.fx.nodes import known_equal, packet_of, tensors_of, value_of
from trt_patches.patching import compilation
from trt_patches.patching.case import Case, length, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Pass, Purpose, leave_to_pytorch, rewrite, route

PATCH = Patch(
    fault="The upstream rewrite of complex tensors crashes on dynamic sizes and around an FFT, as "
    "in `stft`, and on 2.11 for most models. On 2.14 it fixes a dynamic number of frames.",
    fix="Uses real arithmetic on the real and imaginary parts. FFTs run in PyTorch.",
    symptoms=(
        "Cannot call numel() on tensor with symbolic sizes/strides",
        "permute(sparse_coo): number of dimensions in the tensor input does not match",
    ),
)

aten = torch.ops.aten
Pair = tuple[Node, Node]
# Each acts on the two parts alike.
_LINEAR = VIEWS | GATHERS | packets("neg")


class _Rewrite:
    """Rewrites one node. `pairs` has the parts of the complex nodes so far."""

    def __init__(self, node: Node, pairs: dict[Node, Pair]) -> None:
        self._node, self._pairs = node, pairs
        self._emit = functools.partial(emit, node)

    def result(self) -> Pair | Node | None:
        """None if the operator is not known here."""
        node, packet = self._node, packet_of(self._node)
        if packet in _LINEAR and _is_complex(node):
            return self._each(
                lambda part: self._emit(node.target, part, *node.args[1:], **node.kwargs)
            )
        if packet is aten.sym_size:
            return node.graph.call_function(
                aten.sym_size.int, (self._parts(node.args[0])[0], node.args[1])
            )
        method = getattr(self, f"_on_{getattr(packet, '__name__', '').lstrip('_')}", None)
        return method(*node.args, **node.kwargs) if method else None

    def _parts(self, value: Any) -> Pair:
        if value not in self._pairs:
            self._pairs[value] = self._on_view_as_complex(
                self._emit(aten.view_as_real.default, value)
            )
        return self._pairs[value]

    def _each(self, function: Callable[[Node], Node]) -> Pair:
        real, imaginary = map(function, self._parts(self._node.args[0]))
        return real, imaginary

    def _on_view_as_complex(self, x: Node) -> Pair:
        return self._emit(aten.select.int, x, -1, 0), self._emit(aten.select.int, x, -1, 1)

    def _on_view_as_real(self, z: Node) -> Node:
        columns = [self._emit(aten.unsqueeze.default, part, -1) for part in self._parts(z)]
        return self._emit(aten.cat.default, columns, -1)

    def _on_complex(self, real: Node, imaginary: Node) -> Pair | None:
        alike = known_equal(value_of(real).shape, value_of(imaginary).shape)
        return (real, imaginary) if alike else None

    def _on_polar(self, length: Node, angle: Node) -> Pair:
        cos, sin = (self._emit(op, angle) for op in (aten.cos.default, aten.sin.default))
        return self._times(length, cos), self._times(length, sin)

    def _on_conj(self, z: Node) -> Pair:
        real, imaginary = self._parts(z)
        return real, self._emit(aten.neg.default, imaginary)

    def _on_to_copy(self, z: Node, **options: Any) -> Pair | None:
        before, after = value_of(z), value_of(self._node)
        return (
            self._parts(z) if (before.dtype, before.device) == (after.dtype, after.device) else None
        )

    def _on_cat(self, parts: Sequence[Node], dim: int = 0) -> Pair | None:
        if not all(map(_is_complex, parts)):
            return None
        real, imaginary = zip(*map(self._parts, parts), strict=True)
        return self._emit(aten.cat.default, list(real), dim), self._emit(
            aten.cat.default, list(imaginary), dim
        )

    def _on_add(self, a: Any, b: Any, **options: Any) -> Pair | None:
        if not (_is_complex(a) and _is_complex(b)) or isinstance(options.get("alpha"), complex):
            return None
        both = zip(self._parts(a), self._parts(b), strict=True)
        real, imaginary = (self._emit(self._node.target, *parts, **options) for parts in both)
        return real, imaginary

    _on_sub = _on_add

    def _on_mul(self, a: Any, b: Any) -> Pair | None:
        a, b = (a, b) if _is_complex(a) else (b, a)
        if not _is_complex(a) or isinstance(b, complex):
            return None
        p, q = self._parts(a)
        if not _is_complex(b):
            return self._times(p, b), self._times(q, b)
        r, s = self._parts(b)
        real = self._emit(aten.sub.Tensor, self._times(p, r), self._times(q, s))
        return real, self._emit(aten.add.Tensor, self._times(p, s), self._times(q, r))

    def _times(self, a: Node, b: Any) -> Node:
        return self._emit(aten.mul.Tensor, a, b)


def _is_complex(argument: Any) -> bool:
    return any(tensor.is_complex() for tensor in tensors_of(argument))


def _touches_complex(node: Node) -> bool:
    return node.op == "call_function" and _is_complex((node, node.args))


def _rewrite(graph: Graph) -> None:
    pairs: dict[Node, Pair] = {}
    for node in [*filter(_touches_complex, graph.nodes)]:
        with graph.inserting_before(node):
            result = _Rewrite(node, pairs).result()
            if isinstance(result, tuple):  # dropped later, unless an unknown operator reads it
                pairs[whole := emit(node, aten.complex.default, *result)] = result
                result = whole
        if result is not None:
            result.meta.setdefault("val", value_of(node))
            node.replace_all_uses_with(result)


def _is_ours(graph: Graph) -> bool:
    """From 2.12 upstream handles complex inputs and outputs in its engines, so we leave those."""
    nodes = [node for node in graph.nodes if _is_complex(node)]
    edges = (*graph.find_nodes(op="placeholder"), *graph.output_node().all_input_nodes)
    has_fft = any("fft" in str(node.target) for n in nodes for node in (n, *n.users))
    return bool(nodes) and (
        has_fft or not upstream.does("complex inputs and outputs") or not _is_complex(edges)
    )


def _as_pairs(gm: GraphModule) -> bool:
    if ours := _is_ours(gm.graph):
        compilation.lowering().notes[__name__] = True
        _rewrite(gm.graph)
        rest = filter(_touches_complex, gm.graph.nodes)
        leave_to_pytorch(rest, "an engine cannot hold complex numbers")
    return ours


def _stock_rewrite(inner: Callable[..., Any], gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
    return gm if __name__ in compilation.lowering().notes else inner(gm, *args, **kwargs)


def install(edits: Edits) -> None:
    rewrite(edits, route.REPRESENT, Pass(_as_pairs, Purpose.GUARD, _touches_complex))
    edits.intercept(upstream.hook("rewrite_complex"), _stock_rewrite)
    if upstream.has("retrace_complex"):
        edits.intercept(upstream.hook("retrace_complex"), _stock_rewrite)


def _rotated(x: torch.Tensor) -> torch.Tensor:
    angles = torch.arange(x.shape[0], device=x.device).float()[:, None].repeat(1, 2)
    turns = torch.polar(torch.ones_like(angles), angles)
    return torch.view_as_real(torch.view_as_complex(x.view(-1, 2, 2)) * turns).flatten(1)


def _filtered(x: torch.Tensor) -> torch.Tensor:
    return x.add(torch.fft.irfft(torch.fft.rfft(x.relu()) * 0.5))


def cases() -> list[Case]:
    return [
        Case("complex rotary angles, dynamic", _rotated, rows(), length(64)),
        Case("an FFT and its inverse", _filtered, rows()[:1], may_fall_back=True),
    ]

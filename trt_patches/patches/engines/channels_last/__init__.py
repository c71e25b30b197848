"""Passes images channels-last between engines and the convolutions that run in PyTorch.

An engine's inputs and outputs are always contiguous. So such an image crosses with its axes
permuted, and PyTorch permutes them back, which there is only a view.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, Node

from trt_patches import upstream
from trt_patches.fx.emit import recording
from trt_patches.fx.families import overloads
from trt_patches.fx.nodes import constant_of, known_equal, value_of
from trt_patches.network import HALVES
from trt_patches.patching import compilation
from trt_patches.patching.case import Case, Compile
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import around, guard_again
from trt_patches.pipeline.outline import engine_calls
from trt_patches.upstream.partitioning import is_excluded
from trt_patches.upstream.pytorch import real_tensors

from .edges import (
    TO_FIRST,
    TO_LAST,
    Edge,
    edges_of,
    keep_channels_last,
    pass_channels_last,
    permuted,
    read_instead,
)

PATCH = Patch(
    fault="With convolutions in `torch_executed_ops`, cuDNN transposes the input, the weights and "
    "the result of each half-precision one, and PyTorch adds its bias in one more kernel.",
    fix="Engines exchange channels-last images with those convolutions, and add their biases.",
)

aten = torch.ops.aten
_ADDED_TO_ENGINES = overloads("add.Tensor clone permute unsqueeze")


def _is_a_candidate(node: Node) -> bool:
    if node.target is not aten.convolution.default:
        return False
    is_fixed = all(getattr(weight, "op", None) == "get_attr" for weight in node.args[1:3] if weight)
    return is_fixed and value_of(node).dim() == 4 and value_of(node).dtype in HALVES


def _convolutions(
    candidates: list[Node], edges: list[Edge], engines: Collection[Graph]
) -> list[Node]:
    """Those whose results only engines and other such convolutions read, at any strides."""
    for_engines = {e.result for e in edges if all(node.graph in engines for node in e.inputs)}
    found: list[Node] = []
    for node in reversed(candidates):
        if all(node in for_engines if u.op == "output" else u in found for u in node.users):
            found.append(node)
    return found


def _hold(before: Node, name: str, value: Tensor) -> Node:
    part: Any = before.graph.owning_module
    part.register_parameter(name, nn.Parameter(value, requires_grad=False))
    with before.graph.inserting_before(before), recording(before) as mode:
        node = before.graph.get_attr(name)
        node.meta["val"] = mode.from_tensor(value, static_shapes=True)
    return node


def _replace_weight(convolution: Node, place: int, new: Node | None) -> None:
    old: Any = convolution.args[place]
    convolution.update_arg(place, new)
    graph, (path, _, name) = old.graph, old.target.rpartition(".")
    if not old.users:
        graph.erase_node(old)
    if all(node.target != old.target for node in graph.find_nodes(op="get_attr")):
        delattr(graph.owning_module.get_submodule(path), name)


def _permute_weights(convolution: Node) -> None:
    """They are held contiguous, as a saved program expects."""
    old: Any = convolution.args[1]
    with real_tensors():
        weights = constant_of(old).detach().permute(TO_LAST).contiguous()
    held = _hold(convolution, f"_weights_of_{convolution.name}", weights)
    with convolution.graph.inserting_before(convolution):
        _replace_weight(convolution, 1, permuted(held, TO_FIRST))


def _add_bias_in_engines(edge: Edge) -> None:
    old: Any = edge.result.args[2]
    with real_tensors():
        bias = constant_of(old).detach().reshape(1, -1, 1, 1).clone()
    for node in edge.inputs:
        held = _hold(min(node.users), f"_bias_of_{edge.result.name}", bias)
        read_instead(node, aten.add.Tensor, held)
    _replace_weight(edge.result, 2, None)


def _may_act(settings: Any) -> bool:
    """A refit looks for the model's own weights."""
    is_ruled_out = any(is_excluded(op, settings) for op in _ADDED_TO_ENGINES)
    is_wanted = is_excluded(aten.convolution.default, settings) and not is_ruled_out
    return is_wanted and bool(settings.immutable_weights)


def _partition(inner: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    gm, support = inner(*args, **kwargs)
    settings = upstream.hook("registry").compilation_settings
    if not _may_act(settings):
        return gm, support
    parts = [constant_of(call) for call in gm.graph.find_nodes(op="call_module")]
    candidates = [node for p in parts for node in p.graph.nodes if _is_a_candidate(node)]
    engines, edges = {part.graph: part for _, part in engine_calls(gm)}, list(edges_of(gm))
    convolutions = _convolutions(candidates, edges, engines)
    shapes = [value_of(x).shape for node in convolutions for x in (node, node.args[0])]

    def is_an_image(edge: Edge) -> bool:
        """One that goes from engine to engine, as a shortcut does, is known by its shape."""
        shape = getattr(value_of(edge.result), "shape", ())
        ends = edge.result, *(user for node in edge.inputs for user in node.users)
        take_any_strides = all(node.graph in engines or node in convolutions for node in ends)
        return take_any_strides and any(known_equal(shape, other) for other in shapes)

    for edge in list(filter(is_an_image, edges)):
        if edge.result in convolutions and len(edge.result.users) == 1 and edge.result.args[2]:
            _add_bias_in_engines(edge)
        pass_channels_last(edge)
    for node in convolutions:
        _permute_weights(node)
    for engine in engines.values() if convolutions else ():
        keep_channels_last(engine)
        guard_again(engine, settings)
    for part in parts:
        part.recompile()
    compilation.note(__name__, convolutions)
    return gm, support


def install(edits: Edits) -> None:
    upstream.hook("registry")
    around(edits, "fast_partition", _partition)


def _has_channels_last(case: Case, compile: Compile) -> str | None:
    shapes = [tuple(weight.shape) for weight in compile(case).parameters()]
    return None if shapes == [(8, 3, 3, 8)] else "the convolution's channels come first"


def cases() -> list[Case]:
    return [
        Case(
            "a convolution in PyTorch",
            nn.Sequential(nn.Tanh(), nn.Conv2d(8, 8, 3), nn.ReLU()).half(),
            [(torch.randn(2, 8, 6, 5).half(),)],
            options={"torch_executed_ops": {"torch.ops.aten.convolution.default"}},
            may_fall_back=True,
            inspect=_has_channels_last,
        )
    ]

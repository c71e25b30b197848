"""Finds the writes to inputs under torch.compile, whose upstream backend writes to clones instead.

Every tensor input is also made an output. After functionalization such an output is either still
the input, or the value that the input must end with.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch.fx import GraphModule, Node

from trt_patches.fx.nodes import value_of
from trt_patches.upstream.pytorch import share_storage

aten = torch.ops.aten
_SAME_VALUE = (
    "clone",
    "contiguous",
    "detach",
    aten.clone.default,
    aten.alias.default,
    aten.detach.default,
)


class AliasedInputs(RuntimeError):
    """A written input shares memory with another, which a functional graph cannot express."""


class TracedWrites:
    def __init__(self, gm: GraphModule, samples: Sequence[Any]) -> None:
        inputs = zip(gm.graph.find_nodes(op="placeholder"), samples, strict=True)
        self._tensors = {
            node: sample for node, sample in inputs if isinstance(sample, torch.Tensor)
        }
        self._gm, self._nodes = gm, set(gm.graph.nodes)
        self._outputs = cast(tuple[Any, ...], gm.graph.output_node().args[0])
        self.compiled = False
        gm.graph.output_node().args = ((*self._outputs, *self._tensors),)
        gm.recompile()

    def as_copies(self, gm: GraphModule) -> None:
        """Gives the functional graph the form that export has: a `copy_` for each written input."""
        graph, count = gm.graph, len(self._outputs)
        output = graph.output_node()
        results: Any = output.args[0]
        inputs = [
            n for n in graph.find_nodes(op="placeholder") if isinstance(value_of(n), torch.Tensor)
        ]
        output.args = (tuple(results[:count]),)
        for name, target, final in zip(self._tensors, inputs, results[count:], strict=True):
            source = final
            while source.target in (aten.clone.default, aten.alias.default):
                source = source.args[0]
            if source is target:
                continue
            self._refuse_overlap(name)
            clone = next((user for user in target.users if user.target is aten.clone.default), None)
            if clone is not None:
                clone.replace_all_uses_with(target)
            with graph.inserting_before(output):
                graph.call_function(aten.copy_.default, (target, final))
        graph.eliminate_dead_code()
        gm.recompile()

    def original(self) -> GraphModule:
        """The traced graph as it was, without our outputs and the upstream clones."""
        graph = self._gm.graph
        output = graph.output_node()
        output.args = (tuple(output.args[0][: len(self._outputs)]),)  # type: ignore[index, arg-type]
        for node in graph.find_nodes(op="call_function", target=aten.clone.default):
            if node not in self._nodes:
                node.replace_all_uses_with(node.args[0])
                graph.erase_node(node)
        self._gm.recompile()
        return self._gm

    def _refuse_overlap(self, written: Node) -> None:
        for other, sample in self._tensors.items():
            if other is not written and _overlap(self._tensors[written], sample):
                raise AliasedInputs(f"{written} is written to and shares memory with {other}")


def expose_items(gm: GraphModule) -> None:
    """Lets `.item()` see past copies of a parameter, so that the upstream backend can fold it.

    For that the upstream backend deletes every clone, after which a write to a clone changes the
    original, and a clone taken before a write sees it.
    """
    for item in (n for n in gm.graph.find_nodes(op="call_method") if n.target == "item"):
        source = item.args[0]
        while source.target in _SAME_VALUE and len(source.users) == 1:
            source = source.args[0]
        item.update_arg(0, source)


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    if not share_storage(a, b):
        return False
    (a_start, a_stop), (b_start, b_stop) = _span(a), _span(b)
    return a_start < b_stop and b_start < a_stop


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    start = int(tensor.storage_offset())
    return start * tensor.element_size(), (start + last + 1) * tensor.element_size()

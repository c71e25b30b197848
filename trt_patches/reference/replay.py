"""Runs a lowered graph in eager PyTorch."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.node import map_aggregate
from torch.nn.attention import SDPBackend, sdpa_kernel

from trt_patches.fx.attention import only_result
from trt_patches.fx.families import ATTENTION, packets
from trt_patches.fx.nodes import nodes_of, packet_of, value_of
from trt_patches.upstream.pytorch import by_schema, schema_of, tree_leaves

aten = torch.ops.aten
UNINITIALIZED = packets("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
_MOST_UNFOLDED = 2**26  # elements, for one image
# cuDNN's attention would compile a kernel for each size.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def branches_of(module: GraphModule) -> set[tuple[Node, bool]]:
    """Each `torch.cond`, with each outcome."""
    conds = (node for node in nodes_of(module) if node.target is torch.ops.higher_order.cond)
    return {(node, outcome) for node in conds for outcome in (False, True)}


class Replay(Interpreter):
    """It writes to none of its inputs and weights.

    With a `device`, the graph is an engine's, which has all its tensors there. Weights are moved
    as they are used, so that they may be held on the CPU.
    """

    def __init__(self, module: GraphModule, device: torch.device | None = None) -> None:
        super().__init__(module)
        self.submodules.clear()  # it would keep an engine alive that has been replaced
        self.device = device
        self.branches_taken: set[tuple[Node, bool]] = set()

    def start(self, inputs: Sequence[Any]) -> None:
        self.env = {}
        for node, value in zip(self.graph.find_nodes(op="placeholder"), inputs, strict=True):
            self.env[node] = _as_recorded(value, value_of(node))

    def step(self, node: Node) -> None:
        if node.op != "placeholder":
            self.finish(node, self.run_node(node))

    def finish(self, node: Node, value: Any) -> None:
        self.env[node] = value
        for read in self.user_to_last_uses.get(node, ()):
            del self.env[read]

    def results(self, inputs: Sequence[Any], also: Iterable[Node] = ()) -> list[Any]:
        """The outputs, followed by the values of some other nodes."""
        self.start(inputs)
        kept = dict.fromkeys(also)
        for node in self.graph.nodes:
            self.step(node)
            if node in kept:
                kept[node] = self.env[node]
        outputs, self.env = self.env[self.graph.output_node()], {}
        return [*tree_leaves(outputs), *kept.values()]

    def values(self, inputs: Sequence[Any], wanted: Sequence[Node]) -> list[Any]:
        """The values of some nodes. It runs no more of the graph than it must."""
        self.start(inputs)
        kept = {node: self.env[node] for node in wanted if node in self.env}
        for node in self.graph.nodes:
            if len(kept) == len(wanted):
                break
            self.step(node)
            if node in wanted and node not in kept:
                kept[node] = self.env[node]
        self.env = {}
        return [kept[node] for node in wanted]

    def run_node(self, n: Node) -> Any:
        args, kwargs = self.fetch_args_kwargs_from_env(n)
        if n.op == "call_module" and isinstance(
            part := self.fetch_attr(str(n.target)), GraphModule
        ):
            results = self._nested(part).results(args)
            return results[0] if isinstance(part.graph.output_node().args[0], Node) else results
        if n.op != "call_function":
            return super().run_node(n)
        if n.target is torch.ops.higher_order.cond:
            self.branches_taken.add((n, bool(args[0])))
            return self._nested(args[1 if args[0] else 2]).results(args[3])
        if self.device:
            args, kwargs = map_aggregate((args, kwargs), self._on_device)
        return self.compute(n, args, kwargs)

    def compute(self, node: Node, args: Any, kwargs: Any) -> Any:
        op: Any = node.target
        packet = packet_of(node)
        if packet is aten._assert_tensor_metadata:
            return None
        if packet is aten.item and not isinstance(args[0], Tensor):  # of a size from an engine
            return args[0]
        if op is aten.view.default:  # an engine has no strides
            return args[0].reshape(args[1])
        if packet is aten.native_group_norm:  # it takes only the strides that it was traced with
            return op(args[0].contiguous(), *args[1:], **kwargs)
        if op is aten.convolution.default and _unfolds_cheaply(*args[:2]):
            return aten._convolution(*args, False, False, False, False)
        if packet is aten.topk:  # an engine always sorts, as PyTorch may
            return op(*args[:4], **{**kwargs, "sorted": True})
        if packet in ATTENTION and only_result(node):
            result = _attention(packet, **by_schema(op, args, kwargs))
            return result if packet is aten.scaled_dot_product_attention else [result, *[None] * 8]
        result = op(*_shielded(op, args), **kwargs)
        return result.zero_() if packet in UNINITIALIZED else result

    def _nested(self, module: GraphModule) -> Replay:
        nested = copy.copy(self)
        Replay.__init__(nested, module, self.device)
        nested.branches_taken = self.branches_taken
        return nested

    def _on_device(self, value: Any) -> Any:
        if isinstance(value, torch.device):
            return self.device
        return value.to(self.device) if isinstance(value, Tensor) else value


def _as_recorded(value: Any, recorded: Any) -> Any:
    """With `truncate_double`, an engine takes float32 where its graph has float64."""
    are_tensors = isinstance(value, Tensor) and isinstance(recorded, Tensor)
    return value.double() if are_tensors and recorded.dtype == torch.float64 else value


def _unfolds_cheaply(x: Tensor, weight: Tensor) -> bool:
    """Whether PyTorch's own kernels are enough. cuDNN takes seconds and much memory to load."""
    return x[:1].numel() * weight[0, 0].numel() <= _MOST_UNFOLDED or weight.shape[1] == 1


def _shielded(op: Any, args: Any) -> Any:
    schema = schema_of(op)
    if schema is None or not schema.is_mutable:
        return args
    return [
        value.clone() if isinstance(value, Tensor) and entry.is_write else value
        for entry, value in zip(schema.arguments, args, strict=False)
    ]


def _attention(kernel: Any, query: Tensor, key: Tensor, value: Tensor, **given: Any) -> Tensor:
    """The kernel that was traced takes only some types and strides, and no grouped heads."""
    mask, is_causal = given.get("attn_mask", given.get("attn_bias")), given.get("is_causal", False)
    rows, columns = query.shape[-2], key.shape[-2]
    offset = columns - rows if kernel is aten._scaled_dot_product_flash_attention else 0
    if is_causal and (mask is not None or offset):
        seen = query.new_ones(rows, columns, dtype=torch.bool).tril(offset)
        mask = seen if mask is None else mask.where(seen, mask.is_floating_point() and -torch.inf)
        is_causal = False
    if mask is not None and mask.is_floating_point():
        mask = mask.to(query.dtype)
    grouped = query.dim() > 2 and query.shape[-3] > key.shape[-3]
    # PyTorch can choose a fused kernel for strides that the kernel then refuses.
    is_aligned = all(step % 8 == 0 for x in (query, key, value) for step in x.stride()[:-1])
    with sdpa_kernel(_ATTENTION_KERNELS if is_aligned else SDPBackend.MATH):
        return F.scaled_dot_product_attention(
            query, key, value, mask, 0.0, is_causal, scale=given.get("scale"), enable_gqa=grouped
        )

"""A layer in PyTorch reads its transposed weights where they lie, not from an engine."""

from __future__ import annotations

import torch
from torch import nn
from torch.fx import GraphModule, Node

from trt_patches import upstream
from trt_patches.fx.nodes import constant_of
from trt_patches.patching import compilation
from trt_patches.patching.case import Case, Compile
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Pass, Purpose, rewrite, route
from trt_patches.upstream.partitioning import runs_in_pytorch
from trt_patches.upstream.pytorch import real_tensors

PATCH = Patch(
    fault="The transpose of a weight above 1 MiB is not folded. If a layer in PyTorch reads it, as "
    "large experts do, an engine holds the weight and writes all of it out in every call.",
    fix="Gives that layer a view of the weight.",
    first="2.15",
)

aten = torch.ops.aten


def _view(node: Node) -> torch.Tensor | None:
    """The value of a weight, or of a chain of transposes of one."""
    if node.op == "get_attr":
        return weight.detach() if isinstance(weight := constant_of(node), torch.Tensor) else None
    source = _view(node.all_input_nodes[0]) if node.target is aten.permute.default else None
    return None if source is None else aten.permute.default(source, node.args[1])


def _run(gm: GraphModule) -> bool:
    settings, is_changed = compilation.lowering().settings, False
    for node in gm.graph.find_nodes(op="call_function", target=aten.permute.default):
        with real_tensors():
            view = _view(node)
        if view is None or not (readers := [n for n in node.users if runs_in_pytorch(n, settings)]):
            continue
        with real_tensors():
            gm.register_parameter(name := f"_view_{node.name}", nn.Parameter(view, False))
        with gm.graph.inserting_before(node):
            held = gm.graph.get_attr(name)
        held.meta["val"], is_changed = node.meta["val"], True
        node.replace_all_uses_with(held, readers.__contains__)
    return is_changed


def install(edits: Edits) -> None:
    upstream.hook("registry")
    rewrite(edits, route.FINISH_LOWERING, Pass(_run, Purpose.SPEED))


class _Transposing(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(600, 600))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.mm(x.sin(), self.weight.T)


def _holds_the_weight(case: Case, compile: Compile) -> str | None:
    return None if list(compile(case).parameters()) else "the weight comes out of an engine"


def cases() -> list[Case]:
    return [
        Case(
            "a transposed weight of a product in PyTorch",
            _Transposing(),
            [(torch.randn(2, 600),)],
            options={"torch_executed_ops": {"torch.ops.aten.mm.default"}},
            may_fall_back=True,
            inspect=_holds_the_weight,
        )
    ]

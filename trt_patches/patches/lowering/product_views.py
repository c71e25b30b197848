"""A product that the user has put in PyTorch gets its operands as views, as in the eager model."""

from __future__ import annotations

import operator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from trt_patches.fx.families import PRODUCTS, RESHAPES, SPLITS, VIEWS
from trt_patches.fx.nodes import packet_of
from trt_patches.patching import compilation
from trt_patches.patching.case import Case, Compile
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Pass, Purpose, leave_to_pytorch, rewrite, route
from trt_patches.pipeline.outline import outline
from trt_patches.upstream.partitioning import is_named_for_pytorch

PATCH = Patch(
    fault="When products or attention are named in `torch_executed_ops`, the reshapes between them "
    "become engines of their own, each of which copies its tensor.",
    fix="Leaves those views to PyTorch too, where they cost nothing.",
)

aten = torch.ops.aten


def _is_a_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return packet_of(node.all_input_nodes[0]) in SPLITS
    return packet_of(node) in VIEWS | SPLITS


def _run(gm: GraphModule) -> bool:
    settings, nodes = compilation.lowering().settings, list(gm.graph.nodes)
    products = {n for n in nodes if packet_of(n) in PRODUCTS and is_named_for_pytorch(n, settings)}
    feeding = set(products)  # these, and the views that nothing else reads
    for node in reversed(nodes):
        if _is_a_view(node) and node.users and feeding.issuperset(node.users):
            feeding.add(node)
    between, views = set(products), []
    for node in nodes:
        if node in feeding and node not in products and node.all_input_nodes[0] in between:
            views.append(node)
            between.add(node)
        elif node.target is operator.getitem and node.all_input_nodes[0] in products:
            between.add(node)
    for node in views:
        if packet_of(node) is aten.clone:
            node.replace_all_uses_with(node.all_input_nodes[0])
        elif packet_of(node) in RESHAPES and node.target is not aten.view.dtype:
            node.target = aten.reshape.default
    leave_to_pytorch(views, "it is a view between two products that run in PyTorch")
    return bool(views)


def install(edits: Edits) -> None:
    rewrite(edits, route.FINISH_LOWERING, Pass(_run, Purpose.SPEED))


def _two_products(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(F.linear(x, weight).reshape(2, 2, 4).transpose(0, 1), weight).tanh()


def _is_one_engine(case: Case, compile: Compile) -> str | None:
    engines = outline([compile(case)]).engines
    return None if engines == 1 else f"it has {engines} engines"


def cases() -> list[Case]:
    return [
        Case(
            "views between two products in PyTorch",
            _two_products,
            [(torch.randn(4, 4), torch.randn(4, 4))],
            options={"torch_executed_ops": {"torch.ops.aten.linear.default"}},
            may_fall_back=True,
            inspect=_is_one_engine,
        )
    ]

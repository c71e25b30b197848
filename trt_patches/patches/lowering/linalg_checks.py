"""Keeps the error checks of linear algebra, and takes out the token by which tracing orders them.

Under torch.compile it is an extra first input and output of the graph, which no caller supplies.
"""

from __future__ import annotations

import torch
from torch.fx import Graph, GraphModule

from trt_patches.fx.emit import keep_check
from trt_patches.patching.case import Case, refuses_zeros
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Pass, Purpose, enter, rewrite, route
from trt_patches.upstream.side_effects import keeping_calls

PATCH = Patch(
    fault="`linalg.inv`, `solve`, `cholesky` and their relatives give NaN or infinities for a "
    "singular matrix, where eager raises. Under torch.compile they can crash for any matrix.",
    fix="Has PyTorch make their error check after the engines have run.",
    symptoms=("forward() missing 1 required positional argument",),
)

_CHECK = torch.ops.aten._linalg_check_errors.default


def _drop_token(graph: Graph) -> None:
    effects = graph.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects)
    if not effects or any(effect.args[1] is not _CHECK for effect in effects):
        return
    token, output = effects[0].args[0], graph.output_node()
    parts = [part for effect in effects for part in effect.users]
    [results] = output.args
    output.args = (tuple(result for result in results if result not in parts),)  # type: ignore[union-attr]
    for effect in reversed(effects):
        with graph.inserting_before(effect):
            graph.call_function(_CHECK, effect.args[2:], effect.kwargs)
        for node in (*effect.users, effect):
            graph.erase_node(node)
    graph.erase_node(token)


def _keep_checks(gm: GraphModule) -> bool:
    _drop_token(gm.graph)
    checks = gm.graph.find_nodes(op="call_function", target=_CHECK)
    for check in checks:
        keep_check(check)
    return bool(checks)


def install(edits: Edits) -> None:
    enter(edits, ["backend", "dynamo.compile"], keeping_calls(_CHECK))
    rewrite(edits, route.NORMALIZE, Pass(_keep_checks, Purpose.REQUIRED))


def _inverse(x: torch.Tensor) -> torch.Tensor:
    inverse: torch.Tensor = torch.linalg.inv(x * 2)
    return inverse + 1


def cases() -> list[Case]:
    samples = [(torch.eye(3) + 0.25,)]
    return [
        Case("an inverse", _inverse, samples, frontend="torch.compile", may_fall_back=True),
        Case("a singular matrix", _inverse, samples, may_fall_back=True, inspect=refuses_zeros),
    ]

"""Takes out the token by which tracing orders the error checks of linear algebra.

Under torch.compile it is an extra first input and output of the graph, which no caller supplies.
"""

from __future__ import annotations

import torch
from torch.fx import GraphModule

from trt_patches.patching.case import Case
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Pass, Purpose, rewrite, route
from trt_patches.upstream.side_effects import has_a_token

PATCH = Patch(
    fault="Under torch.compile, `linalg.inv`, `solve` and `cholesky` crash.",
    fix="Drops their error check, as an exported model does, so a singular matrix gives NaN or "
    "infinities and does not raise.",
    symptoms=("forward() missing 1 required positional argument",),
)

_CHECK = torch.ops.aten._linalg_check_errors.default


def _drop_checks(gm: GraphModule) -> bool:
    graph = gm.graph
    effects = graph.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects)
    if not effects or any(effect.args[1] is not _CHECK for effect in effects):
        return False
    token, output = effects[0].args[0], graph.output_node()
    parts = [part for effect in effects for part in effect.users]
    [results] = output.args
    output.args = (tuple(result for result in results if result not in parts),)  # type: ignore[union-attr]
    for effect in reversed(effects):
        for node in (*effect.users, effect):
            graph.erase_node(node)
    graph.erase_node(token)
    return True


def not_needed() -> str | None:
    return None if has_a_token(_CHECK) else "this PyTorch traces the checks without a token"


def install(edits: Edits) -> None:
    rewrite(edits, route.NORMALIZE, Pass(_drop_checks, Purpose.REQUIRED))


def _inverse(x: torch.Tensor) -> torch.Tensor:
    inverse: torch.Tensor = torch.linalg.inv(x * 2)
    return inverse + 1


def cases() -> list[Case]:
    samples = [(torch.eye(3) + 0.25,)]
    return [Case("an inverse", _inverse, samples, frontend="torch.compile", may_fall_back=True)]

"""Runs the rules and passes of the lowering stages, and tidies up after them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch.fx import Graph, GraphModule, Node

from trt_patches import upstream
from trt_patches.errors import PatchError, complain, is_out_of_memory, one_line
from trt_patches.fx.nodes import brief, describe, first_result, is_alike, value_of
from trt_patches.fx.tracing import Traced
from trt_patches.patching import compilation
from trt_patches.patching.edits import Edits
from trt_patches.upstream.partitioning import is_named_for_pytorch

from . import route
from .placement import keep_in_pytorch, leave_to_pytorch
from .rules import Pass, Purpose, Rule
from .stage import Stage


def rewrite(edits: Edits, stage: Stage, *steps: Rule | Pass) -> None:
    """Has every graph go through those rules and passes, at the patch's place in that stage."""
    edits.intercept(upstream.hook("post_lowering"), _lower)
    keep_in_pytorch(edits)
    for step in steps:
        stage.add(edits, step)


def _lower(inner: Callable[..., GraphModule], gm: GraphModule, settings: Any = None) -> GraphModule:
    settings = settings or upstream.hook("settings")()
    lowering = compilation.Lowering(settings, is_branch=bool(compilation.current().lowering))
    with compilation.during(lowering=lowering):
        _run(gm, route.BEFORE_STOCK_PASSES)
        gm = inner(gm, settings)
        _run(gm, route.AFTER_STOCK_PASSES)
    return gm


def guard_again(gm: GraphModule, settings: Any) -> None:
    """A change to a graph after it was lowered may have brought layers together that were apart."""
    with compilation.during(lowering=compilation.Lowering(settings, is_branch=False)):
        _run(gm, [route.GUARD_LOWERED])


def _run(gm: GraphModule, stages: Iterable[Stage]) -> None:
    steps = [step for stage in stages for step in stage.steps]
    if [patch for patch, step, _ in steps if apply(patch, step, gm)]:
        for part in _graph_modules(gm):
            part.recompile()


def apply(patch: str, step: Rule | Pass, gm: GraphModule) -> bool:
    """Returns whether the graph has changed."""
    changed = _sweep(patch, step, gm.graph) if isinstance(step, Rule) else _pass(patch, step, gm)
    if changed:
        compilation.note(patch)
        for part in _graph_modules(gm):
            part.graph.eliminate_dead_code()
    return changed


def _graph_modules(gm: GraphModule) -> list[GraphModule]:
    """The graph and its branches."""
    return [part for part in gm.modules() if isinstance(part, GraphModule)]


def _sweep(patch: str, rule: Rule, graph: Graph) -> bool:
    """A replacement is traced and judged apart from the graph, so a failure changes nothing."""
    table, changed = functools.cache(upstream.hook("decompositions")), False
    settings, failed = compilation.lowering().settings, dict[Node, Exception]()
    try:
        nodes = rule.match(graph)
    except Exception as error:
        _report(patch, rule.purpose, list(graph.nodes), error)
        return False
    for node in nodes:
        if rule.purpose is Purpose.SPEED and is_named_for_pytorch(node, settings):
            continue
        try:
            if (match := rule.check(node)) is None:
                continue
            old = match.replaces or first_result(node)
            traced = Traced(rule.replacement, match.operands, node, table())
            _require_alike([value_of(old)], [traced.value])
        except Exception as error:
            failed[node] = error
            continue
        traced.splice(old, match.readers)
        _erase_if_unread(node)
        changed = True
    if failed:
        _report(patch, rule.purpose, list(failed), next(iter(failed.values())))
    return changed


def _erase_if_unread(node: Node) -> None:
    """Dead code elimination would keep an attention, since it may draw random numbers."""
    if all(user.target is operator.getitem and not user.users for user in node.users):
        for unread in (*node.users, node):
            node.graph.erase_node(unread)


def _pass(patch: str, step: Pass, gm: GraphModule) -> bool:
    graph = gm.graph
    if step.purpose is Purpose.REQUIRED:
        return bool(step.run(gm))
    before = {node: (node.target, node.args, node.kwargs, dict(node.meta)) for node in graph.nodes}
    outputs = value_of(graph.output_node().args)
    try:
        if changed := bool(step.run(gm)):
            graph.lint()
            _require_alike(outputs, value_of(graph.output_node().args))
        return changed
    except Exception as error:
        for node, state in before.items():
            node.target, node.args, node.kwargs, node.meta = state
        added = [node for node in graph.nodes if node not in before]
        for node in added:
            node.args, node.kwargs = (), {}
        for node in added:
            graph.erase_node(node)
        _report(patch, step.purpose, [*filter(step.guards, graph.nodes)], error)
        return False


def _require_alike(old: Any, new: Any) -> None:
    if not is_alike(old, new):
        raise TypeError(f"it gave {brief(new)} in place of {brief(old)}")


def _report(patch: str, purpose: Purpose, nodes: Sequence[Node], error: Exception) -> None:
    is_meant = isinstance(error, (PatchError, Warning)) or is_out_of_memory(error)
    if is_meant or purpose is Purpose.REQUIRED:
        raise error
    nodes = [node for node in nodes if node.op == "call_function"]
    more = f" and {len(nodes) - 1} more" if len(nodes) > 1 else ""
    where = f" at {describe(nodes[0])}{more}" if nodes else ""
    complain(f"a bug in the {patch} patch stopped it{where}, so {purpose.value}: {one_line(error)}")
    if purpose is Purpose.GUARD:
        leave_to_pytorch(nodes, f"the {patch} patch failed: {one_line(error)}")

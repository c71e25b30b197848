"""Mixed precision on strong typing, in place of the upstream autocast.

The casts go in after decomposition, so every entry point shares them, and before constant folding,
so weights are stored in half precision. Inputs and outputs keep their types.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from trt_patches import upstream
from trt_patches.errors import warn
from trt_patches.patching import compilation
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.patching.values import several
from trt_patches.pipeline import Pass, Purpose, around, enter, rewrite, route
from trt_patches.upstream.autocast import calibrated_exclusions, copy_record, is_calibrated
from trt_patches.upstream.compiled import half_type
from trt_patches.upstream.spelling import operator_names

from .casts import insert_casts
from .models import cases as cases
from .rules import declared_float32, half_nodes

PATCH = Patch(
    fault="Autocast crashes on dynamic sizes, casts indices, and rounds rotary angles and the"
    " inputs of norms.",
    fix="Runs matrix products, convolutions and attention in half precision, choosing the nodes by "
    "data flow.",
    symptoms=("'SymInt' object has no attribute 'to'",),
)

Inner = Callable[..., Any]
_MARK = "trt_patches_float32"  # in meta["custom"], which decomposition hands on
# These entry points take the autocast options, but leave them out of their settings.
_DROPPING = "dynamo.convert", "dynamo.cross_compile"
_MARKED = "_trt_patches_marked"  # on the settings, from before decomposition until after


def _excluded_names(settings: Any) -> set[Any]:
    return {name for op in several(settings.autocast_excluded_ops) for name in operator_names(op)}


def _user_exclusions(settings: Any) -> Callable[[Node], bool]:
    names = _excluded_names(settings)
    patterns = [re.compile(pattern) for pattern in _patterns(settings.autocast_excluded_nodes)]
    qualified = upstream.hook("qualified_name")

    def excluded(node: Node) -> bool:
        targets = {node.target, node.meta.get("original_aten", node.target)}
        if names and any(qualified(target) in names for target in targets):
            return True
        paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()][-1:]
        paths += [
            re.sub(r"^(L\['\w+'\]|fn)\.?", "", path) for path in paths
        ]  # torch.compile's root
        return any(pattern.match(path) for pattern in patterns for path in paths)

    return excluded


def _patterns(value: Any) -> list[Any]:
    return [value] if isinstance(value, str) else list(value or ())


def _mark(node: Node) -> None:
    node.meta["custom"] = {**node.meta.get("custom", {}), _MARK: True}


def _unmark(node: Node) -> None:
    if _MARK in node.meta.get("custom", {}):
        node.meta["custom"] = {k: v for k, v in node.meta["custom"].items() if k != _MARK}
        if not node.meta["custom"]:
            del node.meta["custom"]


def _before_decomposition(inner: Inner, ep: Any, settings: Any = None) -> Any:
    """Marks what only the undecomposed graph shows."""
    settings = settings or upstream.hook("settings")()
    for name, value in _dropped_options().items():
        if hasattr(settings, name):
            setattr(settings, name, value)
    if half_type(settings) is None:
        return inner(ep, settings)
    nodes = vars(settings)[_MARKED] = list(ep.graph.nodes)
    for node in nodes:
        _unmark(node)  # a compile that failed halfway can leave marks
    excluded = _user_exclusions(settings)
    declared = declared_float32(ep.graph, ep.graph_signature.user_inputs)
    names = _patterns(getattr(settings, "autocast_excluded_node_names", ()))
    own_regions = getattr(settings, "autocast_model_regions", None) != "reclassify"
    for node in nodes:
        if node.op == "call_function" and (
            node in declared
            or excluded(node)
            or any(re.match(pattern, node.name) for pattern in names)
            or (own_regions and node.target is torch.ops.higher_order.wrap_with_autocast)
        ):
            _mark(node)
    stock = object.__new__(type(settings))  # copy.copy would leave the calibration data out
    vars(stock).update(vars(settings))
    stock.enable_autocast = is_calibrated(settings)
    ep = inner(ep, stock)
    copy_record(stock, settings)
    return ep


def _calibrate(inner: Inner, gm: GraphModule, settings: Any) -> GraphModule:
    if settings.enable_autocast:
        too_large = calibrated_exclusions(gm, settings)
        for node in gm.graph.nodes:
            if node.name in too_large:
                _mark(node)
    return gm


def _after_decomposition(gm: GraphModule) -> bool:
    settings = compilation.lowering().settings
    marked = vars(settings).pop(_MARKED, None)
    if not upstream.does("operators in saved settings"):  # which are pickled with each engine
        settings.autocast_excluded_ops = _excluded_names(settings)
    dtype = half_type(settings)
    has_paths = any(node.meta.get("nn_module_stack") for node in gm.graph.nodes)
    if dtype is not None and settings.autocast_excluded_nodes and marked is None and not has_paths:
        warn(
            "this graph has no module paths for autocast_excluded_nodes to match, so it stays "
            "float32"
        )
    elif dtype is not None:
        excluded = _user_exclusions(settings)
        half = half_nodes(
            gm.graph, lambda node: _MARK in node.meta.get("custom", {}) or excluded(node)
        )
        insert_casts(gm, half, dtype)
        for node in (*gm.graph.nodes, *(marked or ())):
            _unmark(node)
        return True
    return False


def _dropped_options() -> dict[str, Any]:
    calls = compilation.current().calls
    return {k: v for p in _DROPPING for k, v in calls.get(p, {}).items() if "autocast" in k}


def install(edits: Edits) -> None:
    upstream.hook("autocast_classifier")
    around(edits, "pre_lowering", _before_decomposition)
    edits.intercept(upstream.hook("autocast"), _calibrate)
    rewrite(edits, route.PRECISION, Pass(_after_decomposition, Purpose.SPEED))
    enter(edits, _DROPPING)

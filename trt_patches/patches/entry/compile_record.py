"""Records for each compile which patches acted, and which nodes run in PyTorch and why."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch.fx import Node

from trt_patches import upstream
from trt_patches.errors import LOG
from trt_patches.fx.marks import DECLINED, RECORD
from trt_patches.fx.nodes import describe
from trt_patches.fx.outline import outline
from trt_patches.patching import journal
from trt_patches.patching.case import Case, Compile, rows
from trt_patches.patching.context import bound_to
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.upstream import entries
from trt_patches.upstream.partitioning import is_named_for_pytorch

PATCH = Patch(
    fault="A compiled module does not say why a node runs in PyTorch.",
    fix="Keeps the reasons, and the patches that acted, for `verify` and the log.",
)

Inner = Callable[..., Any]
_CONVERTIBLE = "trt_patches_convertible"  # in a node's meta
_current: ContextVar[list[dict[str, Any]]] = ContextVar("records")


def _entry(inner: Inner, /, *args: Any, **kwargs: Any) -> Any:
    with journal.kept() as (names, is_outermost):
        if not is_outermost:
            return inner(*args, **kwargs)
        records: list[dict[str, Any]] = []
        with bound_to(_current, records):
            compiled = inner(*args, **kwargs)
    acted = f"changed by {', '.join(sorted(names)) or 'no patch'}"
    if isinstance(compiled, bytes):
        LOG.info("built an engine, %s", acted)
    for record in records[-1:]:  # the others are of parts, which the safety net has spliced in
        record["changed_by"] = sorted(names)
        left = "".join(f"\n  {call}: {reason}" for call, reason in record["pytorch_nodes"])
        counts = f"engines: {record['engines']}, nodes in PyTorch: {len(record['pytorch_nodes'])}"
        LOG.info("compiled a model, %s; %s%s", acted, counts, left)
    return compiled


def _compile(inner: Inner, *args: Any, **kwargs: Any) -> Any:
    """The registry still has this compile's settings afterwards."""
    compiled = inner(*args, **kwargs)
    found = outline([compiled])
    nodes = [(describe(node), _reason(node)) for node in found.pytorch_nodes]
    record = {"changed_by": [], "engines": found.engines, "pytorch_nodes": nodes}
    meta = compiled.__dict__.setdefault("meta", {})
    record = meta[RECORD] = meta.get(RECORD, {}) | record
    _current.get([]).append(record)
    return compiled


def _lookup(inner: Inner, registry: Any, node: Node) -> Any:
    """It raises if no converter takes the node."""
    if isinstance(node, Node):
        node.meta.pop(_CONVERTIBLE, None)
    found = inner(registry, node)
    node.meta[_CONVERTIBLE] = True
    return found


def _reason(node: Node) -> str:
    registry = upstream.hook("registry")
    if is_named_for_pytorch(node, registry.compilation_settings):
        return "it is named in torch_executed_ops"
    if node.meta.get(_CONVERTIBLE):
        return "its block is smaller than min_block_size"
    if DECLINED in node.meta:
        return str(node.meta[DECLINED])
    if node.target in registry:
        return "its converter does not take these arguments or dynamic sizes"
    return "its operator has no converter"


def install(edits: Edits) -> None:
    upstream.hook("registry")
    for point in ("compile", "backend", *entries.DYNAMO):
        edits.intercept(upstream.hook(point), _entry)
    edits.intercept(upstream.hook("compile_module"), _compile)
    edits.intercept(upstream.hook("converter_lookup"), _lookup)


def _says_why(case: Case, compile: Compile) -> str | None:
    nodes = compile(case).meta.get(RECORD, {}).get("pytorch_nodes", ())
    return None if any("cumprod" in call for call, _ in nodes) else "no reason is kept"


def cases() -> list[Case]:
    return [
        Case(
            "why a node is in PyTorch", lambda x: x.sin().cumprod(0), rows()[:1], inspect=_says_why
        )
    ]

"""Records for each compile which patches acted, and which nodes run in PyTorch and why."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.fx import Node

from trt_patches import upstream
from trt_patches.errors import LOG
from trt_patches.fx.marks import CONVERTIBLE, DECLINED, RECORD
from trt_patches.fx.nodes import describe
from trt_patches.patching import compilation
from trt_patches.patching.case import Case, Compile, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Arguments, Proceed, around, enter, keep_in_pytorch
from trt_patches.pipeline.outline import outline
from trt_patches.upstream import entries
from trt_patches.upstream.partitioning import is_named_for_pytorch

PATCH = Patch(
    fault="A compiled module does not say why a node runs in PyTorch.",
    fix="Keeps the reasons, and the patches that acted, for `verify` and the log.",
)

Inner = Callable[..., Any]


class _Records(list[dict[str, Any]]):
    """One for each graph that was partitioned. The last is the whole model's."""


def _entry(proceed: Proceed, call: Arguments) -> Any:
    if compilation.held(_Records) is not None:  # entry points call each other
        return proceed(call)
    names, records = set[str](), _Records()
    with compilation.during(acted=names), compilation.holding(records):
        compiled = proceed(call)
    for name in names:
        compilation.note(name)
    acted = f"changed by {', '.join(sorted(names)) or 'no patch'}"
    if isinstance(compiled, bytes):
        LOG.info("built an engine, %s", acted)
    for record in records:
        record["changed_by"] = sorted(names)
    for record in records[-1:]:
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
    if (records := compilation.held(_Records)) is not None:
        records.append(record)
    return compiled


def _reason(node: Node) -> str:
    registry = upstream.hook("registry")
    if is_named_for_pytorch(node, registry.compilation_settings):
        return "it is named in torch_executed_ops"
    if node.meta.get(CONVERTIBLE):
        return "its block is smaller than min_block_size"
    if DECLINED in node.meta:
        return str(node.meta[DECLINED])
    if node.target in registry:
        return "its converter does not take these arguments or dynamic sizes"
    return "its operator has no converter"


def install(edits: Edits) -> None:
    upstream.hook("registry")
    enter(edits, ("compile", "backend", *entries.DYNAMO), _entry)
    around(edits, "compile_module", _compile)
    keep_in_pytorch(edits)


def _says_why(case: Case, compile: Compile) -> str | None:
    nodes = compile(case).meta.get(RECORD, {}).get("pytorch_nodes", ())
    return None if any("logcumsumexp" in call for call, _ in nodes) else "no reason is kept"


def cases() -> list[Case]:
    return [
        Case(
            "why a node is in PyTorch",
            lambda x: x.sin().logcumsumexp(0),
            rows()[:1],
            inspect=_says_why,
        )
    ]

"""What the user is told of a check: the record, the warning and the error."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

from torch.fx import Node

from trt_patches.fx.nodes import describe, source_of

from .blame import Finding

_MOST_SHOWN = 5


def record(
    checked: Sequence[str], skipped: Mapping[str, str], findings: Sequence[Finding]
) -> dict[str, Any]:
    """In plain values."""
    mended = [
        {
            "nodes": [describe(node) for node in finding.nodes],
            "sources": [_source(node) for node in finding.nodes],
            "problem": str(finding.failure),
            "script": finding.script,
        }
        for finding in findings
    ]
    return {"checked": list(checked), "skipped": dict(skipped), "mended": mended}


def warning(findings: Sequence[Finding]) -> str:
    told = _limited([_told(finding) for finding in findings], "\n  ")
    return (
        f"an engine disagreed with PyTorch, so these nodes run in PyTorch:{told}{_offer(findings)}"
    )


def refusal(finding: Finding) -> str:
    return f"an engine disagrees with PyTorch at\n  {_told(finding)}{_offer([finding])}"


def _told(finding: Finding) -> str:
    if finding.is_whole:
        nodes = f"all {len(finding.nodes)} nodes of a partition, since moving fewer did not help"
    else:
        lines = [f"{describe(node)}\n    {_source(node)}" for node in finding.nodes]
        nodes = _limited(lines, "\n  ").lstrip()
    return f"{nodes}\n    The engine is wrong {finding.failure}"


def _source(node: Node) -> str:
    place, code = source_of(node)
    return f"{place}: {code}" if place else "its source line is not recorded"


def _limited(lines: Sequence[str], separator: str) -> str:
    more = [f"and {len(lines) - _MOST_SHOWN} more"] if len(lines) > _MOST_SHOWN else []
    return "".join(separator + line for line in [*lines[:_MOST_SHOWN], *more])


def _offer(findings: Sequence[Finding]) -> str:
    """Under torch.compile the record is out of reach, so the first script also goes to a file."""
    with tempfile.NamedTemporaryFile("w", prefix="trt_fault_", suffix=".py", delete=False) as file:
        file.write(findings[0].script)
    return f"\nA script that shows it without this library, for a report upstream: {file.name}"

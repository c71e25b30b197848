"""How Torch-TensorRT splits a graph into engines and PyTorch parts."""

from __future__ import annotations

from typing import Any

from trt_patches.patching.edits import Edits

from .names import has, hook


def always_partition(edits: Edits) -> None:
    """From 2.15 `require_full_compilation` otherwise gives a bare engine module."""
    if has("may_skip_partitioning"):
        edits.intercept(hook("may_skip_partitioning"), _never)


def _never(inner: Any, gm: Any) -> bool:
    return False


def forget_partition(partition: Any) -> None:
    """The fast partitioner refuses nodes that carry the tag of an earlier split."""
    for node in partition.graph.nodes:
        vars(node).pop("tag", None)


def is_named_for_pytorch(node: Any, settings: Any) -> bool:
    """Whether the user has put its operator in `torch_executed_ops`."""
    names = {hook("qualified_name")(node.target), node.target}
    return bool(names & set(getattr(settings, "torch_executed_ops", ())))

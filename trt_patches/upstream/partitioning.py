"""How Torch-TensorRT splits a graph into engines and PyTorch parts."""

from __future__ import annotations

from typing import Any

import torch

from trt_patches.patching.edits import Edits

from .names import has, hook
from .pytorch import real_tensors


def always_partition(edits: Edits) -> None:
    """From 2.15 `require_full_compilation` otherwise gives a bare engine module."""
    if has("may_skip_partitioning"):
        edits.intercept(hook("may_skip_partitioning"), _never)


def _never(inner: Any, gm: Any) -> bool:
    return False


def is_excluded(op: Any, settings: Any) -> bool:
    """Whether the user has put the operator in `torch_executed_ops`."""
    return bool({hook("qualified_name")(op), op} & set(getattr(settings, "torch_executed_ops", ())))


def is_named_for_pytorch(node: Any, settings: Any) -> bool:
    return is_excluded(node.target, settings)


def runs_in_pytorch(node: Any, settings: Any) -> bool:
    """Whether no converter will take the call when its graph is partitioned."""
    registry = hook("registry")
    registry.set_compilation_settings(settings)
    is_a_call = node.op == "call_function"
    return is_a_call and (is_named_for_pytorch(node, settings) or node not in registry)


def hold_folded_weights_on_cpu(partition: Any) -> None:
    """Upstream frees them once their engine is built, so nothing else has them on the GPU."""
    with real_tensors():
        for name, weight in list(partition.named_parameters(recurse=False)):
            if name.startswith("_frozen_param") and weight.is_cuda:
                setattr(partition, name, torch.nn.Parameter(weight.cpu(), requires_grad=False))

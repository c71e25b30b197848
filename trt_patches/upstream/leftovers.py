"""What `torch.export` leaves in PyTorch's global state after it has finished."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Iterable
from typing import Any

import torch


def forget_exports_of(weights: Iterable[torch.Tensor]) -> None:
    """Drops only what refers to those very tensors, since other exports may be under way."""
    ours = set(map(id, weights))

    def holds_them(module: Any) -> bool:
        is_module = isinstance(module, torch.nn.Module)
        return is_module and not ours.isdisjoint(map(id, module.parameters()))

    # A strict export stores its graph as a global, as torch.compile does.
    scope = vars(importlib.import_module("torch._dynamo.functional_export"))
    for name, graph in list(scope.items()):
        if name.startswith("__compiled_fn") and holds_them(graph):
            del scope[name]
    # An export that raises does not remove the hook with which it watches the model's buffers.
    hooks = torch.nn.modules.module._global_buffer_registration_hooks
    for key, hook in list(hooks.items()):
        is_exports = getattr(hook, "__name__", "") == "_map_assigned_buffer_to_proxy"
        if is_exports and any(map(holds_them, inspect.getclosurevars(hook).nonlocals.values())):
            del hooks[key]

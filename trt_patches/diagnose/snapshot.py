"""Saving the state of modules and putting it back."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from trt_patches.upstream.pytorch import buffer_table, version_of


def _modules(*roots: Any) -> list[torch.nn.Module]:
    owners = (getattr(root, "__self__", root) for root in roots)  # a bound method has one too
    found = (m for owner in owners if isinstance(owner, torch.nn.Module) for m in owner.modules())
    return list(dict.fromkeys(found))


def buffers_of(root: Any) -> dict[str, torch.Tensor]:
    root = getattr(root, "_orig_mod", root)  # of torch.compile
    return next((dict(module.named_buffers()) for module in _modules(root)), {})


class Snapshot:
    """The buffers and tensor attributes of some modules, and every attribute of an eager one."""

    def __init__(self, model: Any, compiled: Any = None) -> None:
        eager = _modules(model)
        tables: list[dict[str, Any]] = [
            buffer_table(module) for module in _modules(model, compiled)
        ]
        self._tables = [(table, dict(table)) for table in (*tables, *map(vars, eager))]
        values = [value for _, saved in self._tables for value in saved.values()]
        self._lists = [(value, list(value)) for value in values if type(value) is list]
        values += [item for _, saved in self._lists for item in saved]
        self._tensors = [(t, t.detach().clone()) for t in values if isinstance(t, torch.Tensor)]

    def restore(self) -> None:
        for table, saved in self._tables:
            table.clear()
            table.update(saved)
        for items, before in self._lists:
            items[:] = before
        for tensor, contents in self._tensors:
            overwrite(tensor, contents)


def overwrite(tensor: torch.Tensor, contents: torch.Tensor) -> None:
    """Skips a tensor that has not changed: an expanded one, say, cannot be written to."""
    contents = contents.to(tensor.device)
    if not torch.equal(tensor, contents):
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(contents)


@contextmanager
def preserved(model: Any, compiled: Any) -> Iterator[None]:
    """Leaves both modules and the random number generators as they were."""
    state = Snapshot(model, compiled)
    weights = [p for module in _modules(model) for p in module.parameters(recurse=False)]
    saved = [
        (p, version_of(p), p.detach().to("cpu", copy=True)) for p in weights if not p.is_inference()
    ]
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpus), torch.no_grad():
            yield
    finally:
        state.restore()
        for weight, version, contents in saved:
            if version_of(weight) != version:
                overwrite(weight, contents)

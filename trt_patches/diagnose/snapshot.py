"""Saving the state of modules and putting it back."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from trt_patches.upstream.pytorch import buffer_table


def _modules(*roots: Any) -> list[torch.nn.Module]:
    owners = (getattr(root, "__self__", root) for root in roots)  # a bound method has one too
    found = (m for owner in owners if isinstance(owner, torch.nn.Module) for m in owner.modules())
    return list(dict.fromkeys(found))


def state_of(root: Any) -> dict[str, torch.Tensor]:
    """Its buffers and parameters, by name."""
    root = getattr(root, "_orig_mod", root)  # of torch.compile
    tables = (dict((*m.named_buffers(), *m.named_parameters())) for m in _modules(root))
    return next(tables, {})


class Snapshot:
    """The buffers and tensor attributes of some modules, and every attribute of an eager one.

    Parameters are too large to copy for each call, so it has only those in `written`.
    """

    def __init__(self, model: Any, compiled: Any, written: Iterable[torch.Tensor] = ()) -> None:
        eager = _modules(model)
        tables: list[dict[str, Any]] = [
            buffer_table(module) for module in _modules(model, compiled)
        ]
        self._tables = [(table, dict(table)) for table in (*tables, *map(vars, eager))]
        values = [*written, *(value for _, saved in self._tables for value in saved.values())]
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
    if not _same(tensor, contents):
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(contents)


class Weights:
    """Copies on the CPU of some modules' parameters."""

    def __init__(self, *roots: Any) -> None:
        found = (p for module in _modules(*roots) for p in module.parameters(recurse=False))
        self._saved = [(p, p.detach().to("cpu", copy=True)) for p in dict.fromkeys(found)]

    def restore(self) -> list[torch.Tensor]:
        """Returns those that had been written to. A write through `.data` leaves no other trace."""
        changed = [(p, old) for p, old in self._saved if not _same(p.detach().cpu(), old)]
        for weight, contents in changed:
            overwrite(weight, contents)
        return [weight for weight, _ in changed]


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


@contextmanager
def preserved(model: Any, compiled: Any) -> Iterator[Weights]:
    """Leaves both modules and the random number generators as they were."""
    state, weights = Snapshot(model, compiled), Weights(model, compiled)
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpus), torch.no_grad():
            yield weights
    finally:
        state.restore()
        weights.restore()

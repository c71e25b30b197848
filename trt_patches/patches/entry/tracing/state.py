"""Refuses a model whose answers depend on assignments that export has dropped.

Most such attributes are caches, or are never read. So the model is called many times with them,
and without them as its program would be.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trt_patches.errors import one_line, warn
from trt_patches.upstream.pytorch import tree_leaves, tree_map_only

from .agreement import is_close
from .assignments import Assignments, containers
from .exporter import Exporter
from .parts import Plan

_CALLS = 32  # with the examples, after one with other data for each
_CALLS_SKIPPED = 1001


def check(exporter: Exporter, plan: Plan) -> None:
    if not (found := exporter.assignments).dropped:
        return
    model = found.model
    # What one path assigns, another may read.
    examples = [part.program.example_inputs for part in plan.parts]
    if plan.box:
        examples.append(exporter.examples({at: low for at, (low, _) in plan.box.items()}))
    calls = [
        *tree_map_only(Tensor, _other, examples),
        *examples * (_CALLS // len(examples)),
        examples[-1],
    ]
    names = ", ".join(f"self.{name}" for name in sorted(found.dropped)[:5])
    try:  # A model whose answers differ without any state gives no evidence.
        has_state = not _agree(model, found, calls, True) and _agree(model, found, calls, False)
    except (TypeError, RuntimeError) as error:
        warn(
            f"the compiled module does not keep what forward assigns to {names}. To see whether "
            f"that matters, the model would have to be copied: {one_line(error)}"
        )
        return
    if has_state:
        raise ValueError(
            f"trt_patches: PyTorch cannot export this model, since its answers depend on what "
            f"forward has assigned in earlier calls ({names}). Keep such state in registered "
            'buffers of a fixed shape, or use torch.compile(model, backend="torch_tensorrt").'
        )


def check_parts(found: Assignments) -> None:
    """Parts share the buffers that they write, but each has its own parameters."""
    if names := sorted(
        found.written.intersection(dict(found.model.named_parameters())) - found.dropped
    ):
        raise ValueError(
            f"forward changes the parameter {names[0]!r}, and takes several paths over these "
            "ranges. Register it as a buffer, or narrow the ranges."
        )


def _other(x: Tensor) -> Tensor:
    return 1 - x if x.is_floating_point() else (x == 0).to(x.dtype)


def _agree(model: Any, found: Assignments, calls: Sequence[Any], one_forgets: bool) -> bool:
    first, second = _copy(model, found), _copy(model, found)
    before: dict[str, Any] = {}
    for place, call in enumerate([*calls, calls[-1]]):
        if one_forgets and place == len(calls) - 1:
            before = {name: number for name, _, _, number in _numbers(first)}
        elif one_forgets and place == len(calls):
            _count_on(first, before)
        want, got = _effects(first, call), _effects(second, call)
        if want and not (len(got) == len(want) and all(map(is_close, got, want))):
            return False
        if one_forgets:
            second = _copy(model, found, second)
    return True


def _numbers(model: Any) -> list[tuple[str, dict[Any, Any], Any, Any]]:
    """Each with its name, its dict and its key."""
    tables = ((name, each) for name, each in containers(model) if isinstance(each, dict))
    items = ((f"{name}.{key}", table, key, x) for name, table in tables for key, x in table.items())
    return [item for item in items if type(item[-1]) in (int, float)]


def _count_on(model: Any, before: dict[str, Any]) -> None:
    """A number that even a repeated call has changed is a counter, which may matter only later."""
    for name, table, key, number in _numbers(model):
        table[key] = number + (number - before.get(name, number)) * _CALLS_SKIPPED


def _copy(model: Any, found: Assignments, last: Any = None) -> Any:
    """It has the model's attributes, and the weights and buffers that `last` was left with."""
    source = model if last is None else last
    held = (x for _, each in containers(model) for x in tree_leaves(each))
    shared = {id(x): x for x in held if isinstance(x, Tensor) and not x.is_leaf}
    theirs = dict(source.named_parameters()) | dict(source.named_buffers())
    for name, x in (*model.named_parameters(), *model.named_buffers()):
        is_written = name in found.written or not isinstance(x, torch.nn.Parameter)
        if not is_written:
            shared[id(x)] = x
        elif last is not None and name not in found.dropped:
            shared[id(x)] = theirs[name] if name in theirs else x.clone()
    return copy.deepcopy(model, shared)


def _effects(model: Any, call: Any) -> list[Any]:
    """The tensors of a call's outputs and inputs, or nothing if the model refuses it."""
    args, kwargs = tree_map_only(Tensor, lambda x: x.detach().clone(), call)
    gpus = {x.device for x in tree_leaves(call) if isinstance(x, Tensor) and x.is_cuda}
    with torch.no_grad(), torch.random.fork_rng(gpus):
        try:
            leaves = tree_leaves((model(*args, **kwargs), args, kwargs))
        except Exception:
            return []
    return [x for x in leaves if isinstance(x, (Tensor, int, float))]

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
from torch.export import ExportedProgram

from trt_patches.errors import one_line, warn
from trt_patches.fx.aliases import written_bases
from trt_patches.upstream.pytorch import tree_leaves, tree_map_only

from .agreement import are_close
from .assignments import Assignments
from .exporter import Exporter
from .parts import Plan
from .places import changed_keys, items_of, own_places, put_back

_CALLS = 32  # with the examples, after one with other data for each
_CALLS_SKIPPED = 1001
_SET_UP = "If the model only sets itself up in its first call, call it once beforehand."


def check(exporter: Exporter, plan: Plan) -> None:
    # What one path assigns, another may read.
    examples = [part.program.example_inputs for part in plan.parts]
    if plan.box and exporter.assignments.dropped:
        examples.append(exporter.examples({at: low for at, (low, _) in plan.box.items()}))
    program = plan.parts[0].program
    refuse(why_it_is_wrong(exporter.assignments, program, examples, exporter.is_strict))


def refuse(reason: str | None) -> None:
    if reason:
        raise ValueError(f"trt_patches: PyTorch cannot export this model, since {reason}")


def why_it_is_wrong(
    found: Assignments, program: ExportedProgram, examples: list[Any], is_strict: bool
) -> str | None:
    try:
        if is_strict:
            _observe(found, program, examples[0])
        has_state = found.dropped and not found.refusal and _has_state(found, examples)
    except (TypeError, RuntimeError) as error:
        warn(
            f"a compiled module does not keep what forward assigns to {_names(found)}. To see "
            f"whether that matters, the model would have to be copied: {one_line(error)}"
        )
        return None
    if not has_state:
        return found.refusal
    return (
        f"its answers depend on what forward has assigned in earlier calls ({_names(found)}). Keep "
        f"such state in registered buffers of a fixed shape{' and pass strict=False' * is_strict}, "
        'or use torch.compile(model, backend="torch_tensorrt"). ' + _SET_UP
    )


def check_parts(found: Assignments) -> None:
    """Parts share the buffers that they write, but each has its own parameters."""
    written = found.written.intersection(dict(found.model.named_parameters()))
    if names := sorted(name for name in written if f"self.{name}" not in found.dropped):
        raise ValueError(
            f"forward changes the parameter {names[0]!r}, and takes several paths over these "
            "ranges. Register it as a buffer, or narrow the ranges. " + _SET_UP
        )


def _names(found: Assignments) -> str:
    return ", ".join(sorted(found.dropped)[:5]) or "its attributes"


def _observe(found: Assignments, program: ExportedProgram, example: Any) -> None:
    signature = program.graph_signature
    stored = signature.inputs_to_parameters | signature.inputs_to_buffers
    found.written |= {
        stored[n.name] for n in written_bases(program.graph_module).ever if n.name in stored
    }
    found.written |= {*signature.buffers_to_mutate.values()}
    twin = _copy(found.model, found)
    _effects(lambda *args, **kwargs: found.observe(twin, (args, kwargs)), example)


def _has_state(found: Assignments, examples: list[Any]) -> bool:
    """A model whose answers differ without any state gives no evidence."""
    others = tree_map_only(Tensor, _other, examples)
    calls = [*others, *examples * (_CALLS // len(examples)), examples[-1]]
    return not _agree(found, calls, True) and _agree(found, calls, False)


def _other(x: Tensor) -> Tensor:
    return 1 - x if x.is_floating_point() else (x == 0).to(x.dtype)


class _Twin:
    """A copy of the model that also has its own values of the variables that copies share."""

    def __init__(self, found: Assignments, last: _Twin | None = None) -> None:
        self.model: Any = _copy(found.model, found, last and last.model)
        self._outside = found.outside
        self._values = [items_of(container) for container in self._outside]

    def effects(self, call: Any) -> list[Any]:
        self._swap()
        try:
            return _effects(self.model, call)
        finally:
            self._swap()

    def _swap(self) -> None:
        now = [items_of(container) for container in self._outside]
        for container, old, new in zip(self._outside, now, self._values, strict=True):
            put_back(container, new, changed_keys(old, new))
        self._values = now

    def numbers(self) -> list[tuple[str, dict[Any, Any], Any, Any]]:
        """Each with its name, its dict and its key."""
        places = [*own_places(self.model), *enumerate(self._values)]
        tables = ((name, table) for name, table in places if isinstance(table, dict))
        items = ((f"{name}.{key}", t, key, x) for name, t in tables for key, x in t.items())
        return [item for item in items if type(item[-1]) in (int, float)]


def _agree(found: Assignments, calls: Sequence[Any], one_forgets: bool) -> bool:
    first, second = _Twin(found), _Twin(found)
    before: dict[str, Any] = {}
    for place, call in enumerate([*calls, calls[-1]]):
        if one_forgets and place == len(calls) - 1:
            before = {name: number for name, _, _, number in first.numbers()}
        elif one_forgets and place == len(calls):
            _count_on(first, before)
        want, got = first.effects(call), second.effects(call)
        if want and not are_close(got, want):
            return False
        if one_forgets:
            second = _Twin(found, second)
    return True


def _count_on(twin: _Twin, before: dict[str, Any]) -> None:
    """A number that even a repeated call has changed is a counter, which may matter only later."""
    for name, table, key, number in twin.numbers():
        table[key] = number + (number - before.get(name, number)) * _CALLS_SKIPPED


def _copy(model: Any, found: Assignments, last: Any = None) -> Any:
    """It has the model's attributes, and the weights and buffers that `last` was left with."""
    source = model if last is None else last
    held = (x for _, each in own_places(model) for x in tree_leaves(each))
    shared = {id(x): x for x in held if isinstance(x, Tensor) and not x.is_leaf}
    theirs = dict(source.named_parameters()) | dict(source.named_buffers())
    for name, x in (*model.named_parameters(), *model.named_buffers()):
        is_written = name in found.written or not isinstance(x, torch.nn.Parameter)
        if not is_written:
            shared[id(x)] = x
        elif last is not None and f"self.{name}" not in found.dropped:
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

"""Refuses a model whose answers depend on assignments that export has dropped.

Most such attributes are caches, or are never read. So the model is called many times with them,
and without them as its program would be.
"""

from __future__ import annotations

import contextlib
import copy
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from trt_patches.errors import LOG, one_line, warn
from trt_patches.fx.aliases import written_bases
from trt_patches.fx.nodes import downstream
from trt_patches.upstream.pytorch import tree_leaves, tree_map_only, user_inputs

from .agreement import are_close, trial_call
from .assignments import Assignments
from .exporter import Exporter
from .parts import Plan
from .places import changed_keys, contents, differ, items_of, own_places, put_back

_CALLS = 32  # with the examples, unless the state stops changing
_CALLS_SKIPPED = 1001
_SET_UP = "If the model only sets itself up in its first call, call it once beforehand."


def check(exporter: Exporter, plan: Plan) -> None:
    program, examples = plan.parts[0].program, _examples(exporter, plan)
    refuse(why_it_is_wrong(exporter.assignments, program, examples, exporter.is_strict))


def _examples(exporter: Exporter, plan: Plan) -> list[Any]:
    """What one path assigns, another may read."""
    examples = [part.program.example_inputs for part in plan.parts]
    if plan.box and exporter.assignments.dropped:
        examples.append(exporter.examples({at: low for at, (low, _) in plan.box.items()}))
    return examples


def after_setting_up(exporter: Exporter, plan: Plan) -> torch.nn.Module | None:
    """A copy of a model that prepares its weights in its first call, after that call.

    Its program would prepare them in every call. Neither the data of the first call nor being the
    first may change an answer.
    """
    found = exporter.assignments
    if not (found.dropped and found.written) or found.outside or found.refusal:
        return None
    examples = _examples(exporter, plan)
    usual, other = examples[0], tree_map_only(Tensor, _other, examples[-1])
    try:
        first, second = _Twin(found), _Twin(found)
    except Exception:  # `check` warns of a model that cannot be copied
        return None
    want, prepared = first.effects(usual), first.written(found)
    later, before = first.effects(other), first.state()
    if not (want and later and are_close(first.written(found), prepared)):
        return None
    first.effects(other)
    if not _is_settled(before, first.state()):  # A counter may prepare them again later.
        return None
    agree = are_close(second.effects(other), later) and are_close(second.effects(usual), want)
    return first.model if agree else None


def reads_inputs_alike(first: Plan, later: Plan) -> bool:
    """Whatever else the first call computes from its inputs or their sizes, it may have kept.

    Trials cannot rule that out, since a statistic such as a variance can be the same in all.
    """
    before, after = (
        [_steps(part.program.graph_module, user_inputs(part.program)) for part in plan.parts]
        for plan in (first, later)
    )
    return before == after


def _steps(gm: GraphModule, inputs: list[Node]) -> list[Any]:
    """Each operator that depends on those inputs, with the numbers of the steps that it reads."""
    nodes = downstream(gm.graph.nodes, inputs.__contains__)
    numbers = {node: number for number, node in enumerate(nodes)}
    steps: list[Any] = []
    for node in (node for node in nodes if node.op == "call_function"):
        operands = tree_leaves((node.args, node.kwargs))
        steps.append((node.target, [numbers[n] for n in node.all_input_nodes if n in numbers]))
        for body in (n for n in node.all_input_nodes if n.op == "get_attr"):
            # A block, such as one of `no_grad`, takes the last operands of its call.
            if isinstance(block := operator.attrgetter(str(body.target))(gm), GraphModule):
                parameters = block.graph.find_nodes(op="placeholder")
                given = zip(reversed(parameters), reversed(operands), strict=False)
                steps.append(_steps(block, [own for own, operand in given if operand in numbers]))
    return steps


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
    except Exception as error:
        (warn if found.dropped else LOG.info)(
            f"a compiled module does not keep what forward assigns to {_names(found)}. To see "
            f"whether that matters, the model would have to be copied: {one_line(error)}"
        )
        return found.refusal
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
            f"forward changes the parameter {names[0]!r}, which the parts for its several paths or "
            "for static_shapes cannot share. Register it as a buffer, or compile one part. "
            + _SET_UP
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
    with _left_as_it_is(found.model):
        _effects(lambda *args, **kwargs: found.observe(twin, (args, kwargs)), example)


def _has_state(found: Assignments, examples: list[Any]) -> bool:
    """A model whose answers differ without any state gives no evidence."""
    return not _agree(found, examples, True) and _agree(found, examples, False)


@contextlib.contextmanager
def _left_as_it_is(model: Any) -> Iterator[None]:
    """A copy's hooks may be closures that write to the original."""
    before = contents(own_places(model))
    try:
        yield
    finally:
        for _, container, items in before:
            put_back(container, items, changed_keys(items, items_of(container)))


def _other(x: Tensor) -> Tensor:
    return 1 - x if x.is_floating_point() else (x == 0).to(x.dtype)


class _Twin:
    """A copy of the model that also has its own values of the variables that copies share."""

    def __init__(self, found: Assignments, last: _Twin | None = None) -> None:
        self.model: Any = _copy(found.model, found, last and last.model)
        self._original, self._outside = found.model, found.outside
        self._values = [items_of(container) for container in self._outside]

    def effects(self, call: Any) -> list[Any]:
        self._swap()
        try:
            with _left_as_it_is(self._original):
                return _effects(self.model, call)
        finally:
            self._swap()

    def written(self, found: Assignments) -> list[Tensor]:
        stored = *self.model.named_parameters(), *self.model.named_buffers()
        return [x.detach().clone() for name, x in stored if name in found.written]

    def _swap(self) -> None:
        now = [items_of(container) for container in self._outside]
        for container, old, new in zip(self._outside, now, self._values, strict=True):
            put_back(container, new, changed_keys(old, new))
        self._values = now

    def state(self) -> dict[Any, tuple[Any, Any]]:
        """Each value and its container, by the container's name and the value's key."""
        places = [*own_places(self.model), *enumerate(self._values)]
        return {
            (name, key): (x, each) for name, each in places for key, x in items_of(each).items()
        }


def _agree(found: Assignments, examples: list[Any], one_forgets: bool) -> bool:
    first, second = _Twin(found), _Twin(found)

    def agree_on(call: Any) -> bool:
        nonlocal second
        want, got = first.effects(call), second.effects(call)
        second = _Twin(found, second) if one_forgets else second
        return not want or are_close(got, want)

    if not all(map(agree_on, [*tree_map_only(Tensor, _other, examples), *examples])):
        return False
    for _ in range(_CALLS // len(examples)):
        before = first.state()
        if not all(map(agree_on, examples)):
            return False
        if _is_settled(before, first.state()):
            return True
    if one_forgets:
        _count_on(first, before)
    return agree_on(examples[-1])


def _is_settled(before: dict[Any, Any], now: dict[Any, Any]) -> bool:
    """Then the same calls would only give the same answers again. Containers have own entries."""

    def is_same(old: Any, new: Any) -> bool:
        if isinstance(old, Tensor) and isinstance(new, Tensor):
            return old is new or torch.equal(old, new)
        is_a_container = type(old) is type(new) in (dict, list, tuple)
        return is_a_container or not differ(old, new)

    return before.keys() == now.keys() and all(is_same(before[at][0], now[at][0]) for at in now)


def _count_on(twin: _Twin, before: dict[Any, Any]) -> None:
    """A number that even repeated calls have changed is a counter, which may matter only later."""
    for (name, key), (number, table) in twin.state().items():
        old = before.get((name, key), [None])[0]
        if isinstance(table, dict) and type(old) is type(number) in (int, float):
            table[key] = number + (number - old) * _CALLS_SKIPPED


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
    with trial_call(call):
        try:
            leaves = tree_leaves((model(*args, **kwargs), args, kwargs))
        except Exception:
            return []
    return [x for x in leaves if isinstance(x, (Tensor, int, float))]

"""What `forward` assigns while it is traced. Export drops most of that in silence.

It keeps only what is assigned to a buffer of the outermost module. Here, any parameter or buffer
that keeps its shape is written in place, and all else is noted.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.jit import ScriptModule

from trt_patches.fx.families import packets
from trt_patches.fx.nodes import known_equal, packet_of
from trt_patches.patching import compilation
from trt_patches.patching.edits import Edits
from trt_patches.upstream import pytorch

from . import places
from .objects import is_traced
from .places import changed_keys, contents, inside, items_of, joined, put_back

_CASTS = packets("to type_as _to_copy")


class Assignments:
    """The findings of all traces of one model, each by its qualified name."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        self.dropped: set[str] = set()  # variables and tensors that a copy cannot update
        self.written: set[str] = set()  # parameters and buffers that a call changes
        self.outside: list[Any] = []  # the containers among those that all copies share
        self.refusal: str | None = None  # an assignment that is lost, whatever the answers are
        stored = {joined(name, key): x for name, t in _tables(model) for key, x in dict(t).items()}
        counts = Counter(map(id, stored.values()))
        self.shared = {name for name, x in stored.items() if x is not None and counts[id(x)] > 1}

    @contextlib.contextmanager
    def watched(self, root: torch.nn.Module) -> Iterator[None]:
        """Around the export of `root`, which is the model or calls its `forward`."""
        calls: list[_Call] = []
        hooks = set(pytorch.buffer_hooks())
        with Edits() as edits:

            def start(module: Any, args: Any, kwargs: Any) -> None:
                if not calls:
                    calls.append(_Call(self, self.model, dict(enumerate(args)) | kwargs, edits))

            def check(module: Any, args: Any, output: Any) -> None:
                for call in calls:
                    call.note_changed_arguments(output)

            def finish(module: Any, args: Any, output: Any) -> Any:
                return calls.pop().finish(output) if calls else None

            edits.push(root.register_forward_pre_hook(start, prepend=True, with_kwargs=True))
            edits.push(root.register_forward_hook(check, prepend=True))
            edits.push(root.register_forward_hook(finish))
            try:
                yield
            finally:
                for call in calls:  # it has raised
                    call.note_variables(Assignments(self.model))
                    for key in pytorch.buffer_hooks().keys() - hooks:  # PyTorch 2.11 leaves its own
                        del pytorch.buffer_hooks()[key]

    def observe(self, twin: torch.nn.Module, example: Any) -> None:
        """Calls a copy of the model, since a strict export would trace the hooks of `watched`."""
        args, kwargs = example
        with Edits() as edits:
            call = _Call(self, twin, dict(enumerate(args)) | kwargs, edits)
            try:
                call.note_changed_arguments(twin(*args, **kwargs))
            finally:
                call.note_variables(self)
        assigned = {name for name, old, new in call.stored() if old is not new} - self.written
        self.dropped |= {f"self.{name}" for name in assigned}
        self.written |= assigned


class _Call:
    def __init__(self, found: Assignments, model: Any, given: dict[Any, Any], edits: Edits) -> None:
        self._found = found
        self._inputs = [x for x in pytorch.tree_leaves(given) if isinstance(x, Tensor)]
        self._arguments = contents(inside(given.items()))
        self._own = contents(places.own_places(model))
        self._shared = contents(places.shared_places(model))
        self._tables = {id(table): (name, table, dict(table)) for name, table in _tables(model)}
        stored = (x for *_, old in self._tables.values() for x in old.values() if x is not None)
        self._counts = {x: pytorch.write_count(x) for x in stored}
        self._old_data: dict[Tensor, Tensor] = {}
        edits.set(*pytorch.traced_data(lambda x: self._old_data.setdefault(x, x.detach())))
        edits.intercept(torch.nn.Module.register_buffer, self._assign_buffer)

    def _assign_buffer(
        self, inner: Any, module: Any, name: str, tensor: Any, persistent: bool = True
    ) -> None:
        """This bypasses export's hook, which crashes on a new, resized or unchanged buffer."""
        if id(table := pytorch.buffer_table(module)) in self._tables:
            table[name] = tensor
        else:
            inner(module, name, tensor, persistent)

    def note_variables(self, found: Assignments) -> None:
        """Notes those that have changed, and takes back the traced tensors, which have no data."""
        for before in (self._own, self._shared):
            for name, container, items in before:
                changed = changed_keys(items, now := items_of(container))
                found.dropped.update(joined(name, key) for key in changed)
                if changed and before is self._shared:
                    found.outside.append(container)
                if is_traced([now.get(key) for key in changed]):
                    put_back(container, items, changed)

    def note_changed_arguments(self, output: Any) -> None:
        returned = [each for _, each in inside([("", output)])] + pytorch.tree_leaves(output)
        known = set(map(id, returned))
        for name, container, items in self._arguments:
            now = items_of(container)
            for key in (key for key in changed_keys(items, now) if key in now):
                if known.isdisjoint((id(container), id(now[key]))):
                    self._found.refusal = (
                        f"forward assigns to item {key!r} of its argument {name}, which a compiled "
                        "module cannot do. Return it, or change a copy of that dict or list."
                    )

    def finish(self, output: Any) -> Any:
        found = self._found
        self.note_variables(found)
        writes = [(self._old_data[x], x) for x in self._inputs if x in self._old_data]
        has_more = any(map(_carries_a_tensor, self._old_data))
        if has_more or any(old.dtype != new.dtype or not _fits(old, new) for old, new in writes):
            writes.clear()
            found.refusal = (
                "forward assigns to the .data of a tensor that has other state, or gives an input "
                "another shape or type. Use a new tensor instead."
            )
        for name, old, new in self.stored():
            if old is not None and pytorch.write_count(old) != self._counts[old]:
                found.written.add(name)
            old = self._old_data.get(old, old)
            if old is new or (_fits(old, new) and pytorch.is_same_view(old, new)):
                continue
            found.written.add(name)
            if name not in found.shared and self._can_copy(name, old, new):
                writes.append((old, new))
            else:
                found.dropped.add(f"self.{name}")
        compilation.note(__name__, writes or self._old_data)
        return _with_writes(output, writes) if writes else output

    def stored(self) -> Iterator[tuple[str, Any, Any]]:
        """Each parameter and buffer, before the call and after it."""
        for name, table, old in self._tables.values():
            keys = [*{**old, **table}]
            yield from ((joined(name, key), old.get(key), table.get(key)) for key in keys)
            put_back(table, old, keys)

    def _can_copy(self, name: str, old: Any, new: Any) -> bool:
        """A mere cast is left out, so that a table stays a constant of the engine."""
        if not _fits(old, new) or any(known_equal(step, 0) for step in old.stride()):
            return False
        changed = (x for x, count in self._counts.items() if pytorch.write_count(x) != count)
        if any(x is not old and pytorch.share_storage(x, new) for x in changed):
            return False
        node = pytorch.node_of(new)
        while packet_of(node) in _CASTS:
            node = node.all_input_nodes[0]
        holds_it = torch.promote_types(old.dtype, new.dtype) == old.dtype
        if "." not in name:  # PyTorch itself narrows what the outermost module assigns
            holds_it = torch.can_cast(new.dtype, old.dtype)
        return holds_it and node is not pytorch.node_of(old)


def _tables(model: torch.nn.Module) -> list[tuple[str, Any]]:
    """A module that is used twice counts once, under its first name."""
    modules = (each for each in model.named_modules() if not isinstance(each[1], ScriptModule))
    return [(name, table) for name, module in modules for table in pytorch.tensor_tables(module)]


def _fits(old: Any, new: Any) -> bool:
    return old is not None and new is not None and known_equal(old.shape, new.shape)


def _carries_a_tensor(x: Tensor) -> bool:
    """As in `weight.original = weight.clone()`. A constant is the tracer's."""
    own = (value for key, value in vars(x).items() if key != "constant" and key[0] != "_")
    return any(isinstance(value, Tensor) for value in own)


def _with_writes(output: Any, writes: list[tuple[Tensor, Tensor]]) -> Any:
    """An assignment becomes a copy at the end, which must not change what still has old values."""

    def safe(x: Tensor) -> Tensor:
        return x.clone() if any(pytorch.share_storage(x, old) for old, _ in writes) else x

    output = pytorch.tree_map_only(Tensor, safe, output)
    for old, new in [(old, new.clone()) for old, new in writes]:
        (old.detach() if old.requires_grad else old).copy_(new.detach())
    return output

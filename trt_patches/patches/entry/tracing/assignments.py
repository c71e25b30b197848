"""What `forward` assigns while it is traced. Export drops most of that in silence.

It keeps only what is assigned to a buffer of the outermost module. Here, any parameter or buffer
that keeps its shape is written in place, and all else is noted.
"""

from __future__ import annotations

import contextlib
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from trt_patches.fx.families import packets
from trt_patches.fx.nodes import known_equal, packet_of
from trt_patches.patching import compilation
from trt_patches.patching.edits import Edits
from trt_patches.upstream import pytorch

from .objects import is_plain, is_traced

_OF_ANY_MODULE = frozenset(vars(torch.nn.Module()))
_CASTS = packets("to type_as _to_copy")
_NUMBERS = bool, int, float, str


class Assignments:
    """The findings of all traces of one model, each by its qualified name."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        self.dropped: set[str] = set()  # attributes, and tensors that a copy cannot update
        self.written: set[str] = set()  # parameters and buffers that a call changes
        stored: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
        stored |= model.named_buffers(remove_duplicate=False)
        counts = Counter(map(id, stored.values()))
        self.shared = {name for name, x in stored.items() if counts[id(x)] > 1}

    @contextlib.contextmanager
    def watched(self, root: torch.nn.Module) -> Iterator[None]:
        """Around the export of `root`, which is the model or calls its `forward`."""
        calls: list[_Call] = []
        with Edits() as edits:

            def start(module: Any, args: Any, kwargs: Any) -> None:
                if not calls:
                    calls.append(_Call(self, dict(enumerate(args)) | kwargs, edits))

            def check(module: Any, args: Any, output: Any) -> None:
                for call in calls:
                    call.refuse_changed_arguments(output)

            def finish(module: Any, args: Any, output: Any) -> Any:
                return calls.pop().finish(output) if calls else None

            edits.push(root.register_forward_pre_hook(start, prepend=True, with_kwargs=True))
            edits.push(root.register_forward_hook(check, prepend=True))
            edits.push(root.register_forward_hook(finish))
            try:
                yield
            finally:
                for call in calls:  # it has raised
                    call.undo_attributes()


class _Call:
    def __init__(self, found: Assignments, given: dict[Any, Any], edits: Edits) -> None:
        self._found, modules = found, found.model.named_modules()
        self._inputs = [x for x in pytorch.tree_leaves(given) if isinstance(x, Tensor)]
        self._arguments = [(name, each, _items(each)) for name, each in _inside(given.items())]
        self._contents = [(name, each, _items(each)) for name, each in containers(found.model)]
        tables = ((name, t) for name, module in modules for t in pytorch.tensor_tables(module))
        self._tables = {id(table): (name, table, dict(table)) for name, table in tables}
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

    def undo_attributes(self) -> list[str]:
        """The names of those that have changed."""
        names = []
        for name, container, items in self._contents:
            now = _items(container)
            changed = [key for key in {**items, **now} if _differ(items.get(key), now.get(key))]
            names += [_joined(name, key) for key in changed]
            if is_traced([now.get(key) for key in changed]):  # which has no data
                _put_back(container, items, changed)
        return names

    def refuse_changed_arguments(self, output: Any) -> None:
        returned = [each for _, each in _inside([("", output)])] + pytorch.tree_leaves(output)
        known = set(map(id, returned))
        for name, container, items in self._arguments:
            for key, x in _items(container).items():
                if _differ(items.get(key), x) and known.isdisjoint((id(container), id(x))):
                    raise NotImplementedError(
                        f"forward assigns to item {key!r} of its argument {name}, which a compiled "
                        "module cannot do. Return it, or change a copy of that dict or list."
                    )

    def finish(self, output: Any) -> Any:
        found = self._found
        found.dropped.update(self.undo_attributes())
        writes = [(self._old_data[x], x) for x in self._inputs if x in self._old_data]
        has_more = any(map(_carries_a_tensor, self._old_data))
        if has_more or any(old.dtype != new.dtype or not _fits(old, new) for old, new in writes):
            raise NotImplementedError(
                "forward assigns to the .data of a tensor that has other state, or gives an input "
                "another shape or type"
            )
        for name, old, new in self._stored():
            if old is not None and pytorch.write_count(old) != self._counts[old]:
                found.written.add(name)
            old = self._old_data.get(old, old)
            if old is new or (_fits(old, new) and pytorch.is_same_view(old, new)):
                continue
            found.written.add(name)
            if name not in found.shared and self._can_copy(old, new):
                writes.append((old, new))
            else:
                found.dropped.add(name)
        compilation.note(__name__, writes or self._old_data)
        return _with_writes(output, writes) if writes else output

    def _stored(self) -> Iterator[tuple[str, Any, Any]]:
        """Each parameter and buffer, before the call and after it."""
        for name, table, old in self._tables.values():
            keys = [*{**old, **table}]
            yield from ((_joined(name, key), old.get(key), table.get(key)) for key in keys)
            _put_back(table, old, keys)

    def _can_copy(self, old: Any, new: Any) -> bool:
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
        return holds_it and node is not pytorch.node_of(old)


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


def containers(model: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    """The dicts and lists in which a model can keep something, with its modules' own dicts."""
    return _inside((name, vars(module)) for name, module in model.named_modules())


def _inside(values: Iterable[tuple[Any, Any]]) -> Iterator[tuple[str, Any]]:
    seen: set[int] = set()
    waiting = deque(values)
    while waiting:
        name, value = waiting.popleft()
        value = vars(value) if is_plain(value) else value
        if isinstance(value, (dict, list, tuple, deque)) and id(value) not in seen:
            seen.add(id(value))
            yield name, value
            waiting.extend((f"{name}.{key}", item) for key, item in _items(value).items())


def _items(container: Any) -> dict[Any, Any]:
    if not isinstance(container, dict):
        return dict(enumerate(container))
    skipped = _OF_ANY_MODULE if "_modules" in container else ()
    return {key: value for key, value in container.items() if key not in skipped}


def _differ(old: Any, new: Any) -> bool:
    return old is not new and not (type(old) is type(new) in _NUMBERS and old == new)


def _put_back(container: Any, items: dict[Any, Any], keys: list[Any]) -> None:
    if isinstance(container, dict):
        container.update({key: items.get(key) for key in keys})
        for key in {*keys} - {*items}:
            del container[key]
    elif keys:
        container.clear()
        container.extend(items.values())


def _joined(owner: str, key: Any) -> str:
    return f"{owner}.{key}".removeprefix(".")

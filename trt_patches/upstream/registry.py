"""Reversible changes to the converter registry and the table of decompositions."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch.fx import Node

from trt_patches.patching import journal
from trt_patches.patching.edits import Edits

from .names import hook

Validator = Callable[[Node, Any], bool]
Picks = Callable[[Node], bool]


class _Overrides:
    """What the patches have done to one operator's list of converters.

    Ours take the place of the stock ones rather than the front. That leaves the user's converters
    where they were, so one of high priority wins whenever it was registered.
    """

    def __init__(self, target: Any) -> None:
        self._target, self._table = target, hook("converters")
        self.stock = [entry for entry in self._table.get(target, ()) if _is_stock(entry)]
        self._shown = self.stock
        self.members: list[tuple[Any, Picks]] = []  # an entry, and what it leaves to stock

    def show(self) -> None:
        """Brings the registry into line with `members`."""
        stock = map(self._restricted, self.stock) if self.members else self.stock
        shown = [*stock, *(entry for entry, _ in self.members)]
        self._table[self._target] = _replaced(self._table.get(self._target, []), self._shown, shown)
        self._shown = shown
        if not self._table[self._target]:  # the registry rejects an empty list
            del self._table[self._target]

    def _restricted(self, entry: Any) -> Any:
        def validator(node: Node, settings: Any = None) -> bool:
            left = all(picks(node) for _, picks in self.members)
            return left and bool(entry.capability_validator(node, settings))

        return dataclasses.replace(entry, capability_validator=validator)


_overrides: dict[Any, _Overrides] = {}


def override_converter(
    edits: Edits,
    target: Any,
    implementation: Callable[..., Any],
    validator: Validator,
    stock: Picks,
) -> None:
    """The stock converters see a node first, but only if every override's `stock` picks it."""
    entry = hook("converter_entry")(
        converter_implementation=implementation,
        capability_validator=validator,
        supports_dynamic_shapes=True,
    )
    if target not in _overrides:
        _overrides[target] = _Overrides(target)
    overrides = _overrides[target]

    def undo() -> None:
        overrides.members.remove((entry, stock))
        overrides.show()
        if not overrides.members:
            del _overrides[target]

    overrides.members.append((entry, stock))
    overrides.show()
    edits.callback(undo)


def hide_converters(edits: Edits, picks: Callable[[Node, Any], bool]) -> None:
    """Hides every converter from the nodes that `picks(node, settings)` picks."""

    def lookup(inner: Callable[..., Any], registry: Any, node: Node) -> Any:
        is_call = isinstance(node, Node) and node.op == "call_function"
        if is_call and picks(node, registry.compilation_settings):
            raise KeyError(f"{node} runs in PyTorch")
        return inner(registry, node)

    edits.intercept(hook("converter_lookup"), lookup)


def change_decompositions(edits: Edits, changes: Mapping[Any, Callable[[Any], Any]]) -> None:
    """Each change maps the stock decomposition to the new one; None leaves the operator whole."""

    def decompositions(inner: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[Any, Any]:
        table = dict(inner(*args, **kwargs))
        for target, change in changes.items():
            if (changed := _noting(edits.name, change, table.pop(target, None))) is not None:
                table[target] = changed
        return table

    edits.intercept(hook("decompositions"), decompositions)


def _noting(patch: str, change: Callable[[Any], Any], stock: Any) -> Any:
    """The changed decomposition. It counts as the patch's work unless it hands over to stock."""
    handed_over = False

    def theirs(*args: Any, **kwargs: Any) -> Any:
        nonlocal handed_over
        result, handed_over = stock(*args, **kwargs), True
        return result

    def decompose(*args: Any, **kwargs: Any) -> Any:
        nonlocal handed_over
        outer, handed_over = handed_over, False  # ours may call the operator again
        result = ours(*args, **kwargs)
        journal.note(patch, result is not NotImplemented and not handed_over)
        handed_over = outer
        return result

    ours = change(stock and theirs)
    return ours and (stock if ours is theirs else decompose)


def decompose_first(edits: Edits, functions: Mapping[Any, Callable[..., Any]]) -> None:
    """Where one of these returns NotImplemented, the operator is treated as before."""

    def before(function: Callable[..., Any], stock: Callable[..., Any] | None) -> Any:
        def decompose(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            return stock(*args, **kwargs) if result is NotImplemented and stock else result

        return decompose

    change_decompositions(edits, {op: functools.partial(before, f) for op, f in functions.items()})


def has_stock_converter(target: Any) -> bool:
    if target in _overrides:
        return bool(_overrides[target].stock)
    return any(map(_is_stock, hook("converters").get(target, ())))


def converts_by_stock(node: Node) -> bool:
    found = hook("registry").get(node)
    return found is not None and _is_from_stock(found[0])


def _is_stock(entry: Any) -> bool:
    return _is_from_stock(entry.converter_implementation)


def _is_from_stock(function: Any) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("torch_tensorrt.")


def _replaced(entries: list[Any], old: list[Any], new: list[Any]) -> list[Any]:
    gone = [any(entry is other for other in old) for entry in entries]
    place = gone.index(True) if any(gone) else len(entries)
    kept = [entry for entry, leaves in zip(entries, gone, strict=True) if not leaves]
    return [*kept[:place], *new, *kept[place:]]

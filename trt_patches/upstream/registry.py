"""Reversible changes to the converter registry and the table of decompositions."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from torch.fx import Node

from trt_patches.patching.edits import Edits

from .names import hook

Validator = Callable[[Node, Any], bool]
Picks = Callable[[Node], bool]


class _Overrides:
    """What the patches have done to one operator's list of converters.

    Our converters replace the upstream ones instead of going to the front of the list. That leaves
    the user's converters where they were, so one of high priority wins whenever it was registered.
    """

    def __init__(self, target: Any) -> None:
        self._target, self._table = target, hook("converters")
        self.stock = [entry for entry in self._table.get(target, ()) if _is_stock(entry)]
        self._shown = self.stock
        self.members: list[tuple[Any, Picks]] = []  # an entry, and what it leaves to upstream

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
    """The upstream converters see a node first, but only if every override's `stock` picks it."""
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


def has_stock_converter(target: Any) -> bool:
    if target in _overrides:
        return bool(_overrides[target].stock)
    return any(map(_is_stock, hook("converters").get(target, ())))


def converts_by_stock(node: Node) -> bool:
    found = hook("registry").get(node)
    return found is not None and _is_from_stock(found[0])


def converts_by_the_user(node: Node) -> bool:
    """Whether its converter is neither upstream's nor ours."""
    found = hook("registry").get(node)
    members = _overrides[node.target].members if node.target in _overrides else []
    ours = [entry.converter_implementation for entry, _ in members]
    return found is not None and not _is_from_stock(found[0]) and found[0] not in ours


def _is_stock(entry: Any) -> bool:
    return _is_from_stock(entry.converter_implementation)


def _is_from_stock(function: Any) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("torch_tensorrt.")


def _replaced(entries: list[Any], old: list[Any], new: list[Any]) -> list[Any]:
    gone = [any(entry is other for other in old) for entry in entries]
    place = gone.index(True) if any(gone) else len(entries)
    kept = [entry for entry, leaves in zip(entries, gone, strict=True) if not leaves]
    return [*kept[:place], *new, *kept[place:]]

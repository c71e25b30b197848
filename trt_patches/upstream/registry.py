"""Reversible changes to the converter registry and the table of decompositions."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch.fx import Node

from trt_patches.patching.edits import Edits

from .names import hook

Validator = Callable[[Node, Any], bool]


def override_converter(
    edits: Edits,
    target: Any,
    implementation: Callable[..., Any],
    validator: Validator,
    stock: Callable[[Node], bool] | None = None,
) -> None:
    """Puts a converter in the place of the stock ones, which keep only the nodes `stock` picks.

    Taking their place rather than the front leaves the user's converters where they were, so one
    of high priority wins whenever it was registered.
    """
    table = hook("converters")
    before = list(table.get(target, ()))
    theirs = [entry for entry in before if _is_stock(entry)]
    ours = [_restricted(entry, stock) for entry in theirs] if stock else []
    ours.append(
        hook("converter_entry")(
            converter_implementation=implementation,
            capability_validator=validator,
            supports_dynamic_shapes=True,
        )
    )
    table[target] = _replaced(before, theirs, ours)

    def undo() -> None:
        table[target] = _replaced(table.get(target, []), ours, theirs)
        if not table[target]:  # the registry rejects an empty list
            del table[target]

    edits.callback(undo)


def keep_in_pytorch(edits: Edits, picks: Callable[[Node], bool]) -> None:
    """Hides every converter from the nodes that `picks` picks."""

    def lookup(inner: Callable[..., Any], registry: Any, node: Node) -> Any:
        if isinstance(node, Node) and node.op == "call_function" and picks(node):
            raise KeyError(f"{node} runs in PyTorch")
        return inner(registry, node)

    edits.intercept(hook("converter_lookup"), lookup)


def change_decompositions(edits: Edits, changes: Mapping[Any, Callable[[Any], Any]]) -> None:
    """Each change maps the stock decomposition to the new one; None leaves the operator whole."""

    def decompositions(inner: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[Any, Any]:
        table = dict(inner(*args, **kwargs))
        for target, change in changes.items():
            if (changed := change(table.pop(target, None))) is not None:
                table[target] = changed
        return table

    edits.intercept(hook("decompositions"), decompositions)


def _is_stock(entry: Any) -> bool:
    module = getattr(entry.converter_implementation, "__module__", None) or ""
    return module.startswith("torch_tensorrt.")


def _restricted(entry: Any, picks: Callable[[Node], bool]) -> Any:
    def validator(node: Node, settings: Any = None) -> bool:
        return picks(node) and bool(entry.capability_validator(node, settings))

    return dataclasses.replace(entry, capability_validator=validator)


def _replaced(entries: list[Any], old: list[Any], new: list[Any]) -> list[Any]:
    gone = [any(entry is other for other in old) for entry in entries]
    place = gone.index(True) if any(gone) else len(entries)
    kept = [entry for entry, leaves in zip(entries, gone, strict=True) if not leaves]
    return [*kept[:place], *new, *kept[place:]]

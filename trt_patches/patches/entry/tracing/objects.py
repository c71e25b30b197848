"""Outputs that hold tensors in plain objects, as the caches of transformers do.

Export refuses those. So it gets a dict of their attributes, from which each call makes them anew.
A saved program returns the dicts, and needs none of the classes.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from trt_patches.patching.hooks import PreHook
from trt_patches.upstream.pytorch import tree_flatten, tree_leaves, tree_map, tree_unflatten

Rebuild = Callable[[Any], Any]
_TRACED = torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool


class Objects(PreHook):
    """A forward hook. It is true if the outputs of the export had such objects."""

    _rebuild: Rebuild | None = None
    untraced: Any = None  # what those outputs have that is not in the graph, to be compared

    def __bool__(self) -> bool:
        return self._rebuild is not None

    def __call__(self, module: Any, args: Any, output: Any) -> Any:
        return (
            self._rebuild(output) if self._rebuild and not torch.compiler.is_exporting() else None
        )

    @contextlib.contextmanager
    def taken_apart(self, model: torch.nn.Module) -> Iterator[None]:
        def hook(module: Any, args: Any, output: Any) -> Any:
            if not any(map(_is_holder, tree_leaves(output))):
                return None
            plain, self._rebuild = _plain(output)
            self.untraced = _untraced(output)
            return plain

        with model.register_forward_hook(hook):
            yield


def is_plain(leaf: Any) -> bool:
    is_special = callable(leaf) or isinstance(leaf, (*_TRACED, ModuleType))
    return hasattr(leaf, "__dict__") and not is_special


def _untraced(value: Any, outer: tuple[int, ...] = ()) -> Any:
    def described(leaf: Any) -> Any:
        if isinstance(leaf, _TRACED) or id(leaf) in outer:
            return None
        if is_plain(leaf):
            return type(leaf), _untraced(vars(leaf), (*outer, id(leaf)))
        return repr(leaf)

    leaves, layout = tree_flatten(value)
    return layout, [*map(described, leaves)]


def _is_holder(leaf: Any, outer: tuple[int, ...] = ()) -> bool:
    if not is_plain(leaf) or id(leaf) in outer:
        return False
    return any(is_traced(value, (*outer, id(leaf))) for value in vars(leaf).values())


def is_traced(value: Any, outer: tuple[int, ...] = ()) -> bool:
    return any(isinstance(x, _TRACED) or _is_holder(x, outer) for x in tree_leaves(value))


def _plain(value: Any) -> tuple[Any, Rebuild]:
    """The value with a dict for each such object, and the function that undoes that."""
    leaves, layout = tree_flatten(value)
    plain, steps = zip(*map(_plain_leaf, leaves), strict=True)

    def rebuild(result: Any) -> Any:
        parts = zip(steps, layout.flatten_up_to(result), strict=True)
        return tree_unflatten([step(part) for step, part in parts], layout)

    return tree_unflatten(plain, layout), rebuild


def _plain_leaf(leaf: Any) -> tuple[Any, Rebuild]:
    if not _is_holder(leaf):
        return leaf, lambda result: result
    traced = {name: value for name, value in vars(leaf).items() if is_traced(value)}
    kind, fixed = type(leaf), {k: v for k, v in vars(leaf).items() if k not in traced}
    plain, attributes = _plain(traced)

    def rebuild(result: Any) -> Any:
        made = (SimpleNamespace if issubclass(kind, SimpleNamespace) else object).__new__(kind)
        vars(made).update(tree_map(_own, fixed), **attributes(result))
        return made

    return plain, rebuild


def _own(leaf: Any) -> Any:
    """So that changing one result does not change the next."""
    return copy.copy(leaf) if is_plain(leaf) or isinstance(leaf, set) else leaf

"""A nested result as a flat list of its values."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from trt_patches.upstream.pytorch import keystr, tree_flatten_with_path


@dataclass(frozen=True)
class Leaf:
    path: str  # such as "['hidden'][0]"
    names: tuple[str, ...]  # the keys and attributes on that path, without the positions
    value: Any


def leaves_of(result: Any) -> list[Leaf]:
    """Flattens a result, copying its tensors. The order does not depend on that of dict keys."""
    return sorted(_walk(result, "", (), frozenset()), key=lambda leaf: leaf.names)


def _walk(tree: Any, path: str, names: tuple[str, ...], above: frozenset[int]) -> Iterator[Leaf]:
    for steps, value in tree_flatten_with_path(tree)[0]:
        keys = (repr(step.key) for step in steps if hasattr(step, "key"))
        here, named = path + keystr(steps), (*names, *keys)
        if isinstance(value, torch.Tensor):
            yield Leaf(here, named, value.clone())
        elif id(value) in above:
            continue
        elif isinstance(value, Mapping):
            yield from _walk(dict(value), here, named, above | {id(value)})
        elif _is_a_record(value):
            for name, part in vars(value).items():
                yield from _walk(part, f"{here}.{name}", (*named, name), above | {id(value)})
        else:
            yield Leaf(here, named, value)


def _is_a_record(value: Any) -> bool:
    """Whether it is an object, such as a dataclass or a cache, whose `==` ignores tensor values."""
    return hasattr(value, "__dict__") and not callable(value) and not isinstance(value, enum.Enum)

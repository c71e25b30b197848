"""Inputs as people pass them, and the same inputs at other sizes."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram

from trt_patches.fx.nodes import brief
from trt_patches.upstream.pytorch import (
    expression_of,
    shape_env_of,
    tree_flatten,
    tree_leaves,
    tree_map_only,
    tree_unflatten,
)

_CONTAINERS = (tuple, list, Mapping)


@dataclass(frozen=True)
class Sample:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @staticmethod
    def of(value: Any) -> Sample:
        if isinstance(value, Mapping):
            return Sample((), dict(value))
        if not isinstance(value, (tuple, list)):
            return Sample((value,), {})
        if len(value) == 2 and isinstance(value[0], tuple) and isinstance(value[1], dict):
            return Sample(*value)
        return Sample(tuple(value), {})

    def copy(self) -> Sample:
        """Keeps strides, and which tensors share memory."""
        detached = tree_map_only(torch.Tensor, torch.Tensor.detach, (self.args, self.kwargs))
        return Sample(*copy.deepcopy(detached))

    def __str__(self) -> str:
        return ", ".join(map(brief, tree_leaves((self.args, self.kwargs))))


def parse(samples: Any, model: Callable[..., Any]) -> list[Sample]:
    """Several samples, or a single one."""
    if isinstance(samples, (torch.Tensor, Mapping)) or not isinstance(samples, Iterable):
        return [Sample.of(samples)]
    items = list(samples)
    if not items:
        raise ValueError("there are no samples to verify with")
    if isinstance(samples, tuple) and Sample.of(samples).args is items[0]:
        return [Sample.of(samples)]  # (args, kwargs)
    if all(isinstance(item, _CONTAINERS) for item in items):
        return [Sample.of(item) for item in items]
    if isinstance(samples, tuple) or not _takes_one_argument(model):
        return [Sample.of(items)]
    return [Sample.of(item) for item in items]


def _takes_one_argument(model: Callable[..., Any]) -> bool:
    try:
        inspect.signature(getattr(model, "forward", model)).bind(None)
    except (TypeError, ValueError):
        return False
    return True


def at_other_sizes(program: ExportedProgram, sample: Sample) -> Iterator[tuple[str, Sample]]:
    """Data is cut or repeated rather than drawn, so that token ids and masks stay valid."""
    order = program.call_spec.in_spec.child(1).context
    leaves, spec = tree_flatten((sample.args, {name: sample.kwargs[name] for name in order}))
    inputs = zip(
        program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True
    )
    recorded = [node.meta["val"] for node, entry in inputs if entry.kind.name == "USER_INPUT"]
    if len(recorded) != len(leaves):
        raise ValueError(
            f"the program takes {len(recorded)} inputs, but the sample has {len(leaves)}"
        )
    shapes = [value.shape if isinstance(value, torch.Tensor) else [value] for value in recorded]
    sizes = [size for shape in shapes for size in shape if isinstance(size, torch.SymInt)]
    known = {
        symbol: shape_env_of(size) for size in sizes for symbol in expression_of(size).free_symbols
    }
    choices = {symbol: _choices(program, symbol, env) for symbol, env in known.items()}
    for label in ("smallest", "largest", "odd") if choices else ():
        chosen = {symbol: options[label] for symbol, options in choices.items()}
        resized = [
            _resized(leaf, shape, chosen) for leaf, shape in zip(leaves, shapes, strict=True)
        ]
        yield label, Sample(*tree_unflatten(resized, spec))


def _choices(program: ExportedProgram, symbol: Any, env: Any) -> dict[str, int]:
    span = program.range_constraints[symbol]
    low = max(int(span.lower), 1)
    high = int(span.upper) if span.upper < 2**31 else 2 * int(env.size_hint(symbol))
    return {"smallest": low, "largest": high, "odd": min((low + high) // 2 | 1, high)}


def _resized(value: Any, shape: Iterable[Any], chosen: Mapping[Any, int]) -> Any:
    for dim, size in enumerate(shape):
        if isinstance(size, torch.SymInt):
            length = int(expression_of(size).xreplace(chosen))
            if not isinstance(value, torch.Tensor):
                return length
            value = value.index_select(
                dim, torch.arange(length, device=value.device) % value.shape[dim]
            )
    return value

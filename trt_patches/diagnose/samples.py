"""Parses sample inputs in the forms that users pass."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from trt_patches.fx.nodes import brief
from trt_patches.upstream.pytorch import tree_leaves, tree_map_only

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


def however_spelled(inputs: Any, arg_inputs: Any, kwarg_inputs: Any) -> Any:
    """The entry points of Torch-TensorRT have three keywords for a model's inputs."""
    if inputs is not None and arg_inputs is not None:
        raise TypeError("pass the model's positional inputs once, as `inputs` or as `arg_inputs`")
    if arg_inputs is None and kwarg_inputs is None:
        return inputs
    args = arg_inputs if inputs is None else inputs
    return Sample.of(() if args is None else args).args, dict(kwarg_inputs or {})

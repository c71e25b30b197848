"""What a case is: a small model, the inputs to try and how to compile it."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

CASES = {}  # by name: makes the case, or makes its own calls and returns None
IN_PYTORCH = defaultdict(set)  # by name


@dataclass
class Case:
    model: Callable[..., Any]  # a module or a plain function; eager PyTorch is the right answer
    samples: list[tuple[Any, ...]]  # CPU inputs; compiled with the first, checked on all
    dynamic: tuple[Any, ...] | None = None  # torch.export's dynamic_shapes, one entry per input
    options: dict[str, Any] = field(default_factory=dict)  # passed to the compiler
    # export: dynamo.compile | top: torch_tensorrt.compile | jit: torch.compile | traced: top, on a
    # torch.jit.trace
    frontend: str = "export"
    atol: float | None = None  # default: by output dtype, relative to the largest value


class Wrong(Exception):
    """A silent wrong answer, found by a case that makes its own calls and returns None."""


def case(make):
    assert make.__name__ not in CASES, make.__name__
    CASES[make.__name__] = make
    return make


def in_pytorch(operators, only_if=True):
    """States which operators a case may leave to PyTorch. Any other makes it a fall-back."""

    def state(make):
        IN_PYTORCH[make.__name__] |= set(operators.split() if only_if else ())
        return make

    return state


def dim(name, low, high):
    return torch.export.Dim(name, min=low, max=high)

"""What a converter needs from the interpreter that calls it, the same on every release."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import Node

from trt_patches.patching import compilation

from .names import hook

if TYPE_CHECKING:  # the name exists only once Torch-TensorRT is imported
    import tensorrt as trt

_NO_DRIVER = "cudaError 35"  # logged in passing when building with no GPU
_listeners: dict[int, tuple[list[str], int | None]] = {}


def current() -> Any:
    """The interpreter of the whole engine, also inside a branch."""
    return compilation.current().interpreter


def is_converting() -> bool:
    return current() is not None


def current_node() -> Node:
    node: Node = compilation.current().node
    return node


def current_name() -> str:
    """The node's name, made unique in the network: the branches of `torch.cond` repeat names."""
    return compilation.current().branch + current_node().name


def constant_maker(interpreter: Any) -> Callable[[torch.Tensor, str], trt.ITensor]:
    """Constants go through Torch-TensorRT, which keeps them alive and records them for refit."""
    make = hook("constant")
    return lambda value, label: make(interpreter.ctx, value, label)


def profile(interpreter: Any) -> Iterator[tuple[torch.SymInt, tuple[int, int, int]]]:
    """Each symbolic size of an engine's inputs, with its least, typical and greatest value."""
    return profile_of(interpreter.module, interpreter.input_specs)


def profile_of(module: Any, specs: Any) -> Iterator[tuple[torch.SymInt, tuple[int, int, int]]]:
    for node, spec in zip(module.graph.find_nodes(op="placeholder"), specs, strict=False):
        value = node.meta.get("val")
        if isinstance(spec.shape, dict) and isinstance(value, (torch.Tensor, torch.SymInt)):
            sizes = value.shape if isinstance(value, torch.Tensor) else [value]
            spans = zip(*(spec.shape[f"{end}_shape"] for end in ("min", "opt", "max")), strict=True)
            for size, span in zip(sizes, spans, strict=False):
                if isinstance(size, torch.SymInt):
                    yield size, span


def output_dtypes(interpreter: Any) -> list[torch.dtype] | None:
    dtypes = interpreter.output_dtypes
    return dtypes and [dtype.to(torch.dtype, use_default=True) for dtype in dtypes]


def aliased_tensors(interpreter: Any) -> list[trt.ITensor]:
    """Results of in-place cache updates, which share the memory of an input."""
    return [entry.output_tensor for entry in getattr(interpreter.ctx, "aliased_outputs", ())]


def arose_in_setting_up(error: BaseException) -> bool:
    """Whether the error arose while configuring the builder, so that no node is to blame."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code.co_name == hook("builder_config").__name__ for frame, _ in frames)


@contextmanager
def logged_errors(any_thread: bool = False) -> Iterator[list[str]]:
    """Collects TensorRT's errors, most of which it only logs. Builds use many threads."""
    errors: list[str] = []
    _listeners[id(errors)] = errors, None if any_thread else threading.get_ident()
    try:
        yield errors
    finally:
        del _listeners[id(errors)]


def listen(inner: Callable[..., Any], logger: Any, severity: Any, message: str) -> Any:
    """Intercepts TensorRT's logger, for `logged_errors`."""
    if int(severity) <= int(type(severity).ERROR) and _NO_DRIVER not in message:
        for errors, thread in list(_listeners.values()):
            if thread in (None, threading.get_ident()):
                errors.append(message)
    return inner(logger, severity, message)

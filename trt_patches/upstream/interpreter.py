"""What a converter needs from the interpreter that calls it, the same on every release."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import tensorrt as trt
import torch
from torch.fx import Node

from trt_patches.patching.context import bound_to
from trt_patches.patching.edits import Edits

from .names import has, hook
from .pytorch import real_tensors

_current: ContextVar[Any] = ContextVar("interpreter")
_place: ContextVar[tuple[str, Node]] = ContextVar("place")  # branch and node
_NO_DRIVER = "cudaError 35"  # logged in passing when building with no GPU
_listeners: dict[int, tuple[list[str], int | None]] = {}


def observe(edits: Edits) -> None:
    """Makes `current()` and `logged_errors()` work."""
    hook("constant")
    edits.intercept(hook("interpreter").run_node, _remember, outermost=True)
    if has("branch_interpreter"):
        edits.intercept(hook("branch_interpreter").run_node, _remember_branch)
    edits.intercept(hook("logger"), _listen)


def current() -> Any:
    """The interpreter of the whole engine, also inside a branch."""
    return _current.get()


def is_converting() -> bool:
    return _current.get(None) is not None


def current_node() -> Node:
    return _place.get()[1]


def current_name() -> str:
    """Of the node, and unique in the network: the branches of `torch.cond` repeat names."""
    branch, node = _place.get()
    return branch + node.name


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
    """Of the builder, from the options. No node is to blame for that."""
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


def _remember(inner: Callable[..., Any], interpreter: Any, node: Node) -> Any:
    # torch.compile converts under a fake mode, but constants need real memory.
    with bound_to(_current, interpreter), bound_to(_place, ("", node)), real_tensors():
        return inner(interpreter, node)


def _remember_branch(inner: Callable[..., Any], interpreter: Any, node: Node) -> Any:
    with bound_to(_place, (f"{interpreter.name_prefix}/", node)):
        return inner(interpreter, node)


def _listen(inner: Callable[..., Any], logger: Any, severity: Any, message: str) -> Any:
    if int(severity) <= int(trt.ILogger.Severity.ERROR) and _NO_DRIVER not in message:
        for errors, thread in list(_listeners.values()):
            if thread in (None, threading.get_ident()):
                errors.append(message)
    return inner(logger, severity, message)

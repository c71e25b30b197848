"""Keeps the caller's autocast away from a graph that has been traced, and so has all its casts."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

from trt_patches.fx.marks import LOADED
from trt_patches.patching import compilation
from trt_patches.patching.case import Case, Compile
from trt_patches.patching.edits import Edits
from trt_patches.patching.hooks import PreHook
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Arguments, Pass, Proceed, Purpose, around, enter, rewrite, route
from trt_patches.pipeline.outline import outline
from trt_patches.upstream import entries
from trt_patches.upstream.pytorch import is_being_traced
from trt_patches.upstream.side_effects import follows_autocast

PATCH = Patch(
    fault="`torch.autocast` around a compile or a call acts again on the traced graph. A block "
    "that turns autocast off, as rotary embeddings do, is rounded to half precision, and a part in "
    "PyTorch hands an engine the wrong type.",
    fix="Suspends autocast once the graph is traced, and while its parts in PyTorch run.",
    symptoms=("Dtype mismatch for input",),
)

Inner = Callable[..., Any]
_thread = threading.local()  # its `suspended` has the devices for the call that is under way


class _Compile(contextlib.ExitStack):
    """It ends when the entry point returns."""

    had_autocast = False


def _suspend() -> list[str]:
    devices = [device for device in ("cuda", "cpu") if torch.is_autocast_enabled(device)]
    for device in devices:
        torch.set_autocast_enabled(device, False)
    return devices


def _resume(devices: list[str]) -> None:
    for device in devices:
        torch.set_autocast_enabled(device, True)


class _Suspend(PreHook):
    def __call__(self, module: Any, args: Any) -> None:
        if not is_being_traced():
            _thread.suspended = _suspend()


class _Resume(PreHook):
    """A forward hook. It also runs if a check has refused the call before `_Suspend` ran."""

    def __call__(self, module: Any, args: Any, result: Any) -> None:
        if not is_being_traced():
            _resume(vars(_thread).pop("suspended", []))


def _shielded(module: Any) -> Any:
    if isinstance(module, GraphModule):
        if any(follows_autocast(node.target) for node in outline([module]).pytorch_nodes):
            module.register_forward_pre_hook(_Suspend())
            module.register_forward_hook(_Resume(), always_call=True)
    return module


def _after_tracing(gm: GraphModule) -> bool:
    if (compile := compilation.held(_Compile)) and (devices := _suspend()):
        compilation.note(__name__)
        compile.callback(_resume, devices)
        compile.had_autocast = True
    return False


def _compile(proceed: Proceed, call: Arguments) -> Any:
    with _Compile() as compile, compilation.holding(compile):
        compiled = proceed(call)
    if "gm" not in call:
        return _shielded(compiled)
    # Dynamo compiles again when autocast changes. After a failed build, its own graph comes back.
    return _shielded(compiled) if compile.had_autocast and compiled is not call["gm"] else compiled


def _load(inner: Inner, *args: Any, **kwargs: Any) -> Any:
    module = inner(*args, **kwargs)
    return _shielded(module) if LOADED in module.meta else module


def install(edits: Edits) -> None:
    enter(edits, ["backend", *entries.DYNAMO], _compile)
    rewrite(edits, route.NORMALIZE, Pass(_after_tracing, Purpose.REQUIRED))
    around(edits, "program_module", _load)


def _in_float32(x: torch.Tensor) -> torch.Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return x @ x


def _stays_float32(case: Case, compile: Compile) -> str | None:
    [x] = case.samples[0]
    with torch.autocast(x.device.type, torch.bfloat16):
        dtype = compile(case)(x).dtype
    return None if dtype == torch.float32 else f"the result is {dtype}"


def cases() -> list[Case]:
    return [
        Case(
            "a block that turns autocast off",
            _in_float32,
            [(torch.randn(4, 4),)],
            options={"min_block_size": 9},
            frontend="torch.compile",
            may_fall_back=True,
            inspect=_stays_float32,
        )
    ]

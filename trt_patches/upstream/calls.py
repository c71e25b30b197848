"""Reading a call to an entry point."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from trt_patches import upstream

from .pytorch import tree_leaves


def by_name(point: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """All the arguments that were passed, as keywords."""
    signature = upstream.signature(point)
    signature.bind(*args, **kwargs)  # raises the TypeError that the call would
    return {**dict(zip(signature.parameters, args, strict=False)), **kwargs}


def is_torchscript(module: Any) -> bool:
    return isinstance(module, (torch.jit.ScriptModule, torch.jit.ScriptFunction))


def uses_old_frontend(call: Mapping[str, Any]) -> bool:
    """The TorchScript and FX frontends have options of their own, and none of our patches."""
    ir = call.get("ir", "default")
    return ir in ("ts", "torchscript", "fx") or (
        ir == "default" and is_torchscript(call.get("module"))
    )


def has_several_profiles(call: Mapping[str, Any]) -> bool:
    given = [call.get(name) for name in ("inputs", "arg_inputs", "kwarg_inputs")]
    return any(getattr(spec, "profiles", None) for spec in tree_leaves(given))


def inputs_of(call: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and the keyword inputs of the model."""
    args = call.get("arg_inputs") if call.get("inputs") is None else call["inputs"]
    args = () if args is None else tuple(args) if isinstance(args, Sequence) else (args,)
    return args, dict(call.get("kwarg_inputs") or {})


def flat_options(call: Mapping[str, Any]) -> dict[str, Any]:
    """The torch.compile backend gets one dict, which may have its options under "options"."""
    [given] = call.values()
    flat = dict(given or {})
    nested = flat.pop("options", None) or {}
    flat.pop("mode", None)  # torch.compile's own
    return flat | dict(nested)

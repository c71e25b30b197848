"""The old options. This table drives the shim and generates the one in docs/options.md."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from trt_patches import upstream
from trt_patches.errors import complain
from trt_patches.patching import installed
from trt_patches.patching.values import flag, precisions, several
from trt_patches.upstream.entries import Entry, has_weak_typing, serves_quantized
from trt_patches.upstream.pytorch import OpOverload
from trt_patches.upstream.spelling import operator_names, resolve

ANNOUNCED = "announced"  # debug=True, handed on to a later compile that need not warn again
NO_REFIT = ""  # refit=False, likewise; it overrules what the mutable module adds to that compile
_HALF = {"fp16": torch.float16, "bf16": torch.bfloat16}
_QUANTIZED = {"int8", "fp8", "fp4"}


@dataclass(frozen=True)
class Request:
    entry: Entry
    options: Mapping[str, Any]  # all that the caller passed


@dataclass(frozen=True)
class Translation:
    advice: str
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Row:
    name: str
    meaning: str  # for the docs
    translate: Callable[[str, Any, Request], Translation | None]  # None: pass it on as it is


def _write(**options: Any) -> Translation:
    return Translation(f"write {', '.join(f'{k}={v}' for k, v in options.items())}", options)


def _truncate(name: str, value: Any, request: Request) -> Translation:
    return _write(truncate_double=flag(name, value))


def _refit(name: str, value: Any, request: Request) -> Translation:
    if request.entry.name == "mutable_module" and not flag(name, value):
        return Translation("without refitting, use torch_tensorrt.compile", {"refit": NO_REFIT})
    return _write(immutable_weights=not flag(name, value))


def _left_to_upstream(request: Request) -> bool:
    """Quantized types where they are still served, and half types if our autocast is off."""
    asked = precisions("enabled_precisions", request.options.get("enabled_precisions"))
    if asked & _QUANTIZED:
        return serves_quantized(request.entry, request.options, asked)
    return (
        has_weak_typing()
        and bool(asked & set(_HALF))
        and "mixed_precision" not in installed.active()
    )


def _precisions(name: str, value: Any, request: Request) -> Translation | None:
    asked = precisions(name, value)
    if name == "enabled_precisions":
        valid = isinstance(value, set) and not any(isinstance(item, str) for item in value)
        if (
            value is None
            or _left_to_upstream(request)
            or (has_weak_typing() and valid and asked == {"fp32"})
        ):
            return None
    elif (other := request.options.get("enabled_precisions")) is not None:
        if not asked <= precisions("enabled_precisions", other) | {"fp32"}:
            raise ValueError(f"{name}={value!r} conflicts with enabled_precisions={other!r}")
        return Translation("leave it out")
    halves = [kind for kind in _HALF if kind in asked]
    if halves and "mixed_precision" not in installed.active():
        translation = Translation("it has no effect while the mixed_precision patch is off")
    elif halves:
        chosen = request.options.get("autocast_low_precision_type")
        agrees = chosen is not None and precisions("autocast_low_precision_type", chosen) <= set(
            halves
        )
        dtype = chosen if agrees else _HALF[halves[0]]
        translation = _write(enable_autocast=True, autocast_low_precision_type=dtype)
    else:
        translation = Translation("leave it out, since an engine runs in the model's own types")
    if quantized := sorted(asked & _QUANTIZED):
        kinds = " and ".join(quantized)
        note = f"{kinds} cannot be had by an option: quantize the model with ModelOpt"
        return Translation(f"{translation.advice}; {note}", translation.options)
    return translation


def _explicit_typing(name: str, value: Any, request: Request) -> Translation | None:
    if _left_to_upstream(request) or (flag(name, value) and has_weak_typing()):
        return None
    return Translation(
        "leave it out, since typing is always strong; for half precision use enable_autocast"
    )


def _debug(name: str, value: Any, request: Request) -> Translation | None:
    if value == ANNOUNCED:
        return None
    advice = "compile inside `with torch_tensorrt.dynamo.Debugger():` for debug output"
    return Translation(advice, {"debug": ANNOUNCED} if flag(name, value) else {})


def _python_runtime(name: str, value: Any, request: Request) -> Translation | None:
    if not upstream.does("automatic choice of runtime"):
        return None
    return Translation("leave it out, since the runtime is chosen automatically")


def _signature(name: str, value: Any, request: Request) -> Translation:
    if value is None or "arg_inputs" not in request.entry.options:
        return Translation(
            "leave it out" + " and pass the inputs when calling" * (value is not None)
        )
    for other in ("inputs", "arg_inputs"):
        if request.options.get(other) is not None:
            raise ValueError(f"{name} conflicts with {other}: pass only arg_inputs")
    inputs = list(value) if isinstance(value, (list, tuple)) else [value]
    return Translation("write arg_inputs=, with the same nesting", {"arg_inputs": inputs})


def _executed_ops(name: str, value: Any, request: Request) -> Translation | None:
    names: set[Any] = set()
    modern = value is None or isinstance(value, (set, frozenset, list, tuple))
    for item in several(value):
        try:
            op = resolve(item)
        except LookupError:
            word = item.replace("::", ".").partition("aten.")[2].partition(".")[0]
            near = difflib.get_close_matches(word, dir(torch.ops.aten), 1)
            complain(
                f"{name} has {item!r}, which is no operator"
                + "".join(f"; did you mean 'aten::{n}'?" for n in near),
                ValueError,
            )
            op = None
        meant = operator_names(item)
        spelt = f"torch.ops.{item}" if isinstance(item, OpOverload) else item
        modern &= op is None or meant == {spelt}
        names |= meant
    if modern:
        return None
    convertible = {
        upstream.hook("qualified_name")(target) for target in upstream.hook("converters")
    }
    shown = sorted(map(str, names & convertible))
    advice = (
        f"write {name}={set(shown)}"
        if shown
        else "no converter takes these, so name the operators that they are lowered to"
    )
    return Translation(advice, {name: names})


TABLE = (
    Row(
        "truncate_long_and_double", "`truncate_double`, which stays off unless asked for", _truncate
    ),
    Row(
        "enabled_precisions",
        "fp16 or bf16: `enable_autocast=True` with that `autocast_low_precision_type` (fp16 if "
        "both). int8, fp8, fp4: passed on where 2.11 and 2.12 act on them, else a warning",
        _precisions,
    ),
    Row("precision", "as `enabled_precisions` with one element", _precisions),
    Row("use_explicit_typing", "dropped: typing is always strong", _explicit_typing),
    Row("make_refittable", "`immutable_weights`, negated", _refit),
    Row("refit", "`immutable_weights`, negated", _refit),
    Row("debug", "debug logging while compiling; the modern form is `dynamo.Debugger`", _debug),
    Row("use_python_runtime", "kept through 2.12, dropped from 2.13", _python_runtime),
    Row("input_signature", "`arg_inputs`, with the same nesting", _signature),
    Row(
        "torch_executed_ops",
        '`"aten::index_put_"`, `"aten.add"` or `torch.ops.aten.add`: every overload, under its '
        "out-of-place and lowered name",
        _executed_ops,
    ),
)

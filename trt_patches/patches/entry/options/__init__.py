"""Translates the options of every entry point."""

from __future__ import annotations

import difflib
import functools
import logging
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from trt_patches import upstream
from trt_patches.errors import complain, warn
from trt_patches.patching import compilation, installed
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Arguments, Proceed, enter
from trt_patches.upstream import entries
from trt_patches.upstream.calls import uses_old_frontend
from trt_patches.upstream.pytorch import tree_map

from .models import cases as cases
from .table import NO_REFIT, TABLE, Request
from .values import check_values

PATCH = Patch(
    fault="Old options crash or are silently ignored, as are misspelt ones. A value of the wrong "
    "type fails in the middle of a build, and through 2.14 so does an example that is a view. "
    "None, a string and a named tuple are refused as examples.",
    fix="Translates them, with a warning that gives the modern spelling. Refuses a bad "
    "value at once, by its name, and takes any example.",
    symptoms=("Use flag `immutable_weights` only",),
)

Inner = Callable[..., Any]
_CONSTANTS = type(None), str
_DICTS = OrderedDict, defaultdict
_BACKEND = "backend_options"


def translate(point: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """A new dict of options that this release acts on."""
    if given.get("refit") == NO_REFIT:
        given = {k: v for k, v in given.items() if k != "refit"} | {"immutable_weights": True}
    request = Request(entries.entry(point, "mixed_precision" in installed.active()), given)
    translations = {
        row.name: translation
        for row in TABLE
        if row.name in given and (translation := row.translate(row.name, given[row.name], request))
    }
    options = {name: value for name, value in given.items() if name not in translations}
    origins: dict[str, str] = {}
    for old, translation in translations.items():
        for new, value in translation.options.items():
            if options.get(new) is not None and options[new] != value:
                other = origins.get(new, new)
                raise ValueError(
                    f"{old}={given[old]!r} conflicts with {other}={given[other]!r}: pass only {new}"
                )
            options[new], origins[new] = value, old
    for name in sorted(set(options) - request.entry.options - set(origins)):
        _ignored(name, options.pop(name), request.entry)
    if options.get("enable_autocast") and options.get("autocast_low_precision_type") is None:
        del options["enable_autocast"]
        complain("enable_autocast is ignored without autocast_low_precision_type", ValueError)
    if "static_shapes" in options:
        options["static_shapes"] = _listed_calls(point, options["static_shapes"])
    check_values(options)
    compilation.note(__name__, translations)
    for old, translation in translations.items():
        warn(f"{old} is an old option or spelling: {translation.advice}")
    return options


def _listed_calls(point: str, calls: Any) -> Any:
    """A call in `static_shapes` may name its own operators."""
    if isinstance(calls, (list, tuple)) and any(isinstance(call, Mapping) for call in calls):
        return [_listed_calls(point, call) for call in calls]
    if isinstance(calls, Mapping) and (name := "torch_executed_ops") in calls:
        return {**calls, **translate(point, {name: calls[name]})}
    return calls


def _ignored(name: str, value: Any, entry: entries.Entry) -> None:
    if name in entries.MOVED:
        complain(f"{name} is ignored: set it on {entries.MOVED[name]}", ValueError)
    elif name not in entries.all_options():
        valid = entry.options | {row.name for row in TABLE}
        nearest = difflib.get_close_matches(name.lower().replace("-", "_"), valid, 1, cutoff=0)[0]
        complain(f"{name} is not an option, so it is ignored; the nearest is {nearest}", ValueError)
    elif value:
        where = "compile" if name in entries.ADDED else "dynamo.compile"
        complain(
            f"{name} is ignored by this entry point; torch_tensorrt.{where} acts on it", ValueError
        )


def _translated(point: str, proceed: Proceed, given: Arguments) -> Any:
    if point != _BACKEND and uses_old_frontend(given):
        return proceed(given)
    # The mutable module compiles later, and the stock backend has acted on `debug` by now.
    deferred = point in ("mutable_module", _BACKEND)
    if point == "compile" and given.get("ir") == "torch_compile":
        own = {
            k: given.pop(k)
            for k in ("module", "ir", "inputs", "arg_inputs", "kwarg_inputs")
            if k in given
        }
        options, deferred = own | translate(_BACKEND, given), True
    else:
        options = translate(point, given)
    if deferred or not options.pop("debug", False):
        return proceed(options)
    with _debug_logging():
        return proceed(options)


@contextmanager
def _debug_logging() -> Iterator[None]:
    """Unlike the Debugger, this leaves the application's logging set-up alone."""
    logger, handler = logging.getLogger("torch_tensorrt"), logging.StreamHandler()
    level = logger.level
    logger.setLevel(logging.DEBUG)
    if not logger.hasHandlers():
        logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _nested_examples(inner: Inner, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """The stock tracer takes only tensors, and nests no positional arguments."""
    examples: list[Any] = []

    def example(spec: Any) -> Any:
        if isinstance(spec, _CONSTANTS):
            return spec
        [value] = inner([spec], *args, **kwargs)
        repeated = isinstance(value, Tensor) and any(value is other for other in examples)
        examples.append(value.clone() if repeated else value)  # export would merge the two inputs
        return examples[-1]

    return tree_map(example, dict(inputs) if isinstance(inputs, Mapping) else [*(inputs or ())])


def _nested_specs(inner: Inner, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """The stock code makes plain tuples of named ones, and knows no other class and no string."""

    def spec(leaf: Any) -> Any:
        if type(leaf) in _DICTS:  # so that a call may pass any kind of dict
            return _nested_specs(inner, dict(leaf), *args, **kwargs)
        return leaf if isinstance(leaf, _CONSTANTS) else inner(leaf, *args, **kwargs)

    return tree_map(spec, inputs, is_leaf=lambda x: type(x) in _DICTS)


def _keyword_dims(inner: Inner, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    return upstream.hook("input_dims")(inputs, *args, **kwargs)


def _nested_dims(inner: Inner, item: Any, *args: Any, **kwargs: Any) -> Any:
    return tree_map(lambda spec: inner(spec, *args, **kwargs), item)


def _any_strides(
    inner: Inner, kind: Any, t: Tensor, disable_memory_format_check: bool = False
) -> Any:
    """The runtimes make every input contiguous."""
    is_plain = t.is_contiguous() or t.is_contiguous(memory_format=torch.channels_last)
    return inner(kind, t, disable_memory_format_check or not is_plain)


def install(edits: Edits) -> None:
    entries.supply_missing_import(edits)
    edits.intercept(upstream.hook("example_inputs"), _nested_examples)
    edits.intercept(upstream.hook("input").from_tensor.__func__, _any_strides)
    edits.intercept(upstream.hook("input_dims"), _nested_dims)
    edits.intercept(upstream.hook("keyword_dims"), _keyword_dims)
    edits.intercept(upstream.hook("input_specs"), _nested_specs)
    for point in (*entries.FUNCTIONS, _BACKEND):
        enter(edits, [point], functools.partial(_translated, point))

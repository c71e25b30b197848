"""Detects nodes that were converted wrongly, most of which unpatched Torch-TensorRT accepts."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tensorrt as trt
import torch
from torch.fx import Node

from trt_patches import upstream
from trt_patches.conversion.operands import engine_dtype, is_type_recorded
from trt_patches.errors import ConversionError, PatchError, is_out_of_memory, one_line, package_of
from trt_patches.fx.nodes import describe, is_dynamic, tensors_of
from trt_patches.network.dtypes import FROM_TRT, TO_TRT
from trt_patches.patching import compilation
from trt_patches.pipeline import Arguments, Proceed
from trt_patches.upstream import interpreter

Inner = Callable[..., Any]
OURS = "a bug in trt_patches: "
_HARMLESS = "ILayer::setName"  # a layer keeps its first name


class _Found(dict[Node, BaseException]):
    """The nodes of one network that could not be converted."""


class _Raised(list[Exception]):
    """The failed builds of one compile."""


class _Mismatch(RuntimeError):
    """A converter, ours or any other, gave a different shape or type than PyTorch."""


class FailedNodes(ConversionError):
    def __init__(self, causes: Mapping[Node, BaseException]) -> None:
        self.causes = {node: OURS * _is_ours(e) + one_line(e) for node, e in causes.items()}
        node, cause = next(iter(causes.items()))
        ours = isinstance(cause, ConversionError)
        super().__init__(
            str(cause)
            if ours
            else f"could not convert {describe(node)}. {one_line(cause)}. To run it in PyTorch, "
            f"pass {setting(causes)}"
        )

    def __reduce__(self) -> Any:
        """Nodes cannot be pickled."""
        return ConversionError, self.args


def _is_ours(error: BaseException) -> bool:
    """Whether this library's own code raised it, with no error from TensorRT."""
    if "TensorRT says" in str(error):
        return False
    if error.__cause__:
        return _is_ours(error.__cause__)
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_judgement = isinstance(error, _Mismatch) or not frames
    return not is_judgement and package_of(frames[-1]) == "trt_patches"


def setting(nodes: Iterable[Node]) -> str:
    names = sorted({upstream.hook("qualified_name")(node.target) for node in nodes})
    return f"torch_executed_ops={{{', '.join(map(repr, names))}}}"


def is_fatal(error: BaseException | None) -> bool:
    """Whether running a node in PyTorch would only hide it."""
    if error is None:
        return False
    asked_for = isinstance(error, (Warning, PatchError))
    return asked_for or is_out_of_memory(error) or is_fatal(error.__cause__)


def build(inner: Inner, owner: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return inner(owner, *args, **kwargs)
    except Exception as error:
        is_no_build = not isinstance(error, ConversionError) and (
            _is_ours(error) or interpreter.arose_in_setting_up(error)
        )
        if is_fatal(error) or is_no_build:
            raise
        failure = error
        if not isinstance(error, ConversionError):
            failure = ConversionError(f"the engine could not be built: {one_line(error)}")
            failure.__cause__ = error
    if (raised := compilation.held(_Raised)) is not None:
        raised.append(failure)
    raise failure


def serialize(proceed: Proceed, call: Arguments) -> Any:
    """This entry point hides the error behind one of its own."""
    with compilation.holding(raised := _Raised()):
        try:
            return proceed(call)
        except Exception:
            if not raised:
                raise
    raise raised[-1]


def define_network(inner: Inner, owner: Any) -> Any:
    with compilation.holding(found := _Found()):
        try:
            inner(owner)
        except Exception as error:
            if not found or is_fatal(error):
                raise
    if found:
        first = next(iter(found.values()))
        kind: type = FailedNodes
        if isinstance(first, unsupported := upstream.hook("unsupported")):  # callers catch it
            kind = type(kind.__name__, (kind, unsupported), {})
        raise kind(found) from first


def run_node(inner: Inner, owner: Any, node: Node) -> Any:
    """Goes on past a failure where it can, so that one pass finds them all."""
    found = compilation.held(_Found)
    if found is None or node.op != "call_function":
        return inner(owner, node)
    try:
        with interpreter.logged_errors() as errors:
            result = inner(owner, node)
            mismatch = _mismatch(owner, result, _trusted_record(node))
        if mismatch or any(_HARMLESS not in line for line in errors):
            raise _Mismatch(mismatch)
        return result
    except Exception as error:
        if is_fatal(error):
            raise
        said = [line for line in errors if _HARMLESS not in line]
        vague = said and not isinstance(error, ConversionError)
        found[node] = RuntimeError(f"TensorRT says: {said[0]}") if vague else error
        return _stand_in(owner, node.name, node.meta.get("val"))


def _trusted_record(node: Node) -> Any:
    """PyTorch records the wrong shape where a constant scalar is among several indices."""
    indices = tensors_of(node.args[1]) if node.target is torch.ops.aten.index.Tensor else []
    is_doubtful = len(indices) > 1 and any(index.dim() == 0 for index in indices)
    return None if is_doubtful else node.meta.get("val")


def _mismatch(owner: Any, result: Any, recorded: Any) -> str | None:
    """Asking for a shape also has TensorRT check the new layers."""
    if isinstance(result, (tuple, list)) and isinstance(recorded, (tuple, list)):
        found = map(functools.partial(_mismatch, owner), result, recorded)
        return next(filter(None, found), None)
    if not isinstance(result, trt.ITensor) or not isinstance(recorded, torch.Tensor):
        return None
    if recorded.is_complex():  # a complex tensor is held as pairs of reals
        return None
    shape, dtype = tuple(result.shape), FROM_TRT.get(result.dtype)
    sizes = zip(shape, recorded.shape, strict=False)
    fits = len(shape) == recorded.dim() and all(a < 0 or is_dynamic(b) or a == b for a, b in sizes)
    typed = dtype == engine_dtype(recorded.dtype) or not is_type_recorded(owner, result, recorded)
    return None if fits and typed else f"its converter gave {dtype}{list(shape)}"


def _stand_in(owner: Any, name: str, recorded: Any) -> Any:
    """Adds a network input in place of a failed node's result, or raises if that is impossible.

    The network will never be built.
    """
    if isinstance(recorded, (tuple, list)):
        return [_stand_in(owner, f"{name}.{i}", part) for i, part in enumerate(recorded)]
    shape = [-1 if is_dynamic(size) else int(size) for size in recorded.shape]
    return owner.ctx.net.add_input(f"in place of {name}", TO_TRT[recorded.dtype], shape)

"""Turns the arguments that the interpreter passes a converter into `Tensor` and `Size` objects."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

import tensorrt as trt
import torch
from torch.fx import Node

from trt_patches.fx.nodes import expression_bounds, ranges_of, value_of
from trt_patches.network import (
    BYTES,
    HELD,
    Dim,
    Net,
    Size,
    Tensor,
    Unknown,
    constant,
    lowest,
    scalar,
    wrap,
)
from trt_patches.network.dtypes import FROM_TRT
from trt_patches.upstream.compiled import weakly_typed_in
from trt_patches.upstream.interpreter import profile
from trt_patches.upstream.pytorch import expression_of, value_range

_profiles: WeakKeyDictionary[Any, dict[Any, tuple[int, int, int]]] = WeakKeyDictionary()


def engine_dtype(dtype: torch.dtype) -> torch.dtype:
    """float64 gets this far only under `truncate_double`."""
    return torch.float32 if dtype == torch.float64 else dtype


class Operands:
    """The ranges of sizes come from the engine's profile, which can be wider than export's."""

    def __init__(self, net: Net, interpreter: Any) -> None:
        if interpreter not in _profiles:
            _profiles[interpreter] = {
                expression_of(size): span for size, span in profile(interpreter)
            }
        self._net, self._profile = net, _profiles[interpreter]

    def convert(self, argument: Any, value: Any, name: str) -> Any:
        """`argument` is as the graph has it, `value` as the interpreter computed it."""
        if isinstance(argument, (list, tuple)):
            pairs = enumerate(zip(argument, value, strict=True))
            return [self.convert(a, v, f"{name}{i}") for i, (a, v) in pairs]
        if not isinstance(argument, Node) or not isinstance(value, (trt.ITensor, torch.Tensor)):
            return value
        recorded = value_of(argument)
        if isinstance(value, torch.Tensor):
            value = value.detach().to(engine_dtype(value.dtype))
            tensor = constant(self._net, value, f"{self._net.name}_{name}")
        else:
            tensor = wrap(self._net, value).widened()
        if isinstance(recorded, (float, torch.SymFloat, torch.SymBool)):
            return tensor.reshape(())
        if isinstance(recorded, (int, torch.SymInt)):
            return self._size(recorded, lambda: tensor.cast(torch.int64).reshape((1,)).raw)
        return self._as_recorded(tensor, recorded) if isinstance(recorded, torch.Tensor) else tensor

    def _as_recorded(self, tensor: Tensor, recorded: torch.Tensor) -> Tensor:
        """Restores the type and rank that PyTorch recorded.

        Upstream converters return argmax as int32 and scalars with one axis, among other things.
        """
        if engine_dtype(recorded.dtype) in HELD - BYTES:
            tensor = tensor.cast(engine_dtype(recorded.dtype))
        if tensor.rank != recorded.dim():
            return tensor.reshape(()) if recorded.dim() == 0 and tensor.may_be_single else tensor
        shape = map(self._axis, tensor.shape, recorded.shape)
        return Tensor(self._net, tensor.raw, shape)

    def _axis(self, actual: Size, recorded: int | torch.SymInt) -> Size:
        if isinstance(actual, int):
            return actual
        size = self._size(recorded, lambda: actual.raw)
        # Export assumes that no size is 0 or 1, so it can record a constant that does not hold.
        if isinstance(size, int):
            return Dim.opaque(self._net, 0, size, lambda: actual.raw, typical=size)
        return size if lowest(size) >= 0 else actual

    def _size(self, recorded: int | torch.SymInt, build: Any) -> Size:
        if isinstance(recorded, int) or expression_of(recorded).is_number:
            return int(recorded)
        expression = expression_of(recorded)
        weights = dict(expression.as_coefficients_dict())
        if not all(weight.is_Integer for weight in weights.values()):
            weights = {expression: 1}
        offset = sum(int(weight) for term, weight in weights.items() if term.is_number)
        known = ranges_of(recorded)
        terms = {self._unknown(t, known): int(w) for t, w in weights.items() if not t.is_number}
        return Dim(self._net, terms, offset, build)

    def _unknown(self, term: Any, known: dict[Any, Any]) -> Unknown:
        ranges, typical = {}, {}
        for symbol in term.free_symbols:
            if symbol in self._profile:
                low, typical[symbol], high = self._profile[symbol]
                ranges[symbol] = value_range(low, high)
            elif symbol in known:
                span = known[symbol]  # a minimum of 2 stands for 1 as well
                ranges[symbol] = value_range(1, span.upper) if span.lower == 2 else span
        low_end, high_end = expression_bounds(term, ranges)
        guess = term.xreplace(typical)
        usual = int(guess) if isinstance(guess, int) or guess.is_Integer else low_end
        return Unknown(term, low_end, high_end, usual)


def as_tensor(net: Net, value: Tensor | float | Dim, dtype: torch.dtype) -> Tensor:
    """An operand that may be a number or a size, in that type."""
    return value.cast(dtype) if isinstance(value, Tensor) else scalar(net, value, dtype)


def is_type_recorded(interpreter: Any, raw: trt.ITensor, recorded: torch.Tensor) -> bool:
    """Whether the tensor should have PyTorch's type. Not if a quantizer or autocast chose it."""
    if raw.dtype not in FROM_TRT or engine_dtype(recorded.dtype) not in HELD:
        return False
    autocast = getattr(interpreter.compilation_settings, "enable_autocast", False)
    chosen = autocast or weakly_typed_in(interpreter.compilation_settings)
    return not (chosen and recorded.is_floating_point() and FROM_TRT[raw.dtype].is_floating_point)

"""Keeps the GPU busy in the linear layers of a decoder's step, which have only a few rows.

Such a layer takes as long as its weights take to read, and TensorRT-RTX shares that reading among
the thread blocks by the columns of the result. So a kernel needs many columns to be fast.
"""

from __future__ import annotations

import math
from typing import Any
from weakref import WeakKeyDictionary

import tensorrt as trt
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import Node

from trt_patches import upstream
from trt_patches.conversion.attention import summed_in_float32
from trt_patches.conversion.inspection import layer_ranks
from trt_patches.conversion.joining import joinable, leaves_the_engine
from trt_patches.conversion.register import current_net
from trt_patches.fx.families import RESHAPES
from trt_patches.fx.nodes import (
    constant_of,
    is_dynamic,
    known_equal,
    packet_of,
    tensors_of,
    value_of,
)
from trt_patches.network import HALVES, Tensor, as_tensor, constant, wrap
from trt_patches.patching import compilation
from trt_patches.patching.case import Case, Compile
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Convert, adapt
from trt_patches.pipeline.timed import unless_rtx_1_6_on_hopper
from trt_patches.upstream import interpreter
from trt_patches.upstream.pytorch import real_tensors
from trt_patches.upstream.registry import converts_by_the_user

PATCH = Patch(
    fault="With TensorRT-RTX on Hopper, a decoder's step leaves much of the GPU idle in the last "
    "linear layer of each block, and in the one that computes the values for the cache.",
    fix="Computes the former in four parts side by side, [each rounded by "
    "itself](options.md#sums-in-half-precision), and lets TensorRT join the latter with the layers "
    "for the queries and keys.",
)

aten = torch.ops.aten
_MOST_ROWS = 16
_PARTS = 4  # with more, their sum takes a kernel of its own
_RUN = 8  # terms, which one instruction loads
_MOST_COLUMNS = 8192
# For several rows TensorRT splits a sum itself, and that is faster unless the sum is very long.
_LEAST_TERMS_OF_ONE_ROW, _LEAST_TERMS = 2048, 8192
_LARGEST_SAFE_INPUT = 256  # up to which no part may overflow
_MOST_IMBALANCE = 4  # norms of a row, which is nine standard deviations for independent weights

# By interpreter and by addition, the terms that come from split layers, still in float32.
_unrounded: WeakKeyDictionary[Any, dict[Node, dict[Node, trt.ITensor]]] = WeakKeyDictionary()


def _has_rows(node: Node, most: int) -> bool:
    """Whether it is a linear layer in half precision, with static sizes and so few rows."""
    if node.target is not aten.linear.default or value_of(node).dtype not in HALVES:
        return False
    shape = value_of(node).shape
    is_computed = node.all_input_nodes[0].op != "get_attr"
    return is_computed and not is_dynamic(shape) and 0 < math.prod(shape[:-1]) <= most


def _is_kept_apart(node: Node) -> bool:
    """TensorRT joins the layers that read the same row, but not one whose result is an output."""
    return _has_rows(node, 1) and leaves_the_engine(node) and len(joinable(node)) > 1


def _negated_twice(convert: Convert, node: Node, args: Any, kwargs: Any) -> trt.ITensor:
    compilation.note(__name__)
    return wrap(current_net("joined"), convert(args)).unary("NEG").unary("NEG").raw


def _after_reshapes(node: Node) -> Node:
    is_only_reshaped = [packet_of(user) in RESHAPES for user in node.users] == [True]
    return _after_reshapes(next(iter(node.users))) if is_only_reshaped else node


def _gets_a_residual(term: Node) -> bool:
    """Whether its only reader adds another tensor of its shape and type."""
    if [user.target for user in term.users] != [aten.add.Tensor]:
        return False
    [addition], own = term.users, value_of(term)
    terms = [x for x in tensors_of(addition.all_input_nodes) if known_equal(x.shape, own.shape)]
    is_plain = not addition.kwargs and [x.dtype for x in terms] == [own.dtype] * 2
    return is_plain and not converts_by_the_user(addition)


def _may_round_parts(dtype: torch.dtype) -> bool:
    """PyTorch's own setting says whether a product's partial sums may be in half precision."""
    name = "fp16" if dtype == torch.float16 else "bf16"
    return bool(getattr(torch.backends.cuda.matmul, f"allow_{name}_reduced_precision_reduction"))


def _is_long(node: Node) -> bool:
    """Before a residual, the rounding of the parts takes the place of the rounding of their sum."""
    if not (_has_rows(node, _MOST_ROWS) and _gets_a_residual(_after_reshapes(node))):
        return False
    if joinable(node) != [node]:
        return False
    columns, terms = (weight := value_of(node.args[1])).shape
    least = _LEAST_TERMS_OF_ONE_ROW if _has_rows(node, 1) else _LEAST_TERMS
    is_long = terms >= max(least, 2 * columns) and columns <= _MOST_COLUMNS
    may_split = is_long and not terms % (_PARTS * _RUN) and _may_round_parts(weight.dtype)
    return may_split and _has_small_parts(constant_of(node.all_input_nodes[1]))


def _has_small_parts(weight: torch.Tensor) -> bool:
    """Large weights could make a part overflow. Parts that cancel would lose the sum's digits."""
    with real_tensors(), torch.no_grad():
        runs, axes = weight.unflatten(1, (-1, _PARTS, _RUN)), (1, 3)
        bounds = torch.linalg.vector_norm(runs, 1, axes, dtype=torch.float32)
        sums = runs.sum(axes, dtype=torch.float32)
        norms = torch.linalg.vector_norm(weight, 2, 1, keepdim=True, dtype=torch.float32)
        is_balanced = (sums - sums.mean(1, keepdim=True)).abs() <= _MOST_IMBALANCE * norms
        fits = bounds <= torch.finfo(weight.dtype).max / _LARGEST_SAFE_INPUT
        return bool((is_balanced & fits).all())


def _dealt_out(matrix: Tensor) -> Tensor:
    """Turns [rows, terms] into [parts, rows, terms], dealing short runs of terms to each in turn.

    Were the parts contiguous, they could be far larger than their sum, and overflow or lose digits.
    """
    runs = matrix.unflatten(1, matrix.shape[1] // (_PARTS * _RUN), _PARTS, _RUN)
    return runs.permute([2, 0, 1, 3]).flatten(2)


def _in_parts(convert: Convert, node: Node, args: Any, kwargs: Any) -> trt.ITensor:
    """The builder folds the steps on the weights."""
    compilation.note(__name__)
    x = wrap(net := current_net("parts"), args[0])
    weight, *biases = (constant(net, given) for given in args[1:] if given is not None)
    rows = _dealt_out(x.flatten(0, x.rank - 1))
    products = summed_in_float32(rows, _dealt_out(weight).permute([0, 2, 1]))
    total = products.cast(torch.float32).sum(0).reshape(value_of(node).shape)
    for bias in biases:
        total = total + bias.cast(torch.float32).with_rank(total.rank)
    term = _after_reshapes(node)
    [addition] = term.users
    _unrounded.setdefault(interpreter.current(), {}).setdefault(addition, {})[term] = total.raw
    return total.cast(x.dtype).raw


def _adds_to_parts(node: Node) -> bool:
    return node in _unrounded.get(interpreter.current(), {})


def _rounded_once(convert: Convert, node: Node, args: Any, kwargs: Any) -> trt.ITensor:
    net, total = current_net("residual"), value_of(node)
    unrounded = _unrounded[interpreter.current()].pop(node)
    first, second = (
        as_tensor(net, unrounded.get(term, given)).reshape(total.shape).cast(torch.float32)
        for term, given in zip(node.all_input_nodes, args, strict=True)
    )
    return (first + second).cast(total.dtype).raw


not_needed = unless_rtx_1_6_on_hopper


def install(edits: Edits) -> None:
    upstream.hook("registry")
    adapt(edits, _is_kept_apart, _negated_twice)
    adapt(edits, _is_long, _in_parts)
    adapt(edits, _adds_to_parts, _rounded_once)


class _Narrowing(nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x[:, : self.out_features] + F.linear(x, self.weight, self.bias)


def _is_split(case: Case, compile: Compile) -> str | None:
    return None if layer_ranks(case, compile, trt.LayerType.REDUCE) else "it is one product"


def cases() -> list[Case]:
    model, samples = _Narrowing(2048, 256).half(), [(torch.randn(1, 2048).half(),)]
    inspect = None if not_needed() else _is_split
    return [Case("a long layer for one row", model, samples, inspect=inspect)]

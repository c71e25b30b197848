"""The models. Eager PyTorch gives the right answer for each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.export import Dim


@dataclass(frozen=True)
class Case:
    name: str
    patch: str
    model: Callable[..., Any]
    samples: Sequence[tuple[Tensor, ...]]  # compiled with the first
    dynamic: tuple[Any, ...] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    frontend: str = "export"  # or "torch.compile" or "torchscript"
    may_fall_back: bool = False


class Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


class _Cache(nn.Module):
    keys: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("keys", torch.zeros(8, 4))

    def forward(self, position: Tensor, key: Tensor) -> Tensor:
        self.keys[position] = key
        return self.keys.sum(0)


def _assign_columns(x: Tensor, columns: Tensor, values: Tensor) -> Tensor:
    y = x.clone()
    y[:, columns] = values
    return y


def _assign_masked(x: Tensor) -> Tensor:
    y = x * 2
    y[x > 0] = 0.5
    return y


def _interleave(x: Tensor) -> Tensor:
    y = torch.empty_like(x)
    y[:, ::2], y[:, 1::2] = -x[:, 1::2], x[:, ::2]
    return y


def _write_input(cache: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    cache[rows] = values
    return cache.sum(0)


def _view_after_write(x: Tensor) -> Tensor:
    y = x * 2
    y[0] += 1
    return y[:, :]


def _fill_tail(x: Tensor) -> Tensor:
    y = x * 2
    y[1:] = 1
    return y


def _rotary(x: Tensor) -> Tensor:
    rates = 100.0 ** -(torch.arange(4, device=x.device) / 4)
    return x * torch.outer(torch.arange(x.shape[0], device=x.device).float(), rates).cos()


def _twice(x: Tensor) -> tuple[Tensor, ...]:
    y = x.relu()
    return y, y.clone(), x.clone()


def _steps(x: Tensor) -> Tensor:
    return torch.arange(x.shape[0], dtype=torch.float16, device=x.device) * 2


def _infer_heads(ids: Tensor, x: Tensor) -> Tensor:
    query, key = (x.view(*ids.shape, heads, 32).transpose(1, 2) for heads in (-1, 4))
    return F.scaled_dot_product_attention(query, key, key, is_causal=True)


def _counted(count: Tensor, x: Tensor) -> Tensor:
    return torch.repeat_interleave(count)[:, None] + x * 2


def cases() -> list[Case]:
    torch.manual_seed(0)
    rand, tensor = torch.randn, torch.tensor
    rows = [(rand(n, 4),) for n in (6, 3, 40)]
    length = ({0: Dim("length", min=2, max=4096)},)
    grids = [(rand(*sizes, 4),) for sizes in ((2, 7), (5, 3))]
    both = ({0: Dim("batch", min=2, max=8), 1: Dim("length", min=2, max=16)},)
    padding = (torch.arange(16) < tensor([[16], [9]]))[:, None, None]
    half = {"enable_autocast": True, "autocast_low_precision_type": torch.float16}
    return [
        Case(
            "cumsum of large integers", "cumsum", lambda x: x.cumsum(0), [(tensor([2**40, 1, 1]),)]
        ),
        Case(
            "cumsum to a narrower dtype",
            "cumsum",
            lambda x: x.cumsum(0, dtype=torch.float16)[1:],
            [(tensor([1000.2, -1000.0]),)],
        ),
        Case("cumsum of a scalar", "cumsum", lambda x: x.sum().cumsum(0), rows[:1]),
        Case(
            "layer norm's mean and rstd",
            "layer_norm",
            lambda x: torch.native_layer_norm(x, [4], None, None, 1e-5),
            rows[:1],
        ),
        Case(
            "group norm's mean and rstd",
            "group_norm",
            lambda x: torch.native_group_norm(x, None, None, 2, 4, 3, 2, 1e-5),
            [(rand(2, 4, 3),)],
        ),
        Case(
            "RMS norm in fp16",
            "rms_norm",
            lambda x: F.rms_norm(x, [64]),
            [((rand(2, 64) * scale).half(),) for scale in (3000, 0.002)],
        ),
        Case(
            "x[:, i] = row", "index_put", _assign_columns, [(rand(2, 4), tensor([0, 1]), rand(2))]
        ),
        Case("x[mask] = number", "index_put", _assign_masked, rows, length),
        Case(
            "index_add with repeats",
            "index_put",
            lambda x, i, v: x.index_add(0, i, v),
            [(rand(5, 4), tensor([0, 3, 0]), rand(3, 4))],
        ),
        Case(
            "x[i, j], negative j",
            "index",
            lambda x, i, j: x[i, j],
            [(rand(3, 4), tensor([1, 2]), tensor([-1, 0]))],
        ),
        Case("x[:, ::2] = y, dynamic", "scatter", _interleave, rows, length),
        Case(
            "masked_fill of large integers",
            "where",
            lambda x: x.masked_fill(x < 0, 2**62),
            [(tensor([2**40, -1, 1]),)],
        ),
        Case("x[:, -1:], dynamic", "slice", lambda x: x[:, -1:] * 2, grids, both),
        Case(
            "expand of a run-time 1",
            "expand",
            lambda x, y: x[::2].expand(y[::3].shape[0], 4) * 2,
            [(rand(n, 4), rand(9)) for n in (6, 2)],
            ({0: Dim.DYNAMIC},) * 2,
        ),
        Case(
            "repeat, dynamic count", "repeat", lambda x: x.repeat(2, 1, x.shape[0], 3), grids, both
        ),
        Case(
            "arange in fp16, dynamic", "arange", _steps, rows, ({0: Dim("length", min=2, max=64)},)
        ),
        Case(
            "arange with a step, dynamic",
            "arange",
            lambda x: torch.arange(0, x.shape[0], 4, device=x.device),
            rows[::2],
            ({0: Dim("length", min=5, max=64)},),
        ),
        Case("gather, dynamic", "gather", lambda x: x.gather(1, (x > 0).long()) * 2, rows, length),
        Case(
            "cat with an empty tensor",
            "cat",
            lambda x: torch.cat([x.new_empty(0), x * 2], 1),
            rows,
            length,
        ),
        Case("sort along the default axis", "sort", lambda x: x.sort().values, rows[:1]),
        Case(
            "arithmetic on an empty slice",
            "empty_operands",
            lambda x: torch.cat([x[4:2] + 1, x * 2]),
            rows[:1],
        ),
        Case("outputs that are clones", "partition_edges", _twice, rows[:1]),
        Case(
            "a size that leaves the engine",
            "partition_edges",
            _steps,
            rows,
            ({0: Dim("length", min=2, max=64)},),
            {"torch_executed_ops": {torch.ops.aten.arange.start_step}},
            may_fall_back=True,
        ),
        Case(
            "a clone between fall-backs",
            "partition_edges",
            lambda x: (x.sin().clone(memory_format=torch.contiguous_format).sin(), x * 2),
            rows,
            length,
            {"torch_executed_ops": {torch.ops.aten.sin.default}},
            may_fall_back=True,
        ),
        Case("a scalar output", "partition_edges", lambda x: x.sum() + 1, rows[:1]),
        Case(
            "rows picked by the data",
            "data_dependent",
            lambda x: x[torch.where(x[:, 0] > 0)[0]] * 2,
            [rows[0], (-rows[0][0],)],
            may_fall_back=True,
        ),
        Case(
            "a count taken from the data",
            "data_dependent",
            _counted,
            [(tensor([n]), rand(4)) for n in (3, 100_000)],
            may_fall_back=True,
        ),
        Case(
            "write to an input",
            "write_back",
            _write_input,
            [(rand(8, 4), tensor([5, 1]), rand(2, 4))],
        ),
        Case(
            "write to a clone",
            "write_back",
            lambda x: x.clone().add_(1) * x,
            rows[:1],
            frontend="torch.compile",
        ),
        Case(
            "write to a buffer", "write_back", _Cache(), [(tensor([i]), rand(1, 4)) for i in (0, 3)]
        ),
        Case("y[:, :] after a write", "alias", _view_after_write, rows[:1]),
        Case(
            "y[1:] = 1, at the least size",
            "size_ranges",
            _fill_tail,
            [rows[0], (rand(2, 4),)],
            length,
        ),
        Case(
            "rotary angles under autocast",
            "mixed_precision",
            _rotary,
            [rows[0], (rand(4096, 4),)],
            length,
            half,
        ),
        Case(
            "layer norm under autocast",
            "mixed_precision",
            nn.LayerNorm(4),
            [(rand(6, 4) * 1e5,)],
            options=half,
        ),
        Case(
            "attention with a padding mask",
            "attention_mask",
            lambda q, mask: F.scaled_dot_product_attention(q, q, q, mask),
            [(rand(2, 4, 16, 32), padding)],
            frontend="torch.compile",
        ),
        Case(
            "masked attention, dynamic",
            "attention_sizes",
            lambda q, mask: F.scaled_dot_product_attention(q, q, q, mask),
            [(rand(n, 4, 16, 32), padding.repeat(2, 1, 16, 1)[:n]) for n in (2, 3)],
            ({0: Dim("batch", min=2, max=8)},) * 2,
            {"attn_bias_is_causal": False},
            may_fall_back=True,
        ),
        Case(
            "attention over -1 heads",
            "attention_heads",
            _infer_heads,
            [(rand(sizes), rand(*sizes, 128).half()) for sizes in ((2, 7), (5, 3))],
            both * 2,
        ),
        Case(
            "a traced module",
            "torchscript",
            lambda x: x.relu() + 1,
            rows[:1],
            frontend="torchscript",
        ),
        Case(
            "old options",
            "options",
            lambda x: x.relu(),
            rows[:1],
            options={
                "enabled_precisions": {torch.float16},
                "make_refittable": False,
                "refit": False,
            },
        ),
    ]

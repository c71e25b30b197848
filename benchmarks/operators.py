"""Single operators: as they are, with dynamic and odd sizes, and ten times as large."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.export import Dim

from .workload import CONTENDERS, DEVICE, Problem, Workload

F16, F32 = torch.float16, torch.float32
Shape = tuple[int, ...]


def _random(shape: Shape, dtype: torch.dtype) -> Tensor:
    if dtype.is_floating_point:
        return torch.randn(shape, dtype=dtype, device=DEVICE)
    return torch.randint(100, shape, dtype=dtype, device=DEVICE)


def _up_to_double(name: str, size: int) -> Dim:
    return Dim(name, min=2, max=2 * size)


def _cumsum(dtype: torch.dtype, axis: int, shape: Shape, dynamic: bool) -> Problem:
    dims = {i: _up_to_double(f"size{i}", size) for i, size in enumerate(shape) if size > 1}
    return Problem(lambda x: x.cumsum(axis), (_random(shape, dtype),), (dims,) if dynamic else None)


def _layer_norm(shape: Shape, dynamic: bool) -> Problem:
    model = torch.nn.LayerNorm(shape[1], dtype=F16)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    dims = ({0: _up_to_double("rows", shape[0])},)
    return Problem(model, (_random(shape, F16),), dims if dynamic else None)


def _index_put(dtype: torch.dtype, axis: int, share: float, shape: Shape, dynamic: bool) -> Problem:
    def model(x: Tensor, index: Tensor, values: Tensor) -> Tensor:
        y = x.clone()
        key: list[slice | Tensor] = [slice(None)] * axis
        y[(*key, index)] = values
        return y

    count = round(shape[axis] * share)
    index = torch.randperm(shape[axis], device=DEVICE)[:count].clone()
    values = _random((*shape[:axis], count, *shape[axis + 1 :]), dtype)
    written = _up_to_double("count", count)
    dims = ({axis: _up_to_double("size", shape[axis])}, {0: written}, {axis: written})
    return Problem(model, (_random(shape, dtype), index, values), dims if dynamic else None)


def video_rotary(video: Tensor) -> list[Tensor]:
    """Cosines and sines over frame, row and column, for the first of two shards."""
    grid = (2 * video.shape[2], video.shape[3] // 2, video.shape[4] // 2)
    steps = torch.arange(512, dtype=F32, device=video.device)
    parts = []
    for axis, bands in enumerate((22, 21, 21)):
        rates = 10000.0 ** -(torch.arange(bands, dtype=F32, device=video.device) / bands)
        table = torch.outer(steps[: grid[axis]] / (1.25 if axis == 0 else 1), rates)
        layout = [-1 if i == axis else 1 for i in range(3)]
        parts.append(table.view(*layout, bands).expand(*grid, bands))
    angle = torch.cat(parts * 2, -1).flatten(0, 2)
    return [table.view(2, angle.shape[0] // 2, -1)[0] for table in (angle.cos(), angle.sin())]


def _rotary(shape: Shape, dynamic: bool) -> Problem:
    video = _random((1, 2, *shape), torch.bfloat16)
    dims = ({2: _up_to_double("frames", shape[0])},)
    return Problem(video_rotary, (video,), dims, atol=1e-4)  # static, it would be a constant


# The name, its maker, and its shape: as it is, with odd sizes, and ten times as large.
_OPERATORS: list[tuple[str, Callable[[Shape, bool], Problem], Shape, Shape | None, Shape]] = [
    ("cumsum int64 {}, last axis", partial(_cumsum, torch.int64, 1), (8, 512), (7, 509), (80, 512)),
    ("cumsum fp32 {}, last axis", partial(_cumsum, F32, 1), (64, 32000), (64, 32003), (64, 320000)),
    ("cumsum fp32 {}, last axis", partial(_cumsum, F32, 1), (1, 131072), (1, 128257), (1, 1310720)),
    (
        "cumsum fp32 {}, last axis",
        partial(_cumsum, F32, 1),
        (8192, 4096),
        (8191, 4093),
        (81920, 4096),
    ),
    (
        "cumsum fp32 {}, first axis",
        partial(_cumsum, F32, 0),
        (4096, 8192),
        (4093, 8191),
        (40960, 8192),
    ),
    ("layer norm fp16 {}", _layer_norm, (16384, 4096), (16381, 4096), (163840, 4096)),
    ("layer norm fp16 {}", _layer_norm, (65536, 768), (65521, 768), (655360, 768)),
    (
        "index_put fp32 {}, axis 1",
        partial(_index_put, F32, 1, 4600 / 5740),
        (1, 5740, 64),
        (1, 5741, 64),
        (1, 57400, 64),
    ),
    (
        "index_put fp16 {}, rows",
        partial(_index_put, F16, 0, 1 / 2),
        (65536, 1024),
        (65521, 1024),
        (655360, 1024),
    ),
    (
        "index_put fp16 {}, axis 2",
        partial(_index_put, F16, 2, 1 / 8),
        (8, 8, 4096, 128),
        (8, 8, 4093, 128),
        (8, 8, 40960, 128),
    ),
    ("video rotary table {}, dynamic", _rotary, (8, 88, 160), None, (80, 88, 160)),
]


def workloads() -> Iterator[Workload]:
    for pattern, make, shape, odd, large in _OPERATORS:
        name, odd_name, large_name = (
            pattern.format("x".join(map(str, s or ()))) for s in (shape, odd, large)
        )
        contenders = CONTENDERS[1:] if make is _rotary else CONTENDERS  # it only reads the shape
        yield Workload(name, "ops", partial(make, shape, False), contenders)
        if odd:
            since = "2.15" if "cumsum" in name else "2.11"
            yield Workload(
                f"{odd_name}, static", "dynamic", partial(make, odd, False), ("patched",)
            )
            yield Workload(
                f"{odd_name}, dynamic",
                "dynamic",
                partial(make, odd, True),
                ("stock", "patched"),
                since,
            )
        yield Workload(name, "scale", partial(make, shape, False), ("patched",))
        yield Workload(large_name, "scale", partial(make, large, False), ("patched",))

"""What stock also converts, over a grid of shapes: no patch may lose time or memory to it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.export import Dim

from .workload import DEVICE, Problem, Workload

SHAPES = ((64, 256), (4096, 256), (64, 32768), (4096, 4096))


def _attend(x: Tensor, rows: Tensor) -> Tensor:
    cache = x.view(x.shape[0], 2, -1, 64)
    repeated = cache.repeat_interleave(4, 1)
    return F.scaled_dot_product_attention(cache[:, :, :1].repeat(1, 4, 1, 1), repeated, repeated)


# Of a matrix, and of its row numbers in any order.
OPERATORS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "adaptive pooling": lambda x, rows: F.adaptive_avg_pool1d(x[:, None], 16),
    "argmax": lambda x, rows: x.argmax(1),
    "cumsum": lambda x, rows: x.cumsum(1),
    "embedding_bag": lambda x, rows: F.embedding_bag(rows[:, None].expand(-1, 4), x),
    "gather": lambda x, rows: x.gather(0, rows[:, None].expand_as(x)),
    "group norm": lambda x, rows: F.group_norm(x.unflatten(1, (32, -1)), 4),
    "grouped attention": _attend,
    "index": lambda x, rows: x[rows],
    "index_add": lambda x, rows: x.index_add(0, rows, x),
    "index_put": lambda x, rows: x.index_put((rows,), x * 2),
    "integer remainder": lambda x, rows: (x > 0) * rows[:, None] % 7,
    "interpolate": lambda x, rows: F.interpolate(x[:, None], scale_factor=2, mode="linear"),
    "layer norm": lambda x, rows: F.layer_norm(x, x.shape[1:]),
    "max": lambda x, rows: x.amax(1),
    "max pooling": lambda x, rows: F.max_pool2d(x.unflatten(1, (4, 8, -1)), 3, 2, 1),
    "repeat": lambda x, rows: x.repeat(1, 2),
    "RMS norm": lambda x, rows: F.rms_norm(x, x.shape[1:]),
    "scatter": lambda x, rows: x.scatter(0, rows[:, None].expand_as(x), x * 2),
    "softplus": lambda x, rows: F.softplus(x),
    "topk": lambda x, rows: x.topk(8).values,
}


def problem(name: str, shape: tuple[int, int], dynamic: bool) -> Problem:
    x = torch.randn(shape, dtype=torch.float16, device=DEVICE)
    rows = {0: Dim.DYNAMIC(max=2 * shape[0])}
    inputs = x, torch.randperm(shape[0], device=DEVICE)
    return Problem(OPERATORS[name], inputs, (rows, rows) if dynamic else None)


def workloads() -> Iterator[Workload]:
    for name in OPERATORS:
        since = "2.15" if name == "cumsum" else "2.11"
        for shape in SHAPES:
            for dynamic in (False, True):
                title = f"{name} fp16 {shape[0]}x{shape[1]}{', dynamic' * dynamic}"
                make = partial(problem, name, shape, dynamic)
                yield Workload(title, "grid", make, ("stock", "patched"), since)

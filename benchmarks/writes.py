"""How compile time grows with the graph: python -m benchmarks.writes

The model writes one row of its input at a time, and then reads all of it. This needs no GPU, since
TensorRT-RTX builds without one.
"""

from __future__ import annotations

import functools
import time

import torch
from torch import Tensor

from trt_patches.check.judge import prepare
from trt_patches.environment import environment, summary
from trt_patches.patching.case import Function
from trt_patches.patching.edits import Edits
from trt_patches.upstream import offline


def _fill(count: int, table: Tensor, row: Tensor) -> Tensor:
    for number in range(count):
        table[number] = row * number
    return table.sum(0)


def _seconds(count: int) -> float:
    import torch_tensorrt

    device, options = ("cuda", {}) if torch.cuda.is_available() else ("cpu", offline.options())
    inputs = [torch.zeros(1000, 8, device=device), torch.ones(8, device=device)]
    start = time.process_time()
    torch_tensorrt.compile(Function(functools.partial(_fill, count)), inputs=inputs, **options)
    return time.process_time() - start


def main() -> None:
    prepare(Edits())
    _seconds(40)  # the first compile also imports a great deal
    few, many = _seconds(100), _seconds(1000)
    print(summary(environment()))
    print(f"100 writes: {few:.1f} s; 1000 writes: {many:.1f} s; ratio: {many / few:.1f}")


if __name__ == "__main__":
    main()

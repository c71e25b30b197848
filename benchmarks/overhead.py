"""What a default call costs beyond its kernels: python -m benchmarks.overhead

The model is a perceptron of three small layers. Its kernels alone are timed as the replay of a
`torch.cuda.CUDAGraph`, which neither checks nor copies anything.
"""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable

import torch
from torch import nn

from trt_patches.environment import environment, summary

from .timing import wall


def _median(call: Callable[[], object]) -> float:
    return statistics.median(wall(call) for _ in range(2000))


@torch.no_grad()
def main() -> None:
    import torch_tensorrt

    layers = nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 16)
    inputs = [*torch.randn(2, 8, 256, device="cuda").half()]
    compiled = torch_tensorrt.compile(
        nn.Sequential(*layers).cuda().half().eval(), inputs=inputs[:1]
    )
    turns, kept = itertools.cycle(inputs), [compiled(inputs[0])]

    def with_other_tensors() -> None:
        kept[0] = compiled(next(turns))

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        compiled(inputs[0])
    calls = {
        "its kernels alone": graph.replay,
        "a call with the same tensors": lambda: compiled(inputs[0]),
        "a call with other tensors": with_other_tensors,
        "a call without a graph": lambda: compiled.forward(inputs[0]),
    }
    print(summary(environment()))
    for name, call in calls.items():
        print(f"{name}: {_median(call):.0f} us")


if __name__ == "__main__":
    main()

"""What a default call costs beyond its kernels: python -m benchmarks.overhead

The models are perceptrons of small layers. Their kernels alone are timed as the replay of a
`torch.cuda.CUDAGraph`, which neither checks nor copies anything.
"""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable, Iterator

import torch
from torch import nn

from trt_patches.environment import environment, summary

from .timing import wall


def _time(call: Callable[[], object]) -> float:
    """The least of several medians counts, since the host's speed drifts."""
    return min(statistics.median(wall(call) for _ in range(200)) for _ in range(10))


def _figures(depth: int) -> Iterator[tuple[str, float]]:
    import torch_tensorrt

    layers = (layer for _ in range(depth) for layer in (nn.Linear(256, 256), nn.ReLU()))
    model = nn.Sequential(*layers).cuda().half().eval()
    x, other = torch.randn(2, 8, 256, device="cuda").half()
    compiled = torch_tensorrt.compile(model, inputs=[x])
    turns, kept = itertools.cycle((x, other)), [compiled(x)]

    def at_new_addresses() -> None:
        kept[0] = compiled(next(turns))

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        compiled(x)
    yield "kernels alone", _time(graph.replay)
    yield "a call", _time(lambda: compiled(x))
    yield "at new addresses", _time(at_new_addresses)
    yield "without a graph", _time(lambda: compiled.forward(x))


@torch.no_grad()
def main() -> None:
    print(summary(environment()))
    for depth in (3, 40):
        print(f"{depth} layers:", ", ".join(f"{n} {took:.0f} us" for n, took in _figures(depth)))


if __name__ == "__main__":
    main()

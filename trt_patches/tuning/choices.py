"""The few changes of options that could make a model faster, the most promising first."""

from __future__ import annotations

import inspect
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from trt_patches import upstream
from trt_patches.diagnose.bisection import extended
from trt_patches.diagnose.samples import Sample
from trt_patches.fx import families
from trt_patches.fx.nodes import tensors_of
from trt_patches.upstream.pytorch import tree_leaves

from .measuring import ATTENTION, CONVOLUTIONS, PRODUCTS, Timing

Options = dict[str, Any]
_OPERATORS = {
    ATTENTION: families.ATTENTION,
    CONVOLUTIONS: families.CONVOLUTIONS,
    PRODUCTS: families.packets("linear addmm mm"),
}
_LEAST_GAIN = 0.03  # of the time, for a build to be worth trying
_LARGE_GAIN = 0.15  # more than static engines usually save
_MOST_STATIC = 4  # sizes, since the engines of each hold the weights once more
_BUILDER = {"optimization_level": 5, "max_aux_streams": 4}


def _gains(kind: str, engine: Timing, eager: Timing) -> list[float]:
    """The part of each sample's wall time that PyTorch's kernels for those layers would save."""
    each = zip(engine.kernels, eager.kernels, engine.wall, strict=True)
    return [
        (ours[kind] - theirs[kind]) / wall if theirs[kind] else 0 for ours, theirs, wall in each
    ]


def favours_pytorch(engine: Timing, eager: Timing) -> bool:
    """Whether some sample would gain more from layers in PyTorch than from a static engine."""
    samples = zip(*(_gains(kind, engine, eager) for kind in _OPERATORS), strict=True)
    return any(sum(max(gain, 0) for gain in gains) >= _LARGE_GAIN for gains in samples)


def builds(options: Options) -> int:
    """How many times a compile with these options builds the model."""
    return 1 + len(options.get("static_shapes") or ())


def static_shapes(
    options: Options, model: Any, inputs: Sample, samples: Sequence[Sample]
) -> Iterator[tuple[str, Options]]:
    """Static engines for the timed sizes, beside the engine for the ranges."""
    specs = tree_leaves((inputs.args, inputs.kwargs))
    has_ranges = any(isinstance(getattr(spec, "shape", None), dict) for spec in specs)
    is_free = "static_shapes" not in options and not options.get("strict")
    if isinstance(model, torch.nn.Module) and has_ranges and is_free:
        bind = inspect.signature(model.forward).bind
        calls = ([*bind(*each.args, **each.kwargs).arguments.values()] for each in samples)
        shapes = [[list(x.shape) for x in tensors_of(call)] for call in calls]
        yield "static engines for these sizes", options | {"static_shapes": shapes[:_MOST_STATIC]}


def placements(options: Options, engine: Timing, eager: Timing) -> Iterator[tuple[str, Options]]:
    """All the kinds of layer at which PyTorch is faster, and then each of those by itself."""
    if options.get("require_full_compilation"):
        return
    gains = {kind: statistics.mean(_gains(kind, engine, eager)) for kind in _OPERATORS}
    kinds = sorted((k for k in gains if gains[k] >= _LEAST_GAIN), key=lambda k: -gains[k])
    # Between products in PyTorch, attention in an engine would need copies of all its operands.
    has_attention = any(kernels[ATTENTION] for kernels in eager.kernels)
    together = [*dict.fromkeys([*kinds, *[ATTENTION] * (PRODUCTS in kinds and has_attention)])]
    for some in dict.fromkeys(map(tuple, [together, *([kind] for kind in kinds)])):
        names = sorted(f"torch.ops.{op.default}" for kind in some for op in _OPERATORS[kind])
        if names:
            least = 1 if CONVOLUTIONS in some else 2  # a lone activation's engine adds the bias too
            placed = extended({"min_block_size": least} | options, "torch_executed_ops", names)
            placed["torch_executed_ops"] = sorted(placed["torch_executed_ops"], key=str)
            yield f"{' and '.join(some)} in PyTorch", placed


def builder_settings(given: Mapping[str, Any]) -> Iterator[tuple[str, Options]]:
    """Those that the user has not set. TensorRT-RTX times no kernels, so it has no levels."""
    for name, value in _BUILDER.items():
        if name not in given and not (upstream.is_rtx() and name == "optimization_level"):
            yield f"{name}={value}", {name: value}

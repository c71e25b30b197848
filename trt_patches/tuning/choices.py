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
from trt_patches.upstream.pytorch import leaves_as_in, tree_flatten, tree_leaves

from .measuring import ATTENTION, CONVOLUTIONS, PRODUCTS, Timing

Options = dict[str, Any]
Shapes = list[list[int]]  # of the tensors in one call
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


def listable(
    options: Options, model: Any, inputs: Sample, samples: Sequence[Sample]
) -> list[Shapes]:
    """Each sample as `static_shapes` lists it, or none if this search cannot set that option."""
    specs = tree_leaves((inputs.args, inputs.kwargs))
    has_ranges = any(isinstance(getattr(spec, "shape", None), dict) for spec in specs)
    is_free = "static_shapes" not in options and not options.get("strict")
    if not (isinstance(model, torch.nn.Module) and has_ranges and is_free):
        return []
    bind = inspect.signature(model.forward).bind
    declared, *calls = (bind(*each.args, **each.kwargs).arguments for each in (inputs, *samples))
    layouts = [tree_flatten(argument)[1] for argument in declared.values()]
    leaves = (leaves_as_in(layouts, [*map(call.get, declared)]) for call in calls)
    return [[list(x.shape) for x in tensors_of(call)] for call in leaves]


def static_shapes(options: Options, shapes: list[Shapes]) -> Iterator[tuple[str, Options]]:
    """Static engines for the timed sizes, beside the engine for the ranges."""
    if shapes and (listing := _listing(options, shapes)) != options:
        yield "static engines for these sizes", listing


def _listing(options: Options, more: Sequence[Shapes | Options]) -> Options:
    """Lists each call once. Those with their own operators come first, and so are not left out."""
    calls: dict[str, Any] = {}
    entries = *options.get("static_shapes", ()), *more
    for entry in sorted(entries, key=lambda entry: not isinstance(entry, dict)):
        calls.setdefault(str(entry["shapes"] if isinstance(entry, dict) else entry), entry)
    return options | {"static_shapes": [*calls.values()][:_MOST_STATIC]}


def _promising(gains: Mapping[str, list[float]], eager: Timing) -> list[tuple[str, ...]]:
    """All the kinds of layer at which PyTorch is faster, and then each of those by itself."""
    means = {kind: statistics.mean(each) for kind, each in gains.items()}
    kinds = sorted((k for k in means if means[k] >= _LEAST_GAIN), key=lambda k: -means[k])
    # Between products in PyTorch, attention in an engine would need copies of all its operands.
    has_attention = any(kernels[ATTENTION] for kernels in eager.kernels)
    together = tuple(dict.fromkeys([*kinds, *[ATTENTION] * (PRODUCTS in kinds and has_attention)]))
    return [group for group in dict.fromkeys([together, *((kind,) for kind in kinds)]) if group]


def placements(
    options: Options, engine: Timing, eager: Timing, shapes: list[Shapes]
) -> Iterator[list[tuple[str, Options]]]:
    """For each promising group of layers, the options that leave it to PyTorch.

    Each break between engines has its cost, so a sample that would gain little keeps its layers in
    a static engine. The next in that list does without, in case such engines cannot be built.
    """
    if options.get("require_full_compilation"):
        return
    gains = {kind: _gains(kind, engine, eager) for kind in _OPERATORS}
    for some in _promising(gains, eager):
        names = [f"torch.ops.{op.default}" for kind in some for op in _OPERATORS[kind]]
        least = 1 if CONVOLUTIONS in some else 2  # a lone activation's engine adds the bias too
        placed = {"min_block_size": least} | options | _in_pytorch(options, names)
        label = f"{' and '.join(some)} in PyTorch"
        totals = map(sum, zip(*(gains[kind] for kind in some), strict=True))
        spared = [call for call, gain in zip(shapes, totals, strict=False) if gain < _LEAST_GAIN]
        alternatives = [(label, placed)]
        if 0 < len(spared) < len(shapes):
            del spared[_MOST_STATIC:]
            listing = _listing(placed, [{"shapes": s} | _in_pytorch(options, ()) for s in spared])
            alternatives.insert(0, (f"{label} except at {' and '.join(map(str, spared))}", listing))
        yield alternatives


def _in_pytorch(options: Options, names: Sequence[str]) -> Options:
    """The operators that the options leave to PyTorch, and those."""
    name = "torch_executed_ops"
    return {name: sorted(extended(options, name, names)[name], key=str)}


def builder_settings(given: Mapping[str, Any]) -> Iterator[tuple[str, Options]]:
    """Those that the user has not set. TensorRT-RTX times no kernels, so it has no levels."""
    for name, value in _BUILDER.items():
        if name not in given and not (upstream.is_rtx() and name == "optimization_level"):
            yield f"{name}={value}", {name: value}

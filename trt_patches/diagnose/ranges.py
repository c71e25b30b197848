"""Samples over the ranges of a model's inputs, from an exported program or from `Input` specs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from trt_patches import upstream
from trt_patches.errors import one_line
from trt_patches.fx.marks import SPANS
from trt_patches.fx.nodes import is_dynamic, tensors_of
from trt_patches.reference.data import Data, example_in
from trt_patches.reference.indices import Guard
from trt_patches.reference.sizes import Sizes, nearest_allowed, other_sizes, spans_of, usual_sizes
from trt_patches.upstream.pytorch import expression_of, tree_flatten, tree_leaves, tree_unflatten

from .samples import Sample
from .snapshot import Snapshot, preserved


@dataclass(frozen=True)
class Sized:
    label: str  # such as "largest"
    sample: Sample
    refusal: str | None = None  # why eager PyTorch takes no inputs of that size


def has_specs(sample: Sample) -> bool:
    leaves = tree_leaves((sample.args, sample.kwargs))
    return any(type(leaf).__module__.startswith("torch_tensorrt") for leaf in leaves)


def exported(caller: str, model: Any, sample: Sample) -> ExportedProgram:
    """A module is exported as `torch_tensorrt.compile` would, over the ranges of its specs."""
    if isinstance(model, ExportedProgram):
        return model
    if not isinstance(model, torch.nn.Module):
        kind = type(model).__name__
        raise TypeError(f"{caller} takes a module or a result of torch.export.export, not {kind}")
    trace = upstream.hook("tracer").trace
    program: ExportedProgram = trace(model, arg_inputs=sample.args, kwarg_inputs=sample.kwargs)
    return program


def over_ranges(
    source: Any, eager: Callable[..., Any], sample: Sample, ends: bool = True
) -> list[Sized]:
    """The usual size if `sample` has specs, and with `ends` the smallest, an odd and the largest.

    `source` knows the ranges: it is an exported program, or a module compiled from one.
    """
    inputs = _Inputs(source, sample)
    usual = usual_sizes(inputs.data.recorded, inputs.data.examples)
    for symbol, (_, size, _) in inputs.declared.items():
        usual[symbol] = size
    wanted = {"usual": usual} if has_specs(sample) else {}
    if ends:
        limits = {symbol: (low, high) for symbol, (low, _, high) in inputs.declared.items()}
        wanted |= other_sizes(inputs.data.recorded, usual, inputs.spans, limits)
    with preserved(eager, None):
        state = Snapshot(eager, None)
        found = [
            _first_valid(name, inputs.near(at, usual), eager, state) for name, at in wanted.items()
        ]
    if "usual" in wanted and found[0].refusal:
        raise ValueError(
            f"the model takes none of the data that was made up for its `Input` specs, so pass "
            f"examples. It raised {found[0].refusal}"
        )
    return found


class _Inputs:
    def __init__(self, source: Any, sample: Sample) -> None:
        if isinstance(source, ExportedProgram):
            module, self.spans = source.module(), spans_of(source.range_constraints)
        elif isinstance(source, GraphModule) or SPANS in getattr(source, "meta", ()):
            module = next(part for part in source.modules() if isinstance(part, GraphModule))
            self.spans = source.meta.get(SPANS, {})
        else:
            raise ValueError(
                "this compiled module does not know its sizes: pass `Input` ranges as the samples"
            )
        nodes = module.graph.find_nodes(op="placeholder")
        bound = inspect.signature(module.forward).bind(*sample.args, **sample.kwargs)
        self._leaves, self._layout = tree_flatten(dict(bound.arguments))
        self._positional = len(sample.args)
        if len(nodes) != len(self._leaves):
            raise ValueError(
                f"the model takes {len(nodes)} inputs, but the sample has {len(self._leaves)}"
            )
        tensors = tensors_of(self._leaves) or tensors_of(nodes)
        device = next((t.device for t in tensors if t.is_cuda), torch.device("cpu"))
        self.data = Data(nodes, list(map(example_in, self._leaves)), device)
        self.declared = {
            expression_of(size): span
            for value, leaf in zip(self.data.recorded, self._leaves, strict=True)
            if isinstance(shapes := getattr(leaf, "shape", None), dict)
            for size, *span in zip(
                getattr(value, "shape", [value]),
                *(shapes[f"{end}_shape"] for end in ("min", "opt", "max")),
                strict=True,
            )
            if is_dynamic(size) and expression_of(size).is_Symbol
        }

    def near(self, sizes: Sizes, usual: Sizes) -> Iterator[tuple[Sample, bool]]:
        """Samples to try in turn, each with whether its integers are the user's own."""
        allowed = nearest_allowed(self.data.recorded, sizes, usual)
        choices = [sizes] if allowed == sizes else [sizes, allowed]
        for made in (made for at in choices for made in self.data.attempts(at, as_given=True)):
            leaves = [
                new if isinstance(recorded, (torch.Tensor, torch.SymInt)) else old
                for recorded, new, old in zip(self.data.recorded, made, self._leaves, strict=True)
            ]
            named = list(tree_unflatten(leaves, self._layout).items())
            args = tuple(value for _, value in named[: self._positional])
            yield Sample(args, dict(named[self._positional :])), self.data.are_own(made)


def _first_valid(
    label: str, attempts: Iterator[tuple[Sample, bool]], eager: Callable[..., Any], state: Snapshot
) -> Sized:
    refused = []
    for sample, trusted in attempts:
        inputs = sample.copy()
        try:
            with Guard(trusted):
                eager(*inputs.args, **inputs.kwargs)
            return Sized(label, sample)
        except Exception as error:
            refused.append(Sized(label, sample, one_line(error)))
        finally:
            state.restore()
    return refused[0]

"""Under torch.compile, leaves a graph to PyTorch if the caller asks for an input's gradient.

Weights ask for theirs by default, so they alone do not show that anybody will call `backward`.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any

import torch

from trt_patches.errors import warn
from trt_patches.fx.aliases import example_of
from trt_patches.fx.nodes import tensors_of
from trt_patches.patching import compilation
from trt_patches.patching.case import Case, Compile, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Arguments, Proceed, enter

PATCH = Patch(
    fault="No gradient passes through an engine. Under torch.compile, that of an input with "
    "`requires_grad`, as in guidance or a saliency map, is missing or silently incomplete.",
    fix="Runs a graph in PyTorch if its results would carry such a gradient.",
)


def _lead_to_an_input(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether their history has a leaf that requires a gradient and is no weight."""
    pending: list[Any] = [x.grad_fn or x for x in tensors if x.requires_grad]
    seen = set()
    while pending:
        step = pending.pop()
        if isinstance(leaf := getattr(step, "variable", step), torch.Tensor):
            if not isinstance(leaf, torch.nn.Parameter):
                return True
        elif step is not None and step not in seen:
            seen.add(step)
            pending += [earlier for earlier, _ in step.next_functions]
    return False


def _backend(proceed: Proceed, call: Arguments) -> Any:
    results = call["gm"].graph.output_node().all_input_nodes
    examples = tensors_of([example_of(node) for node in results])
    if any(x.requires_grad for x in examples) and _lead_to_an_input(
        tensors_of(call["sample_inputs"])
    ):
        compilation.note(__name__)
        warn("an input requires a gradient, which no engine gives, so this graph runs in PyTorch")
        return call["gm"]
    return proceed(call)


def install(edits: Edits) -> None:
    enter(edits, ["backend"], _backend)


def _has_its_gradient(case: Case, compile: Compile) -> str | None:
    x = case.samples[0][0].clone().requires_grad_()
    with torch.enable_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        step = compile(case)(x).grad_fn
    return None if step and step.name() == "SinBackward0" else "the result has no gradient"


def cases() -> list[Case]:
    return [
        Case(
            "the gradient of an input",
            torch.sin,
            rows()[:1],
            frontend="torch.compile",
            may_fall_back=True,
            inspect=_has_its_gradient,
        )
    ]

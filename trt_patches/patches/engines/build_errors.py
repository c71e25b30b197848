"""Makes a failed engine build say what TensorRT said, and of which nodes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorrt as trt
import torch

from trt_patches.errors import ConversionError, one_line
from trt_patches.fx.nodes import describe
from trt_patches.mending.search import named_in
from trt_patches.patching.case import Case, Compile, length, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import around, observe
from trt_patches.upstream import interpreter
from trt_patches.upstream.registry import override_converter

PATCH = Patch(
    fault="A failed build raises an error that names no node.",
    fix="Names the nodes, their shapes and TensorRT's own message.",
    symptoms=("build_serialized_network returned None",),
)

_MOST_NODES = 5


def _explain(graph: Any, errors: list[str]) -> ConversionError:
    said = " ".join(dict.fromkeys(errors))
    calls = [node for node in graph.nodes if node.op == "call_function"]
    named = named_in(said, calls)
    nodes = "".join(f"\n  {describe(node)}" for node in (named or calls)[:_MOST_NODES])
    which = "It names" if named else f"The engine has {len(calls)} nodes, starting with"
    return ConversionError(f"TensorRT could not build the engine: {said}\n{which}:{nodes}")


def _run(inner: Callable[..., Any], owner: Any, *args: Any, **kwargs: Any) -> Any:
    with interpreter.logged_errors(any_thread=True) as errors:
        try:
            return inner(owner, *args, **kwargs)
        except ConversionError:
            raise
        except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
            if not errors:
                raise
            raise _explain(owner.module.graph, errors) from error


def install(edits: Edits) -> None:
    observe(edits)
    around(edits, "build_engine", _run)


def _refused(ctx: Any, target: Any, args: Any, kwargs: Any, name: str) -> Any:
    """A converter with a false assertion, which TensorRT notices only once it builds."""
    size = ctx.net.add_shape(args[0]).get_output(0)
    never = ctx.net.add_elementwise(size, size, trt.ElementWiseOperation.LESS).get_output(0)
    ctx.net.add_assertion(never, "false").name = f"[{name}]"
    return ctx.net.add_identity(args[0]).get_output(0)


def _names_the_node(case: Case, compile: Compile) -> str | None:
    with Edits() as edits:
        target = torch.ops.aten.lgamma.default
        override_converter(edits, target, _refused, lambda *_: True, lambda node: False)
        try:
            compile(case)
        except Exception as error:
            named = isinstance(error, ConversionError) and f"{target}(float32[" in str(error)
            return None if named else f"the error names no node: {one_line(error)}"
    return "the build did not fail"


def cases() -> list[Case]:
    return [
        Case(
            "a build that fails",
            torch.lgamma,
            rows()[:1],
            length(),
            options={"require_full_compilation": True},
            inspect=_names_the_node,
        )
    ]

"""Makes a failed engine build say what TensorRT said, and of which nodes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from trt_patches import upstream
from trt_patches.errors import ConversionError
from trt_patches.fx.nodes import describe
from trt_patches.patching.edits import Edits
from trt_patches.upstream import interpreter

_MOST_NODES = 5


def _explain(graph: Any, errors: list[str]) -> ConversionError:
    said = " ".join(dict.fromkeys(errors))
    words = set(re.findall(r"(?<=[\[/])\w+", said))  # layers are named after their nodes
    calls = [node for node in graph.nodes if node.op == "call_function"]
    named = [n for n in calls if any(re.fullmatch(rf"{n.name}(_[^\d].*)?", w) for w in words)]
    nodes = "".join(f"\n  {describe(node)}" for node in (named or calls)[:_MOST_NODES])
    which = "It names" if named else f"The engine has {len(calls)} nodes, starting with"
    return ConversionError(f"TensorRT could not build the engine: {said}\n{which}:{nodes}")


@contextmanager
def explained(graph: Any) -> Iterator[None]:
    with interpreter.logged_errors() as errors:
        try:
            yield
        except ConversionError:
            raise
        except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
            if not errors:
                raise
            raise _explain(graph, errors) from error


def _run(inner: Callable[..., Any], owner: Any, *args: Any, **kwargs: Any) -> Any:
    with explained(owner.module.graph):
        return inner(owner, *args, **kwargs)


def install(edits: Edits) -> None:
    interpreter.observe(edits)
    edits.intercept(upstream.hook("interpreter").run, _run)

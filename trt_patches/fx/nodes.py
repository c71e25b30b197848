"""Reads a node's "record": the example value and other metadata that PyTorch stored on it."""

from __future__ import annotations

import itertools
import math
import operator
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from trt_patches.upstream.pytorch import bound, expression_of, hint_of, schema_of, shape_env_of

from .families import BIASED_PRODUCTS, CONVOLUTIONS, VIEWS_AND_CASTS

_BEYOND_ANY_SIZE = 2**62


def value_of(argument: Any) -> Any:
    """The example value of a node, or of the nodes in a list. None where there is no record."""
    return _recorded(argument) if isinstance(argument, Node) else map_arg(argument, _recorded)


def _recorded(node: Node) -> Any:
    if "val" in node.meta:
        return node.meta["val"]
    described = node.meta.get("tensor_meta")
    if described is not None and hasattr(described, "shape"):
        return torch.empty(described.shape, dtype=described.dtype, device="meta")
    return None


def constant_of(node: Node) -> Any:
    """What a `get_attr` node reads."""
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def tensors_of(argument: Any) -> list[torch.Tensor]:
    """Every validator calls this for every node of a graph, for which pytree is too slow."""
    if isinstance(argument, Node):
        return tensors_of(_recorded(argument))
    if isinstance(argument, (tuple, list, dict)):
        parts = argument.values() if isinstance(argument, dict) else argument
        return [tensor for part in parts for tensor in tensors_of(part)]
    return [argument] if isinstance(argument, torch.Tensor) else []


def operators(graph: Graph) -> list[Node]:
    """The nodes that compute tensors, in order."""
    calls = (node for node in graph.nodes if node.op == "call_function")
    return [node for node in calls if node.target is not operator.getitem and tensors_of(node)]


def arguments(node: Node) -> dict[str, Any]:
    """An ATen node's arguments by their names in its schema, defaults included."""
    schema = schema_of(node.target).arguments
    named = {entry.name: entry.default_value for entry in schema}
    return named | dict(zip(named, node.args, strict=False)) | dict(node.kwargs)


def packet_of(node: Node) -> Any:
    """The operator without its overload, such as `aten.add`."""
    return getattr(node.target, "overloadpacket", node.target)


def bounds(size: int | torch.SymInt) -> tuple[float, float]:
    """The least and greatest value that export allows."""
    if isinstance(size, int):
        return size, size
    return expression_bounds(expression_of(size), ranges_of(size))


def extremes(size: int | torch.SymInt) -> set[int]:
    """The values that a size really takes at the ends of the ranges. `bounds` can be wider."""
    if isinstance(size, int):
        return {size}
    expression = expression_of(size)
    symbols = list(expression.free_symbols)
    spans = [expression_bounds(symbol, ranges_of(size)) for symbol in symbols]
    ends = [[int(end) for end in span if math.isfinite(end)] for span in spans]
    corners = (dict(zip(symbols, corner, strict=True)) for corner in itertools.product(*ends))
    return {int(expression.subs(corner)) for corner in corners}


def ranges_of(size: Any) -> dict[Any, Any]:
    """The range of each symbol in the trace that made this size."""
    ranges: dict[Any, Any] = shape_env_of(size).var_to_range
    return ranges


def expression_bounds(expression: Any, ranges: Mapping[Any, Any]) -> tuple[float, float]:
    lower, upper = bound(expression, ranges)
    low = int(lower) if lower > -_BEYOND_ANY_SIZE else -math.inf
    high = int(upper) if upper < _BEYOND_ANY_SIZE else math.inf
    return low, high


def example_size(tensor: torch.Tensor) -> int:
    """Its number of elements for the example inputs, or 0 if that depends on the data."""
    return math.prod(_example_shape(tensor))


def is_dynamic(size: Any) -> bool:
    """Whether a size, or any size in a shape, is dynamic."""
    if isinstance(size, (tuple, list)):
        return any(map(is_dynamic, size))
    return isinstance(size, torch.SymInt) and not expression_of(size).is_number


def known_equal(a: Any, b: Any) -> bool:
    """Compares sizes or shapes without adding a guard."""
    if isinstance(a, (tuple, list)):
        return len(a) == len(b) and all(map(known_equal, a, b))
    left, right = (expression_of(n) if isinstance(n, torch.SymInt) else n for n in (a, b))
    return bool(left == right)


def brief(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(brief, value))}]"
    return str(value)


def describe(node: Node) -> str:
    """Formats a node, as in `cumsum = aten.cumsum.default(float32[s0, 4], 1)`."""
    parts = [brief(value) for value in value_of(node.args)]
    parts += [f"{name}={brief(value)}" for name, value in value_of(node.kwargs).items()]
    return f"{node.name} = {node.target}({', '.join(parts)})"


def module_path(node: Node) -> str:
    return str([("", ""), *node.meta.get("nn_module_stack", {}).values()][-1][0])


def source_of(node: Node) -> tuple[str | None, str | None]:
    """The place and the code of the innermost frame that is not PyTorch's own."""
    frames = re.findall(
        r'File "(.+?)", line (\d+).*\n?(?! *File )(.*)', node.meta.get("stack_trace") or ""
    )
    theirs = [f for f in frames if not f[0].startswith(os.path.dirname(torch.__file__) + os.sep)]
    for file, line, code in (theirs or frames)[-1:]:
        return f"{file}:{line}", code.strip()
    return None, None


def first_result(node: Node) -> Node:
    """The node itself, or the one that picks the first of its several results."""
    if isinstance(value_of(node), torch.Tensor):
        return node
    [first] = [user for user in node.users if user.args[1:] == (0,)]
    return first


def is_alike(a: Any, b: Any) -> bool:
    """Whether two nests of example values have the same shapes and types."""
    left, right = tensors_of(a), tensors_of(b)
    return len(left) == len(right) and all(
        x.dtype == y.dtype and _have_one_shape(x, y) for x, y in zip(left, right, strict=True)
    )


def _have_one_shape(x: torch.Tensor, y: torch.Tensor) -> bool:
    """One dynamic size can have many expressions, so sizes are compared by their example values."""
    return known_equal(x.shape, y.shape) or _example_shape(x) == _example_shape(y)


def _example_shape(tensor: torch.Tensor) -> list[int]:
    return [n if isinstance(n, int) else hint_of(n) or 0 for n in tensor.shape]


def is_size_arithmetic(node: Node) -> bool:
    return all(isinstance(n, (int, torch.SymInt)) for n in value_of((node, *node.args)))


def downstream(
    nodes: Iterable[Node],
    is_a_source: Callable[[Node], bool],
    passes: Callable[[Node], bool] = lambda node: True,
) -> list[Node]:
    """The sources and what follows from them through nodes that pass, in the graph's order."""
    found: dict[Node, None] = {}
    for node in nodes:
        if is_a_source(node) or (any(n in found for n in node.all_input_nodes) and passes(node)):
            found[node] = None
    return list(found)


def makes_floats(node: Node) -> bool:
    return bool(value_of(node).is_floating_point())


def draws_random_numbers(node: Node) -> bool:
    """Attention and dropout are tagged as random, whatever their probability and their mode."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    given = arguments(node)
    is_off = any(given.get(name) is False for name in ("train", "training"))
    return not (is_off or given.get("dropout_p") == 0)


def nodes_of(module: torch.nn.Module) -> list[Node]:
    """The nodes of its graph, and of the graphs inside it, such as branches and PyTorch parts."""
    graphs = (part.graph for part in module.modules() if isinstance(part, GraphModule))
    return [node for graph in graphs for node in graph.nodes]


def is_a_plain_convolution(node: Node) -> bool:
    """Whether only its batch is dynamic, and it has no groups, dilation or quantized operands."""
    given = arguments(node)
    x, weight = value_of(given["input"]), value_of(given["weight"])
    if x.dim() != weight.dim() or is_dynamic((*weight.shape, *x.shape[1:])):
        return False
    is_dense = given["groups"] == 1 and not given.get("transposed") and {*given["dilation"]} == {1}
    return is_dense and not any("quantize" in str(source.target) for source in node.all_input_nodes)


def maker_of(node: Any) -> Any:
    """The node that computed these values, looking through views and casts."""
    return maker_of(node.all_input_nodes[0]) if packet_of(node) in VIEWS_AND_CASTS else node


def readers_of(node: Node, passed: frozenset[Any] = VIEWS_AND_CASTS) -> list[Node]:
    """The nodes that read these values, looking through the `passed` operators."""
    found = (readers_of(n, passed) if packet_of(n) in passed else [n] for n in node.users)
    return [reader for readers in found for reader in readers]


def is_a_convolution(node: Node) -> bool:
    """This counts the operator into which Torch-TensorRT fuses a padding."""
    return packet_of(node) in CONVOLUTIONS or "conv_asym_pad" in str(node.target)


def factors_of(node: Node) -> Any:
    """The two operands that a matrix product multiplies, without its bias."""
    return node.args[1:3] if packet_of(node) in BIASED_PRODUCTS else node.args[:2]

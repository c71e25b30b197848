"""Which nodes of a float32 graph may run in half precision, by data flow."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable

import torch
from torch.fx import Graph, Node

from trt_patches.fx.families import ATTENTION, CONVOLUTIONS, PRODUCTS, SPLITS, VIEWS, packets
from trt_patches.fx.nodes import downstream, packet_of, tensors_of

aten = torch.ops.aten


_ACTIVATIONS = packets("relu gelu silu sigmoid tanh leaky_relu elu hardtanh hardsigmoid")
_NORMS = packets(
    "native_layer_norm native_group_norm native_batch_norm batch_norm _native_batch_norm_legit "
    "_native_batch_norm_legit_no_training _fused_rms_norm _softmax _log_softmax"
)
_LAYOUTS = VIEWS | SPLITS | {aten.cat, operator.getitem}
# These stay in half precision between two products. Everything else is float32.
_LINKS = _ACTIVATIONS | _LAYOUTS | packets("add sub mul neg max_pool2d avg_pool2d")
# ModelOpt's, which quantize and dequantize at once, to the type of their input.
_FAKE_QUANTIZERS = ("quantize_op", "dynamic_block_quantize_op")
_ANGLES = packets("sin cos tan polar")
_CASTS = packets("to type_as _to_copy")
_NOT_POSITIONS = ATTENTION | CONVOLUTIONS | _ACTIVATIONS | _NORMS | packets("embedding")


def half_nodes(graph: Graph, excluded: Callable[[Node], bool]) -> set[Node]:
    calls = [node for node in graph.nodes if node.op == "call_function"]
    exact = _position_arithmetic(calls) | _upcast_regions(calls)
    candidates = [n for n in calls if _is_float32(n) and n not in exact and not excluded(n)]
    products = {
        n for n in candidates if packet_of(n) in PRODUCTS and all(map(_is_float32, float_inputs(n)))
    }
    links = {n for n in candidates if packet_of(n) in _LINKS and float_inputs(n)}
    links |= set(filter(_is_fake_quantizer, candidates))
    dequantized = _dequantized(calls)
    while True:
        links = _between(products, links)
        # A cast after a dequantizer would keep TensorRT from running the product quantized.
        spoilt = {n for n in products if dequantized.intersection(float_inputs(n)) - links}
        if not spoilt:
            break
        products -= spoilt
    half = products | links
    return half | {node for node in calls if _is_part(node, half)}


def _between(products: set[Node], links: set[Node]) -> set[Node]:
    """The nodes between two products that can stay in half precision.

    A node qualifies only if all its inputs and users do, so none feeds a norm or a sum. The
    elements of a tuple always have the type of the tuple.
    """
    links, pending = set(links), list(links)
    while pending:
        node = pending.pop()
        readers = [user for user in node.users if not _reads_size(user)]
        sources = [] if _is_fake_quantizer(node) else float_inputs(node)  # it may follow a cast
        if node in links and not all(
            n in links or n in products or _is_part(n, products) for n in (*sources, *readers)
        ):
            links.remove(node)
            pending += [*float_inputs(node), *readers]
    return links


def _dequantized(calls: list[Node]) -> set[Node]:
    return set(downstream(calls, _dequantizes, lambda node: packet_of(node) in _LAYOUTS))


def _dequantizes(node: Node) -> bool:
    return _is_fake_quantizer(node) or _name(node).startswith("dequantize")


def _is_fake_quantizer(node: Node) -> bool:
    return _name(node) in _FAKE_QUANTIZERS


def _name(node: Node) -> str:
    return getattr(packet_of(node), "__name__", "")


def declared_float32(graph: Graph, inputs: Iterable[str]) -> set[Node]:
    """Products after a `.float()` that changes nothing, up to the next cast.

    Such a call vanishes in decomposition, so this looks at the graph before that. On a value that
    the model computed it opens a region. On an input or a weight it may be mere tidying, so it
    counts only for a product of which both sides have it.
    """
    plain, tidied, upcast, weight = 0, 1, 2, 3
    names, found = set(inputs), set()
    level: dict[Node, int] = {}
    for node in graph.nodes:
        sources = [level[source] for source in float_inputs(node)]
        if node.op in ("placeholder", "get_attr"):
            level[node] = plain if node.name in names else weight
        elif (
            sources
            and packet_of(node) in _CASTS
            and sources[0] != weight
            and not _is_float_call(node)
        ):
            level[node] = plain
        elif sources and packet_of(node) in _CASTS and _is_float_call(node):
            computed = node.args[0].op == "call_function" and sources[0] != weight
            level[node] = upcast if computed else tidied
        elif packet_of(node) == aten.embedding:
            level[node] = plain
        else:
            level[node] = min(sources, default=weight)
            if packet_of(node) in PRODUCTS and level[node] == tidied and weight in sources[:2]:
                level[node] = plain
            if packet_of(node) in PRODUCTS and level[node] in (tidied, upcast):
                found.add(node)
    return found


def float_inputs(node: Node) -> list[Node]:
    """The floating-point inputs, except a quantizer's scales, which keep their type."""
    sources = node.all_input_nodes[: 1 if _is_fake_quantizer(node) else None]
    return [n for n in sources if any(t.is_floating_point() for t in tensors_of(n)[:1])]


def _position_arithmetic(calls: list[Node]) -> set[Node]:
    """Whatever feeds an angle or becomes an integer, back to the nearest layer of the network."""
    pending = [node for node in calls if packet_of(node) in _ANGLES or _casts_to_integer(node)]
    found: set[Node] = set()
    while pending:
        node = pending.pop()
        if node not in found and packet_of(node) not in _NOT_POSITIONS:
            found.add(node)
            pending += float_inputs(node)
    return found


def _upcast_regions(calls: list[Node]) -> set[Node]:
    """Float32 values that derive from fp16 or bf16 values: the model chose their type."""
    found: set[Node] = set()
    for node in calls:
        sources = float_inputs(node)
        if _is_float32(node) and any(
            n in found or tensors_of(n)[0].element_size() == 2 for n in sources
        ):
            found.add(node)
    return found


def _is_float32(node: Node) -> bool:
    return [tensor.dtype for tensor in tensors_of(node)[:1]] == [torch.float32]


def _is_part(node: Node, wholes: set[Node]) -> bool:
    """Whether the node takes an fp16 or bf16 tensor out of a tuple.

    Attention's other results do not have those types.
    """
    if node.target is not operator.getitem or node.args[0] not in wholes:
        return False
    return bool(node.args[1] == 0) or packet_of(node.all_input_nodes[0]) not in ATTENTION


def _reads_size(node: Node) -> bool:
    return packet_of(node) in (aten.sym_size, aten.sym_numel)


def _casts_to_integer(node: Node) -> bool:
    return packet_of(node) in _CASTS and tensors_of(node)[0].dtype in (torch.int32, torch.int64)


def _is_float_call(node: Node) -> bool:
    return str(node.meta.get("torch_fn", ("", ""))[1]).endswith(".float")

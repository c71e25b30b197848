"""The size algebra: what it folds, and that its ranges and its layers agree with Python's ints."""

import itertools
import operator

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.harness import evaluator, torch_tensorrt

from trt_patches.network import (
    Dim,
    Net,
    Unknown,
    broadcast_shapes,
    ceil_div,
    highest,
    iota,
    lowest,
    maximum,
    minimum,
    product,
    same,
    typical,
)
from trt_patches.network.size import vector

pytestmark = pytest.mark.once
trt = evaluator.trt
BUILDER = trt.Builder(torch_tensorrt.logging.TRT_LOGGER)


class Scene:
    """A real network whose inputs are sizes."""

    def __init__(self, *spans):
        self.raw, self.kept = BUILDER.create_network(), []
        self.net = Net(self.raw, "test", self.constant)
        self.inputs = [self.raw.add_input(f"n{i}", trt.int64, (1,)) for i in range(len(spans))]
        self.sizes = [
            Dim(self.net, {Unknown(raw.name, *span, span[0]): 1}, 0, lambda raw=raw: raw)
            for raw, span in zip(self.inputs, spans, strict=True)
        ]

    def constant(self, value, name):
        self.kept.append(value.numpy())
        return self.raw.add_constant(tuple(value.shape), self.kept[-1]).get_output(0)

    def value(self, size, numbers):
        wanted = vector(self.net, [size]).name
        known = {raw.name: torch.tensor([n]) for raw, n in zip(self.inputs, numbers, strict=True)}
        return evaluator.Walker(self.raw).compute(wanted, known).item()


def test_what_the_ranges_decide_needs_no_layer():
    scene = Scene((1, 64), (0, 9))
    n, m = scene.sizes
    assert n - (n - 1) == 1
    assert (n + m) - m - n == 0
    assert minimum(n, 100) is n
    assert maximum(n, 100) == 100
    assert same((4 * n + 6) // 2, 2 * n + 3)
    assert same(n * m, m * n)
    assert same(product([n, 1, 3]), n + n + n)
    assert not same(n, m)
    assert n * 0 == 0
    assert scene.raw.num_layers == 0


def test_ranges_and_typical_values():
    n, m = Scene((2, 8), (1, 3)).sizes
    assert (lowest(n - 2 * m), highest(n - 2 * m)) == (-4, 6)
    assert (lowest(ceil_div(n, 3)), highest(ceil_div(n, 3))) == (1, 3)
    assert typical(3 * n * m + 1) == 7


def test_a_run_time_value_has_no_truth():
    scene = Scene((0, 4))
    for value in (scene.sizes[0], iota(scene.net, 3)):
        with pytest.raises(TypeError, match="only at run time"):
            bool(value)


def test_broadcasting_sizes_that_may_be_one():
    scene = Scene((1, 3), (1, 3))
    [size] = broadcast_shapes(scene.sizes[:1], scene.sizes[1:])
    assert [scene.value(size, pair) for pair in ((1, 3), (3, 1), (2, 2), (1, 1))] == [3, 3, 2, 1]


OPERATIONS = [
    (operator.add,) * 2,
    (operator.sub,) * 2,
    (operator.mul,) * 2,
    (minimum, min),
    (maximum, max),
    (lambda a, b: a // maximum(b, 1), lambda a, b: a // max(b, 1)),
    (lambda a, b: ceil_div(a, maximum(b, 1)), lambda a, b: -(-a // max(b, 1))),
]
LEAVES = st.integers(-6, 6) | st.sampled_from(["0", "1"])
TREES = st.recursive(LEAVES, lambda t: st.tuples(st.sampled_from(OPERATIONS), t, t), max_leaves=7)
SPANS = st.tuples(st.integers(-3, 4), st.integers(1, 3)).map(lambda s: (s[0], s[0] + s[1]))


def evaluate(tree, values, side):
    if isinstance(tree, tuple):
        return tree[0][side](*(evaluate(branch, values, side) for branch in tree[1:]))
    return values[int(tree)] if isinstance(tree, str) else tree


@settings(max_examples=300, derandomize=True, deadline=None)
@given(TREES, SPANS, SPANS)
def test_any_expression_has_pythons_value_inside_its_range(tree, first, second):
    scene = Scene(first, second)
    size = evaluate(tree, scene.sizes, 0)
    for numbers in itertools.product(*(range(a, b + 1) for a, b in (first, second))):
        expected = evaluate(tree, numbers, 1)
        assert lowest(size) <= expected <= highest(size)
        assert scene.value(size, numbers) == expected

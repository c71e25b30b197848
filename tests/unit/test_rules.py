"""On generated graphs around each rule's pattern, the rewritten graph equals the original.

The sizes include 0 and 1, and tensors may have no axes. `--examples` draws more graphs.
"""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
import transformers.integrations.moe  # noqa: F401  (it defines an operator)
from support.harness import dim, rand, upstream
from torch import nn

from trt_patches.patching import compilation
from trt_patches.patching.case import Function
from trt_patches.pipeline import Rule, rewriting, route

pytestmark = pytest.mark.once
STAGES = (*route.BEFORE_STOCK_PASSES, *route.AFTER_STOCK_PASSES)
STEPS = [step for stage in STAGES for step in stage.steps if isinstance(step.action, Rule)]
ATTEND = torch.ops.aten.scaled_dot_product_attention.default


class Draw(random.Random):
    """The first two graphs of a patch have ordinary sizes, so that its rules are sure to act."""

    def __init__(self, number):
        super().__init__(number)
        self.number = number

    def size(self, usual, edges=(0, 1)):
        return usual if self.number < 2 else self.choice([usual, *edges])

    def shape(self, *usual):
        return [self.size(n) for n in usual[self.size(0, (1, len(usual))) :]]

    def batch(self, size, inputs=1):
        """The dynamic shapes, for a first axis of that size."""
        return [{0: dim("batch", 1, 8)} if size > 1 else None] * inputs


def as_strided(draw):
    cut, count = draw.randrange(3), draw.size(2)
    size = draw.choice([(count, 2), (count,), ()])
    order = draw.sample(range(3), 3)

    def model(x):
        return (x * 2).permute(order)[cut:].as_strided(size, (1, 3)[: len(size)]) + 1

    return model, [rand(3, 4, 5)], None


def many_writes(draw):
    axis, width = draw.randrange(2), draw.size(3)
    rows = [draw.randrange(-4, 4) for _ in range(6)]

    def model(x):
        y = x.clone()
        for before, row in zip([0, *rows], rows, strict=False):
            y.select(axis, row).copy_(y.select(axis, before) * 0.5 + row)
        return y

    shape = [width, 4] if axis else [4, *draw.shape(width)]
    return model, [rand(*shape)], None


def long_chains(draw):
    shape = [*draw.shape(3, 2), *[1] * draw.choice([0, 5]), draw.size(4)]
    axis = draw.randrange(len(shape))

    def model(x):
        for _ in range(12):
            x = torch.maximum(x, x.flip(axis) - 1)
        return x

    return model, [rand(*shape)], draw.batch(shape[0])


def grouped_attention(draw):
    batch, groups, tokens = draw.size(2, [1]), draw.size(2, [1]), draw.size(3, [1])
    length, scale = draw.size(5, [1]), draw.choice([None, 0.3])
    mask = draw.choice([(batch, groups * 3, tokens, length), (tokens, length), (1, 1, 1, length)])

    def model(q, k, v, bias):
        return ATTEND(q, k.repeat_interleave(3, 1), v.repeat_interleave(3, 1), bias, scale=scale)

    caches = [rand(batch, groups, length, 4) for _ in range(2)]
    return model, [rand(batch, groups * 3, tokens, 4), *caches, rand(*mask)], None


def cache_reads(draw):
    batch, heads, tokens = draw.size(2, [1]), draw.size(2, [1]), draw.size(2)
    length, layer = draw.choice([256, 257]), draw.randrange(2)

    def model(caches, q, at):
        alone = caches[0].index_copy(2, at, q)
        for number in range(2):
            written = caches[number].index_copy(2, at, q * (number + 1))
            caches = caches.select_scatter(written, 0, number)
        cache = caches[layer]
        spelled_out = (q @ cache.transpose(2, 3)).softmax(-1) @ cache
        return ATTEND(q, cache, cache), spelled_out, alone.sum(2)

    at = torch.randperm(length)[:tokens]
    return model, [rand(2, batch, heads, length, 4), rand(batch, heads, tokens, 4), at], None


def experts(draw):
    tokens, count = draw.size(3) + 8 * (draw.number % 3 == 1), draw.size(4, [2])
    grouped = torch.ops.transformers.grouped_mm_fallback

    def model(x, weights):
        ids, order = x[:, :count].topk(2).indices.reshape(-1).sort(stable=True)
        ends = torch.histc(ids.float(), count, 0, count - 1).cumsum(0, dtype=torch.int32)
        return ids, grouped(x[order // 2], weights, ends.clamp(max=7))

    return model, [rand(tokens, 6), rand(count, 6, draw.size(3) + 14 * bool(draw.number % 3))], None


def grid_tables(draw):
    widths, columns = (draw.size(16), draw.size(16)), draw.size(256, [1])

    def model(a, b):
        tables = a[:, None], b[None], a[:, None]
        return torch.cat([table.expand(256, 256, -1) for table in tables], -1)

    return model, [rand(256, widths[0]), rand(columns, widths[1])], None


def batch_norm(draw):
    channels, rank = draw.size(4, [1]), draw.randrange(1, 3)
    convolution = (nn.Conv1d, nn.Conv2d)[rank - 1](2, channels, 3, bias=draw.random() < 0.5)
    norm = (nn.BatchNorm1d, nn.BatchNorm2d)[rank - 1](channels, affine=draw.random() < 0.5)
    for tensor in (norm.running_mean, norm.running_var, *norm.parameters()):
        tensor.data.uniform_(0.5, 2)
    x = rand(draw.size(2), 2, *[draw.size(5, [3])] * rank).half()
    return nn.Sequential(convolution, norm).half(), [x], draw.batch(len(x))


def gated_bias(draw):
    activation, width = draw.choice([F.relu, F.gelu]), draw.size(4)

    def model(x, weight, bias):
        return activation(F.linear(x, weight, bias)) * x.sum()

    return model, [rand(*draw.shape(2, 3), 5), rand(width, 5), rand(width)], None


def odd_heads(draw):
    def model(scores, values):
        return scores.masked_fill(scores > 9, -torch.inf).softmax(-1) @ values

    batch, length = draw.size(2), draw.size(5, [1])
    inputs = rand(batch, 2, draw.size(3), length), rand(batch, 2, length, draw.size(10))
    return model, [x.half() for x in inputs], draw.batch(batch, 2)


class Shifted(nn.Conv1d):
    def forward(self, x):
        return 3 - (y := super().forward(x)) + (y.relu() + x[:, :1, :1])


def bfloat16_epilogues(draw):
    inputs = [rand(*draw.shape(2, 3), 5).bfloat16(), rand(draw.size(4), 5).bfloat16()]
    return lambda x, weight: F.gelu(F.linear(x, weight)), inputs, None


def convolution(draw):
    groups, width = draw.choice([2, 3]), draw.choice([1, 2, 4, 8])
    channels, bias = groups * width, draw.random() < 0.5
    second = nn.ConvTranspose2d if draw.number % 2 else nn.Conv2d
    layers = [nn.Conv2d(channels, channels, 3, groups=groups, bias=bias) for _ in range(2)]
    layers.append(second(channels, 2 * channels, 1, 2, groups=groups, bias=bias))
    layers += [nn.Flatten(2), Shifted(2 * channels, draw.size(3, [1]), 1)]
    return nn.Sequential(*layers), [rand(2, channels, *[draw.size(7, [5])] * 2)], draw.batch(2)


def double_reads(draw):
    def model(x, row, weight):
        total = (x * x.flatten()[:1].sum() * (x[..., :1] if x.dim() else x)).sum(-1)
        return total, row + F.linear(row * 2, weight)

    width = draw.size(8)
    return model, [rand(*draw.shape(2, 3, 9)), rand(draw.size(1), width), rand(width, width)], None


def rejoins(draw):
    cut, returned = draw.size(2, (0, 1, -1, 9)), draw.random() < 0.5
    order = draw.size((0, 1), [(1, 0)])

    def model(x):
        y = x * 2
        parts = y[:cut], y[cut:]
        y = torch.cat([parts[n] for n in order])
        y = y.slice_scatter(y[:cut], 0, 0, cut)
        return y if returned else y + 1

    return model, [rand(draw.size(5), *draw.shape(3))], None


def own_residual(draw):
    channels = draw.size(4, [1])

    def model(x, weight):
        return (F.conv2d(x, weight, padding=1) * x).relu() + x

    x = rand(2, channels, draw.size(3, [1]), 3)
    return model, [x, rand(channels, channels, 3, 3)], [*draw.batch(2), None]


def early_reads(draw):
    channels = draw.size(4, [1])

    def model(x, weight):
        y = F.conv2d(x, weight)
        y = (F.conv2d(y, weight) + y).relu() * F.conv2d(x * 2, weight)
        rows = F.linear(y.movedim(1, -1), weight[..., 0, 0])
        return rows + F.linear(rows, weight[..., 0, 0])

    x = rand(draw.size(2), channels, draw.size(3, [1]), 3)
    x.view(-1)[::17] = torch.nan
    return model, [x, rand(channels, channels, 1, 1)], None


def padded_columns(draw):
    function, width = draw.choice([torch.log, lambda x: x**-2]), draw.size(7)

    def model(x, first, second):
        return F.linear(function(F.linear(x, first).abs() + 1), second)

    return model, [rand(*draw.shape(2, 3), 5), rand(width, 5), rand(draw.size(4), width)], None


def transposed_results(draw):
    batch, length, width = draw.size(2), draw.size(3), draw.size(4)

    def model(x, weight):
        return F.linear(x.softmax(1), weight).mT

    return model, [rand(batch, length, width), rand(draw.size(5), width)], None


def product_epilogues(draw):
    dtype = draw.choice([torch.bool, torch.int32])
    inputs = [rand(*draw.shape(2, 3), 5) * 4, rand(draw.size(4), 5)]
    return lambda x, weight: F.linear(x, weight).relu().to(dtype), inputs, None


def pooling(draw):
    window = draw.size(3, [1, 2]), draw.size(2, [1]), 0, 1, draw.random() < 0.5
    before = draw.choice([F.relu, torch.neg])

    def model(x, weight):
        return torch.ops.aten.max_pool2d(before(x), *window), F.conv2d(x, weight)

    x = rand(draw.size(2), 2, 7, draw.size(6, [3]))
    x.view(-1)[::11], x.view(-1)[::13], x.view(-1)[::17] = torch.inf, -torch.inf, torch.nan
    return model, [x, rand(1, 2, 1, 1)], None


def patch_embedding(draw):
    window = draw.choice([(4, 4), (16,), (2, 3, 4)])
    channels, outputs = draw.size(3, [1]), draw.size(5, [1])
    sizes = [side * draw.size(2, [1]) + draw.randrange(side) for side in window]
    bias = [rand(outputs)] * draw.randrange(2)

    def model(x, weight, bias=None):
        embedded = getattr(F, f"conv{len(window)}d")(x, weight, bias, window)
        return embedded.movedim(1, -1) if draw.number % 2 else embedded

    inputs = [
        rand(batch := draw.size(2), channels, *sizes),
        rand(outputs, channels, *window),
        *bias,
    ]
    return model, inputs, [*draw.batch(batch), *[None] * len(inputs[1:])]


def stem(draw):
    window, stride = (draw.size(7, [1, 2]), draw.size(7, [5])), draw.size(2, [1, 3])
    padding = draw.size(3, [0]), draw.size(3, [0, 1])

    def model(x, weight):
        return F.conv2d(x, weight, None, stride, padding)

    x = rand(batch := draw.size(2), 3, 9, draw.size(12, [7])).half()
    x.view(-1)[::301] = torch.inf
    return model, [x, rand(draw.size(4, [1]), 3, *window).half()], [*draw.batch(batch), None]


def single_rows(draw):
    beta, width = draw.choice([0, 1, 0.5]), draw.size(3, [1])

    def model(x, weight):
        rows = x.flatten(0, 1)
        whole = torch.addmm(rows[:, :1], rows, weight.T, beta=beta, alpha=2)
        return F.linear(x, weight, weight[:, 0]), whole, x.transpose(0, 1) @ weight.T[None]

    return (
        model,
        [rand(2, draw.size(1, [2]), width), rand(draw.size(4), width)],
        [*draw.batch(2), None],
    )


def traced(model, inputs, dynamic):
    """The graph as it reaches the lowering stages."""
    if not isinstance(model, nn.Module):
        model, dynamic = Function(model), dynamic and (tuple(dynamic),)
    program = torch.export.export(model.eval(), tuple(inputs), dynamic_shapes=dynamic)
    table = upstream.hook("decompositions")()
    pool = torch.ops.aten.max_pool2d.default  # Torch-TensorRT's passes leave it in this form
    table |= {pool: lambda *args: NotImplemented}
    return program.run_decompositions(table).module()


@pytest.mark.parametrize("patch", dict.fromkeys(step.patch for step in STEPS))
def test_the_rewritten_graph_equals_the_original(patch, request, monkeypatch):
    monkeypatch.setattr("trt_patches.patches.lowering.many_writes._LEAST_WRITES", 4)
    monkeypatch.setattr("trt_patches.patches.lowering.single_rows._LARGE", 1)
    # Then the wider experts are padded for few tokens, and go into blocks for more.
    monkeypatch.setattr("trt_patches.patches.lowering.experts.products._MOST_WEIGHT_BYTES", 300)
    monkeypatch.setattr("trt_patches.patches.lowering.experts.products._USUAL_TOKENS", 0)
    rules, acted = [step.action for step in STEPS if step.patch == patch], set()
    for number in range(3 * request.config.getoption("--examples")):
        model, inputs, dynamic = globals()[patch](Draw(number))
        lowering = compilation.Lowering(upstream.hook("settings")(), is_branch=False)
        with compilation.during(lowering=lowering):
            gm = traced(model, inputs, dynamic)
            want = gm(*copy.deepcopy(inputs))
            acted |= {rule for rule in rules if rewriting.apply(patch, rule, gm)}
        gm.graph.lint()
        gm.recompile()
        limit = 1e-2 if inputs[0].dtype == torch.float16 else 1e-5
        got = gm(*inputs)
        torch.testing.assert_close(got, want, rtol=limit, atol=limit, equal_nan=True)
    assert acted == set(rules)

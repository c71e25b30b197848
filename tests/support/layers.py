"""What each kind of TensorRT layer computes, in PyTorch: `KIND_layer(layer, *inputs)`.

Reading out of bounds is an error here, and a scatter takes its updates in a shuffled order, since
an engine promises none. The same tests on a GPU keep these honest.
"""

import functools
import math

import torch
import torch.nn.functional as F

from trt_patches.network.dtypes import FROM_TRT


def _divide(a, b):
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


BINARY = {
    "SUM": torch.add, "PROD": torch.mul, "SUB": torch.sub, "DIV": _divide, "POW": torch.pow,
    "MAX": torch.fmax, "MIN": torch.fmin, "FLOOR_DIV": torch.floor_divide,
    "AND": torch.logical_and, "OR": torch.logical_or, "XOR": torch.logical_xor,
    "EQUAL": torch.eq, "GREATER": torch.gt, "LESS": torch.lt,
}  # fmt: skip


UNARY = {
    "RECIP": torch.reciprocal,
    "SIGN": lambda x: x.sign().where(x == x, x),
    "NOT": torch.logical_not,
}


ACTIVATIONS = {
    "RELU": torch.relu, "SIGMOID": torch.sigmoid, "TANH": torch.tanh, "GELU_ERF": F.gelu,
    "SOFTSIGN": F.softsign,
    "GELU_TANH": functools.partial(F.gelu, approximate="tanh"),
}  # fmt: skip


REDUCTIONS = {"SUM": torch.sum, "AVG": torch.mean, "MAX": torch.amax, "MIN": torch.amin}


def axes_of(bits):
    return [axis for axis in range(8) if bits >> axis & 1]


def identity_layer(layer, x):
    return x.to(FROM_TRT[layer.get_output(0).dtype])


cast_layer = identity_layer


def shape_layer(layer, x):
    return torch.tensor(x.shape, dtype=torch.int64)


def elementwise_layer(layer, a, b):
    assert a.dim() == b.dim()
    if layer.op.name == "POW" and not a.is_floating_point():  # engines do it in float32
        return a.float().pow(b.float()).to(a.dtype)
    if layer.op.name in ("DIV", "FLOOR_DIV") and not a.is_floating_point():
        b = b.where(b != 0, 1)  # an engine gives some value
        if a.dtype == torch.int64:  # the CPU traps on the least integer over -1
            return torch.where(b == -1, -a, BINARY[layer.op.name](a, b.where(b != -1, 1)))
        return BINARY[layer.op.name](a.long(), b.long()).to(a.dtype)
    return BINARY[layer.op.name](a, b)


def unary_layer(layer, x):
    return (UNARY.get(layer.op.name) or getattr(torch, layer.op.name.lower()))(x)


def activation_layer(layer, x):
    a, b = layer.alpha, layer.beta
    with_parameters = {
        "CLIP": lambda: x.clamp(a, b),
        "LEAKY_RELU": lambda: F.leaky_relu(x, a),
        "ELU": lambda: F.elu(x, a),
        "SELU": lambda: b * F.elu(x, a),
        "SOFTPLUS": lambda: a * (1 + (b * x.double()).exp().float()).log().to(x.dtype),
        "HARD_SIGMOID": lambda: (a * x + b).clamp(0, 1).nan_to_num(1),
        "SCALED_TANH": lambda: a * (b * x).tanh(),
        "THRESHOLDED_RELU": lambda: x.where(x > a, 0),
    }
    name = layer.type.name
    return with_parameters[name]() if name in with_parameters else ACTIVATIONS[name](x)


def parametric_relu_layer(layer, x, slope):
    return x.where(x >= 0, x * slope)


def assertion_layer(layer, condition):
    assert condition.all(), layer.message


def non_zero_layer(layer, x):
    return x.nonzero().T.to(FROM_TRT[layer.get_output(0).dtype])


def einsum_layer(layer, *operands):
    return torch.einsum(layer.equation, *operands)


def _along(scale, layer, x):
    return scale if scale.numel() == 1 else scale.reshape(-1, *[1] * (x.dim() - 1 - layer.axis))


def quantize_layer(layer, x, scale, zero=None):
    assert FROM_TRT.get(layer.get_output(0).dtype) == torch.int8, "the evaluator has no FP8 or FP4"
    return (x / _along(scale, layer, x)).round().clamp(-128, 127).to(torch.int8)


def dequantize_layer(layer, x, scale, zero=None):
    return (x * _along(scale, layer, x)).to(FROM_TRT[layer.get_output(0).dtype])


def select_layer(layer, condition, a, b):
    return torch.where(condition, a, b)


def concatenation_layer(layer, *parts):
    return torch.cat(parts, layer.axis)


def shuffle_layer(layer, x, shape=None):
    x = x.permute([layer.first_transpose[i] for i in range(x.dim())])
    if shape is not None:
        shape = shape.tolist()
    elif layer.reshape_dims is not None and layer.reshape_dims.__len__() >= 0:
        shape = list(layer.reshape_dims)
    if shape is not None:
        keep = layer.zero_is_placeholder
        x = x.reshape([x.shape[i] if keep and n == 0 else n for i, n in enumerate(shape)])
    return x.permute([layer.second_transpose[i] for i in range(x.dim())])


def unsqueeze_layer(layer, x, axes):
    rank = x.dim() + axes.numel()
    return functools.reduce(torch.unsqueeze, sorted(a % rank for a in axes.flatten().tolist()), x)


def squeeze_layer(layer, x, axes):
    return x.squeeze(axes.flatten().tolist())


def slice_layer(layer, x, start=None, size=None, step=None, fill=None):
    start = list(layer.start) if start is None else start.tolist()
    size = list(layer.shape) if size is None else size.tolist()
    step = list(layer.stride) if step is None else step.tolist()
    assert min(size, default=0) >= 0, f"{layer.name} has the size {size}"
    if 0 in size:
        return x.new_empty(size)
    for dim in range(x.dim()):
        index = start[dim] + step[dim] * torch.arange(size[dim])
        last = x.shape[dim] - 1
        if layer.mode.name == "WRAP":
            index = index % x.shape[dim]
        elif layer.mode.name == "CLAMP":
            index = index.clamp(0, last)
        elif layer.mode.name == "REFLECT":
            index = last - (index.abs() % max(2 * last, 1) - last).abs()
        outside = (index < 0) | (index >= x.shape[dim])
        assert layer.mode.name == "FILL" or not outside.any(), f"{layer.name} is out of bounds"
        x = x.index_select(dim, index.clamp(0, x.shape[dim] - 1))
        x = x.index_fill(dim, outside.nonzero()[:, 0], 0 if fill is None else fill.item())
    return x


def fill_layer(layer, shape=None, start=None, step=None):
    assert layer.operation.name == "LINSPACE"
    shape = list(layer.shape) if shape is None else shape.tolist()
    start, step = (
        (layer.alpha if start is None else start),
        (layer.beta if step is None else step),
    )
    grids = torch.meshgrid([torch.arange(n) for n in shape], indexing="ij")
    steps = torch.as_tensor(step).expand(len(shape))
    return (start + sum(map(torch.mul, grids, steps))).to(FROM_TRT[layer.get_output(0).dtype])


def gather_layer(layer, x, index):
    dim, index = layer.axis, index.long()
    if layer.mode.name == "ND":
        assert not layer.num_elementwise_dims
        return x[index.unbind(-1)]
    ours = "[trt_patches]" in layer.name
    assert not (ours and (index < 0).any()), "TensorRT does not define a negative index"
    index = torch.where(index < 0, index + x.shape[dim], index)
    if layer.mode.name == "ELEMENT":
        return x.gather(dim, index)
    shape = (*x.shape[:dim], *index.shape, *x.shape[dim + 1 :])
    return x.index_select(dim, index.flatten()).reshape(shape)


def scatter_layer(layer, x, index, updates):
    index = index.long()
    assert updates.numel() <= x.numel(), "a dynamic engine drops the surplus"
    if layer.mode.name == "ELEMENT":
        assert index.shape == updates.shape
        return x.scatter(layer.axis, index, updates)
    depth = index.shape[-1]
    assert updates.shape == index.shape[:-1] + x.shape[depth:]
    inside = ((index >= 0) & (index < torch.tensor(x.shape[:depth]))).all(-1)  # else dropped
    order = torch.randperm(int(inside.sum()), generator=torch.Generator().manual_seed(0))
    return x.index_put(index[inside][order].unbind(-1), updates[inside][order])


def kv_cache_update_layer(layer, cache, update, starts):
    for row, start in enumerate(starts.tolist()):
        cache[row, :, start : start + update.shape[2]] = update[row]
    return cache


def reduce_layer(layer, x):
    dims, name = axes_of(layer.axes), layer.op.name
    if name == "PROD":
        return functools.reduce(lambda t, d: t.prod(d, layer.keep_dims), dims[::-1], x).to(x.dtype)
    if not dims:
        return x
    if name in ("MAX", "MIN") and x.is_floating_point():  # an engine passes over NaN
        x = x.masked_fill(x.isnan(), -torch.inf if name == "MAX" else torch.inf)
    return REDUCTIONS[name](x, dims, keepdim=layer.keep_dims).to(x.dtype)


def cumulative_layer(layer, x, axis):
    assert not layer.reverse
    dim = int(axis)
    if layer.exclusive:
        x = torch.cat([torch.zeros_like(x.narrow(dim, 0, 1)), x], dim).narrow(dim, 0, x.shape[dim])
    assert x.element_size() >= 4, "a scan would accumulate in its narrow type"
    return x.cumsum(dim, dtype=x.dtype)


def topk_layer(layer, x, k=None):
    [dim] = axes_of(layer.axes)
    largest = layer.op.name == "MAX"
    # The kernel compares with a bare > or <, so a NaN has no rank. Here it always loses.
    ranked = x.masked_fill(x.isnan(), -math.inf) if largest and x.is_floating_point() else x
    order = ranked.argsort(dim=dim, descending=largest, stable=True)  # the earlier of two wins
    places = order.narrow(dim, 0, layer.k if k is None else int(k))
    return x.gather(dim, places), places.to(FROM_TRT[layer.get_output(1).dtype])


def softmax_layer(layer, x):
    return x.softmax(*axes_of(layer.axes))


def matrix_multiply_layer(layer, a, b):
    a, b = (t.mT if op.name == "TRANSPOSE" else t for t, op in ((a, layer.op0), (b, layer.op1)))
    a = a.unsqueeze(-2) if layer.op0.name == "VECTOR" else a
    b = b.unsqueeze(-1) if layer.op1.name == "VECTOR" else b
    vectors = [axis for axis, op in ((-2, layer.op0), (-1, layer.op1)) if op.name == "VECTOR"]
    return (a.float() @ b.float()).to(a.dtype).squeeze(vectors)


def normalization_layer(layer, x, scale, shift):
    dims, wide = axes_of(layer.axes), x.float()
    if layer.num_groups > 1:
        assert list(dims) == list(range(2, x.dim()))
        assert scale.numel() == x.shape[1], "the evaluator has no scales for whole groups"
        dims, wide = [2], wide.unflatten(1, (layer.num_groups, -1)).flatten(2)
    centred = wide - wide.mean(dims, keepdim=True)
    rstd = (centred.square().mean(dims, keepdim=True) + layer.epsilon).rsqrt()
    return ((centred * rstd).reshape(x.shape) * scale + shift).to(x.dtype)


def attention_output_layer(attention, q, k, v, mask):
    kind = getattr(attention, "causal_kind", None)
    causal = attention.causal if kind is None else kind.name != "NONE"
    if causal and kind is not None and kind.name == "LOWER_RIGHT":
        rows, keys = q.shape[-2], k.shape[-2]
        causal, mask = False, torch.ones(rows, keys, dtype=torch.bool).tril(keys - rows)
    mask = mask.float() if mask is not None and mask.is_floating_point() else mask
    wide = (t.float() for t in (q, k, v))
    attend = torch.ops.aten.scaled_dot_product_attention
    result = attend(*wide, mask, is_causal=causal, scale=1, enable_gqa=True).to(q.dtype)
    if mask is not None and q.dtype == torch.float32:  # no fused kernel: a plain softmax
        seen = mask > -torch.inf if mask.is_floating_point() else mask
        return result.where(seen.any(-1, keepdim=True), torch.nan)
    return result

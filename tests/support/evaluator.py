"""Runs a TensorRT network definition on the CPU, layer by layer, in the network's own types.

Reading out of bounds is an error here, and a scatter takes its updates in a shuffled order, since
an engine promises none. The same tests on a GPU keep it honest.
"""

import functools

import numpy as np
import tensorrt as trt
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from trt_patches import upstream
from trt_patches.fx.nodes import value_of
from trt_patches.network.dtypes import FROM_TRT


def _divide(a, b):
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


BINARY = {
    "SUM": torch.add, "PROD": torch.mul, "SUB": torch.sub, "DIV": _divide, "POW": torch.pow,
    "MAX": torch.maximum, "MIN": torch.minimum, "FLOOR_DIV": torch.floor_divide,
    "AND": torch.logical_and, "OR": torch.logical_or, "XOR": torch.logical_xor,
    "EQUAL": torch.eq, "GREATER": torch.gt, "LESS": torch.lt,
}  # fmt: skip
UNARY = {"RECIP": torch.reciprocal, "NOT": torch.logical_not}
ACTIVATIONS = {
    "RELU": torch.relu, "SIGMOID": torch.sigmoid, "TANH": torch.tanh, "GELU_ERF": F.gelu,
    "GELU_TANH": functools.partial(F.gelu, approximate="tanh"),
}  # fmt: skip
REDUCTIONS = {"SUM": torch.sum, "AVG": torch.mean, "MAX": torch.amax, "MIN": torch.amin}


def layers_of(net):
    """get_layer gives a bare ILayer; changing its class shows its attributes."""
    classes = {name.lower(): name for name in dir(trt)}
    layers = [net.get_layer(i) for i in range(net.num_layers)]
    for layer in layers:
        name = classes.get(f"i{kind_of(layer).replace('_', '').lower()}layer")
        if name:
            layer.__class__ = getattr(trt, name)
    return layers


def kind_of(layer):
    """An activation layer's own `type` hides this one."""
    return trt.ILayer.type.fget(layer).name


def axes_of(bits):
    return [axis for axis in range(8) if bits >> axis & 1]


class Evaluator(torch.nn.Module):
    """Stands where the engine would, in a compiled module."""

    def __init__(self, interpreter, engine):
        super().__init__()
        self.interpreter, self.engine_size = interpreter, len(engine)
        self.net = interpreter.ctx.net
        self.layers = layers_of(self.net)
        self.aliased_io = dict(getattr(interpreter, "_aliased_io", {}))
        self.settings = interpreter.compilation_settings
        self.makers = {x.get_output(i).name: x for x in self.layers for i in range(x.num_outputs)}

    def __deepcopy__(self, memo):
        return self

    def forward(self, *inputs):
        assert len(inputs) == self.net.num_inputs
        assert "LOOP_OUTPUT" not in map(kind_of, self.layers), "the evaluator has no loops"
        values = {}
        for i, (value, spec) in enumerate(zip(inputs, self.interpreter.input_specs, strict=True)):
            raw, value = self.net.get_input(i), torch.as_tensor(value)
            value = value.reshape(1) if spec.is_shape_tensor else value
            sizes = value.tolist() if spec.is_shape_tensor else value.shape
            if isinstance(spec.shape, dict):
                ends = zip(spec.shape["min_shape"], sizes, spec.shape["max_shape"], strict=True)
                assert all(low <= n <= high for low, n, high in ends), f"{sizes} is outside {spec}"
            values[raw.name] = self.checked(raw, value)
        names = [self.net.get_output(i).name for i in range(self.net.num_outputs)]
        while names and names[-1] in self.aliased_io:
            self.compute(names.pop(), values)
        outputs = [self.compute(name, values).clone() for name in names]
        if upstream.at_least("2.15"):  # its runtime gives sizes as numbers
            records = tree_leaves(value_of(self.interpreter.module.graph.output_node().args))
            sizes = [isinstance(record, (torch.SymInt, torch.SymFloat)) for record in records]
            outputs = [t.item() if size else t for t, size in zip(outputs, sizes, strict=False)]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def compute(self, wanted, values):
        """On demand, since layers are not in topological order."""
        pending = [wanted]
        while pending:
            if pending[-1] in values:
                pending.pop()
                continue
            layer = self.makers[pending[-1]]
            owner, sources = layer, [layer.get_input(i) for i in range(layer.num_inputs)]
            if kind_of(layer) == "ATTENTION_OUTPUT":
                owner = layer.attention
                sources = [*map(owner.get_input, range(3)), owner.mask]
            missing = [raw.name for raw in sources if raw is not None and raw.name not in values]
            pending += missing
            if not missing:
                given = [None if raw is None else values[raw.name] for raw in sources]
                method = getattr(self, f"_{kind_of(layer).lower()}", None)
                assert method, f"the evaluator has no {kind_of(layer)} layer"
                results = method(owner, *given)
                for i, result in enumerate(results if isinstance(results, tuple) else [results]):
                    raw = layer.get_output(i)
                    values[raw.name] = self.checked(raw, result)
        return values[wanted]

    @staticmethod
    def checked(raw, value):
        assert FROM_TRT[raw.dtype] == value.dtype, f"{raw.name} is {raw.dtype}, not {value.dtype}"
        sizes = zip(raw.shape, value.shape, strict=True)
        assert all(a in (-1, b) for a, b in sizes), f"{raw.name} is {raw.shape}, not {value.shape}"
        return value

    def _constant(self, layer):
        dtype = FROM_TRT[layer.get_output(0).dtype]
        if dtype == torch.bfloat16:  # NumPy has no form for it
            value = self.interpreter.ctx.weight_refit_map[f"{layer.name} CONSTANT"]
        else:
            value = torch.from_numpy(np.array(layer.weights))
        return value.reshape(tuple(layer.shape))

    def _identity(self, layer, x):
        return x.to(FROM_TRT[layer.get_output(0).dtype])

    _cast = _identity

    def _shape(self, layer, x):
        return torch.tensor(x.shape, dtype=torch.int64)

    def _elementwise(self, layer, a, b):
        assert a.dim() == b.dim()
        return BINARY[layer.op.name](a, b)

    def _unary(self, layer, x):
        return (UNARY.get(layer.op.name) or getattr(torch, layer.op.name.lower()))(x)

    def _activation(self, layer, x):
        if layer.type.name == "CLIP":
            return x.clamp(layer.alpha, layer.beta)
        return ACTIVATIONS[layer.type.name](x)

    def _select(self, layer, condition, a, b):
        return torch.where(condition, a, b)

    def _concatenation(self, layer, *parts):
        return torch.cat(parts, layer.axis)

    def _shuffle(self, layer, x, shape=None):
        x = x.permute([layer.first_transpose[i] for i in range(x.dim())])
        if shape is not None:
            shape = shape.tolist()
        elif layer.reshape_dims is not None and layer.reshape_dims.__len__() >= 0:
            shape = list(layer.reshape_dims)
        if shape is not None:
            keep = layer.zero_is_placeholder
            x = x.reshape([x.shape[i] if keep and n == 0 else n for i, n in enumerate(shape)])
        return x.permute([layer.second_transpose[i] for i in range(x.dim())])

    def _unsqueeze(self, layer, x, axes):
        rank = x.dim() + axes.numel()
        return functools.reduce(
            torch.unsqueeze, sorted(a % rank for a in axes.flatten().tolist()), x
        )

    def _squeeze(self, layer, x, axes):
        return x.squeeze(axes.flatten().tolist())

    def _slice(self, layer, x, start=None, size=None, step=None, fill=None):
        start = list(layer.start) if start is None else start.tolist()
        size = list(layer.shape) if size is None else size.tolist()
        step = list(layer.stride) if step is None else step.tolist()
        assert min(size, default=0) >= 0, f"{layer.name} has the size {size}"
        if 0 in size:
            return x.new_empty(size)
        for dim in range(x.dim()):
            index = start[dim] + step[dim] * torch.arange(size[dim])
            index = index % x.shape[dim] if layer.mode.name == "WRAP" else index
            outside = (index < 0) | (index >= x.shape[dim])
            assert layer.mode.name == "FILL" or not outside.any(), f"{layer.name} is out of bounds"
            x = x.index_select(dim, index.clamp(0, x.shape[dim] - 1))
            x = x.index_fill(dim, outside.nonzero()[:, 0], 0 if fill is None else fill.item())
        return x

    def _fill(self, layer, shape=None, start=None, step=None):
        assert layer.operation.name == "LINSPACE"
        shape = list(layer.shape) if shape is None else shape.tolist()
        start, step = (
            (layer.alpha if start is None else start),
            (layer.beta if step is None else step),
        )
        grids = torch.meshgrid([torch.arange(n) for n in shape], indexing="ij")
        steps = torch.as_tensor(step).expand(len(shape))
        return (start + sum(map(torch.mul, grids, steps))).to(FROM_TRT[layer.get_output(0).dtype])

    def _gather(self, layer, x, index):
        dim, index = layer.axis, index.long()
        index = torch.where(index < 0, index + x.shape[dim], index)
        if layer.mode.name == "ELEMENT":
            return x.gather(dim, index)
        assert layer.mode.name == "DEFAULT"
        shape = (*x.shape[:dim], *index.shape, *x.shape[dim + 1 :])
        return x.index_select(dim, index.flatten()).reshape(shape)

    def _scatter(self, layer, x, index, updates):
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

    def _kv_cache_update(self, layer, cache, update, starts):
        for row, start in enumerate(starts.tolist()):
            cache[row, :, start : start + update.shape[2]] = update[row]
        return cache

    def _reduce(self, layer, x):
        dims, name = axes_of(layer.axes), layer.op.name
        if name == "PROD":
            return functools.reduce(lambda t, d: t.prod(d, layer.keep_dims), dims[::-1], x).to(
                x.dtype
            )
        return REDUCTIONS[name](x, dims, keepdim=layer.keep_dims).to(x.dtype)

    def _cumulative(self, layer, x, axis):
        assert not layer.reverse
        dim = int(axis)
        if layer.exclusive:
            x = torch.cat([torch.zeros_like(x.narrow(dim, 0, 1)), x], dim).narrow(
                dim, 0, x.shape[dim]
            )
        assert x.element_size() >= 4, "a scan would accumulate in its narrow type"
        return x.cumsum(dim, dtype=x.dtype)

    def _topk(self, layer, x, k=None):
        [dim] = axes_of(layer.axes)
        values, places = x.topk(layer.k if k is None else int(k), dim, layer.op.name == "MAX")
        return values, places.to(FROM_TRT[layer.get_output(1).dtype])

    def _softmax(self, layer, x):
        return x.softmax(*axes_of(layer.axes))

    def _matrix_multiply(self, layer, a, b):
        a, b = (t.mT if op.name == "TRANSPOSE" else t for t, op in ((a, layer.op0), (b, layer.op1)))
        return (a.float() @ b.float()).to(a.dtype)

    def _convolution(self, layer, x, kernel=None, bias=None):
        if kernel is None:
            kernel = torch.from_numpy(np.array(layer.kernel))
            kernel = kernel.reshape(layer.num_output_maps, -1, *layer.kernel_size_nd)
        if bias is None and np.array(layer.bias).size:
            bias = torch.from_numpy(np.array(layer.bias))
        sizes = (tuple(layer.stride_nd), tuple(layer.padding_nd), tuple(layer.dilation_nd))
        bias = None if bias is None else bias.float()
        return F.conv2d(x.float(), kernel.float(), bias, *sizes, layer.num_groups).to(x.dtype)

    def _normalization(self, layer, x, scale, shift):
        dims, wide = axes_of(layer.axes), x.float()
        if layer.num_groups > 1:
            assert list(dims) == list(range(2, x.dim()))
            assert scale.numel() == x.shape[1], "the evaluator has no scales for whole groups"
            dims, wide = [2], wide.unflatten(1, (layer.num_groups, -1)).flatten(2)
        centred = wide - wide.mean(dims, keepdim=True)
        rstd = (centred.square().mean(dims, keepdim=True) + layer.epsilon).rsqrt()
        return ((centred * rstd).reshape(x.shape) * scale + shift).to(x.dtype)

    def _attention_output(self, attention, q, k, v, mask):
        kind = getattr(attention, "causal_kind", None)
        causal = attention.causal if kind is None else kind.name != "NONE"
        mask = mask.float() if mask is not None and mask.is_floating_point() else mask
        wide = (t.float() for t in (q, k, v))
        attend = torch.ops.aten.scaled_dot_product_attention
        return attend(*wide, mask, is_causal=causal, scale=1).to(q.dtype)

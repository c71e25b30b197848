"""Runs a TensorRT network definition on the CPU, layer by layer, in the network's own types."""

import itertools

import numpy as np
import tensorrt as trt
import torch
from torch.utils._pytree import tree_leaves

from trt_patches import upstream
from trt_patches.fx.nodes import value_of
from trt_patches.network.dtypes import FROM_TRT

from . import layers, windows

FUNCTIONS = vars(layers) | vars(windows)


def layers_of(net):
    """get_layer gives a bare ILayer; changing its class shows its attributes."""
    classes = {name.lower(): name for name in dir(trt)}
    found = [net.get_layer(i) for i in range(net.num_layers)]
    for layer in found:
        kind = kind_of(layer).replace("_", "").lower()
        name = classes.get(f"i{kind}layer") or classes.get(f"iif{kind}layer")
        if name:
            layer.__class__ = getattr(trt, name)
    return found


def kind_of(layer):
    """An activation layer's own `type` hides this one."""
    return trt.ILayer.type.fget(layer).name


def checked(raw, value):
    assert FROM_TRT[raw.dtype] == value.dtype, f"{raw.name} is {raw.dtype}, not {value.dtype}"
    sizes = zip(raw.shape, value.shape, strict=True)
    assert all(a in (-1, b) for a, b in sizes), f"{raw.name} is {raw.shape}, not {value.shape}"
    return value


class Walker:
    """Computes on demand, since layers are not in topological order."""

    def __init__(self, net, recorded=None):
        self.layers, self.recorded = layers_of(net), recorded
        self.makers = {x.get_output(i).name: x for x in self.layers for i in range(x.num_outputs)}

    def compute(self, wanted, values):
        """`values` holds what is known, by the name of each tensor."""
        windows.RECORDED.set(self.recorded)
        pending = [wanted]
        while pending:
            if pending[-1] in values:
                pending.pop()
                continue
            layer = self.makers[pending[-1]]
            kind = kind_of(layer).lower()
            if own := getattr(self, f"_{kind}", None):
                values[pending[-1]] = checked(layer.get_output(0), own(layer, values))
                continue
            owner, sources = layer, [layer.get_input(i) for i in range(layer.num_inputs)]
            if kind == "attention_output":
                owner = layer.attention
                sources = [*map(owner.get_input, range(3)), owner.mask]
            missing = [raw.name for raw in sources if raw is not None and raw.name not in values]
            pending += missing
            if not missing:
                assert f"{kind}_layer" in FUNCTIONS, f"the evaluator has no {kind} layer"
                given = [None if raw is None else values[raw.name] for raw in sources]
                results = FUNCTIONS[f"{kind}_layer"](owner, *given)
                for i, result in enumerate(results if isinstance(results, tuple) else [results]):
                    values[layer.get_output(i).name] = checked(layer.get_output(i), result)
        return values[wanted]

    def _input(self, layer, number, values):
        return self.compute(layer.get_input(number).name, values)

    def _parts(self, kind, construct, like):
        found = (x for x in self.layers if kind_of(x) == kind)
        return [x for x in found if getattr(x, construct).name == getattr(like, construct).name]

    def _constant(self, layer, values):
        if FROM_TRT[layer.get_output(0).dtype] == torch.bfloat16:  # NumPy has no form for it
            value = self.recorded[f"{layer.name} CONSTANT"]
        else:
            value = torch.from_numpy(np.array(layer.weights))
        return value.reshape(tuple(layer.shape))

    def _conditional_input(self, layer, values):
        return self._input(layer, 0, values)

    def _conditional_output(self, layer, values):
        [condition] = self._parts("CONDITION", "conditional", layer)
        return self._input(layer, 0 if self._input(condition, 0, values) else 1, values)

    def _loop_output(self, layer, values):
        limits, carriers = (self._parts(k, "loop", layer) for k in ("TRIP_LIMIT", "RECURRENCE"))
        carried = {x.get_output(0).name: self._input(x, 0, values) for x in carriers}
        results = []
        for trip in itertools.count():
            inside = values | carried
            if not all(self._goes_on(limit, trip, inside) for limit in limits):
                break
            for x in self._parts("ITERATOR", "loop", layer):
                step = -1 - trip if x.reverse else trip
                inside[x.get_output(0).name] = self._input(x, 0, values).select(x.axis, step)
            results.append(self._input(layer, 0, inside))
            carried = {x.get_output(0).name: self._input(x, 1, inside) for x in carriers}
        if layer.kind.name == "LAST_VALUE":
            return self._input(layer, 0, inside)
        return torch.stack(results[:: -1 if layer.kind.name == "REVERSE" else 1], layer.axis)

    def _goes_on(self, limit, trip, values):
        value = self._input(limit, 0, values)
        return trip < value if limit.kind.name == "COUNT" else bool(value)


PICKLED = []


def unpickled(number):
    return PICKLED[number]


class Evaluator(torch.nn.Module):
    """Stands where the engine would, in a compiled module."""

    def __init__(self, interpreter, engine):
        super().__init__()
        self.interpreter, self.plan = interpreter, engine
        self.net = interpreter.ctx.net
        self.walker = Walker(self.net, interpreter.ctx.weight_refit_map)
        self.aliased_io = dict(getattr(interpreter, "_aliased_io", {}))
        self.settings = interpreter.compilation_settings

    def __deepcopy__(self, memo):
        return self

    def __reduce__(self):
        """A pickle can be loaded only in this process."""
        PICKLED.append(self)
        return unpickled, (len(PICKLED) - 1,)

    def tensors_for(self, inputs):
        assert len(inputs) == self.net.num_inputs
        values = {}
        for i, (value, spec) in enumerate(zip(inputs, self.interpreter.input_specs, strict=True)):
            raw, value = self.net.get_input(i), torch.as_tensor(value)
            value = value.reshape(1) if spec.is_shape_tensor else value
            sizes = value.tolist() if spec.is_shape_tensor else value.shape
            if isinstance(spec.shape, dict):
                ends = zip(spec.shape["min_shape"], sizes, spec.shape["max_shape"], strict=True)
                assert all(low <= n <= high for low, n, high in ends), f"{sizes} is outside {spec}"
            values[raw.name] = checked(raw, value.contiguous())  # as the runtimes do
        names = [self.net.get_output(i).name for i in range(self.net.num_outputs)]
        with torch.autocast("cpu", enabled=False):  # an engine knows no autocast and no strides
            while names and names[-1] in self.aliased_io:
                self.walker.compute(names.pop(), values)
            results = [self.walker.compute(name, values).detach() for name in names]
        return [x.clone(memory_format=torch.contiguous_format) for x in results]

    def forward(self, *inputs):
        outputs = self.tensors_for(inputs)
        if upstream.at_least("2.15"):  # its runtime gives sizes as numbers
            records = tree_leaves(value_of(self.interpreter.module.graph.output_node().args))
            sizes = [isinstance(record, (torch.SymInt, torch.SymFloat)) for record in records]
            outputs = [t.item() if size else t for t, size in zip(outputs, sizes, strict=False)]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

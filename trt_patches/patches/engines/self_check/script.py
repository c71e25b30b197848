"""A script that shows an engine's fault with only PyTorch and Torch-TensorRT."""

from __future__ import annotations

import operator
import re
import textwrap
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trt_patches import upstream
from trt_patches.fx.nodes import is_dynamic, value_of
from trt_patches.mending.partition import Partition
from trt_patches.upstream import compiled as stock
from trt_patches.upstream.specialization import SPECIALIZED

from .trial import Call, Failure

_MOST_LITERAL = 16  # elements
_TEMPLATE = '''"""{failure}

Seen with torch {torch}, Torch-TensorRT {release} and TensorRT {tensorrt}.
The weights and the inputs here are random, with the ranges of the real ones.
"""

import math
import operator
from math import inf, nan

import torch
import torch_tensorrt
from torch import device
from torch.export import Dim

torch.manual_seed(0)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__(){weights}

{forward}


model = Model().to({device!r})
samples = [{samples}
]
samples = [tuple(x.to({device!r}) if torch.is_tensor(x) else x for x in s) for s in samples]
program = torch.export.export(model, samples[0], dynamic_shapes=[{ranges}])
compiled = torch_tensorrt.dynamo.compile(program, arg_inputs=samples[0], {options})
with {modes}:
    for sample in samples:
        for got, want in zip(compiled(*sample), model(*sample)):
            limit = 0.05 * want.float().nan_to_num(0, 0, 0).abs().mean().item()
            torch.testing.assert_close(got, want, rtol=0.05, atol=limit, equal_nan=True)
'''
_SPECIALIZED = 'torch_tensorrt.runtime.set_dynamic_shapes_kernel_strategy(compiled, "eager")'


def script(part: Partition, calls: Sequence[Call], failure: Failure) -> str:
    """It holds none of the user's data but the smallest constants."""
    graph, weights = part.copy().module.graph, ""
    for node in graph.find_nodes(op="get_attr"):
        value, node.target = operator.attrgetter(node.target)(part.module), node.name
        weights += f"\n        self.register_buffer({node.name!r}, {_made_up(value, True)})"
    forward = re.sub(r";  .* = None", "", graph.python_code("self").src)
    samples = (", ".join(_made_up(value, False) for value in call.inputs) for call in calls)
    inputs = graph.find_nodes(op="placeholder")
    can_specialize = failure.kernels == SPECIALIZED and upstream.does("runtime settings")
    return _TEMPLATE.format(
        failure=textwrap.fill(f"The engine is wrong {failure}", 96).replace("\\", "/"),
        torch=torch.__version__,
        release=upstream.release(),
        tensorrt=upstream.tensorrt_version(),
        weights=weights,
        forward=textwrap.indent(forward[forward.index("def forward") :].strip(), "    "),
        device=stock.device_of(part.settings).type,
        samples="".join(f"\n    [{sample}]," for sample in samples),
        ranges=", ".join(map(_ranges, map(value_of, inputs), part.specs)),
        options=", ".join(f"{name}={value!r}" for name, value in _options(part.settings).items()),
        modes=", ".join(["torch.no_grad()", *[_SPECIALIZED] * can_specialize]),
    )


def _made_up(value: Any, is_weight: bool) -> str:
    if not isinstance(value, Tensor):
        return repr(value) if isinstance(value, (int, float)) else "None"
    shape = list(value.shape)
    if not value.numel():
        return f"torch.zeros({shape}, dtype={value.dtype})"
    if is_weight and value.numel() <= _MOST_LITERAL:
        return f"torch.tensor({value.tolist()}, dtype={value.dtype})"
    low, high = value.double().nan_to_num(0).aminmax()
    if not value.is_floating_point():
        return f"torch.randint({int(low)}, {int(high) + 1}, {shape}).to({value.dtype})"
    if low >= 0 or high <= 0:
        return f"torch.empty({shape}).uniform_({low:.3g}, {high:.3g}).to({value.dtype})"
    return f"(torch.randn({shape}) * {value.double().nan_to_num(0).std():.3g}).to({value.dtype})"


def _ranges(recorded: Any, spec: Any) -> str:
    if not isinstance(spec.shape, dict):
        return "None"
    ends = zip(spec.shape["min_shape"], spec.shape["max_shape"], strict=True)
    dims = [f"Dim.DYNAMIC(min={low}, max={high})" for low, high in ends]
    if not isinstance(recorded, Tensor):
        return dims[0]
    axes = (f"{axis}: {dims[axis]}" for axis, size in enumerate(recorded.shape) if is_dynamic(size))
    return f"{{{', '.join(axes)}}}"


def _options(settings: Any) -> dict[str, Any]:
    """Those plain values that are not the defaults, and that act on a graph after lowering."""
    parameters = upstream.signature("dynamo.compile").parameters
    given = {name: getattr(settings, name, entry.default) for name, entry in parameters.items()}
    changed = {
        name: value
        for name, value in given.items()
        if isinstance(value, (int, str, list)) and value != parameters[name].default and value != []
        if not re.search("autocast|_path|require_full", name)
    }
    return changed | {"min_block_size": 1}

"""The layers that slide over or sample an image, as in `layers.py`."""

import math
from contextvars import ContextVar

import numpy as np
import torch
import torch.nn.functional as F

RECORDED = ContextVar("recorded")


def _weights(layer, name):
    """bfloat16 has no NumPy form, so that is read from Torch-TensorRT's record."""
    value = getattr(layer, name)
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy())
    return RECORDED.get()[f"{layer.name} {name.upper()}"] if value.size else torch.empty(0)


def _padded(layer, x, extra=None, value=0.0):
    extra = extra or [0] * len(layer.pre_padding)
    ends = zip(layer.pre_padding, layer.post_padding, extra, strict=True)
    pads = [n for before, after, more in reversed(list(ends)) for n in (before, after + more)]
    return F.pad(x, pads, value=value)


def _bias(layer, bias):
    if bias is None and _weights(layer, "bias").numel():
        bias = _weights(layer, "bias")
    return None if bias is None else bias.float().flatten()


def convolution_layer(layer, x, kernel=None, bias=None):
    if kernel is None:
        kernel = _weights(layer, "kernel").reshape(layer.num_output_maps, -1, *layer.kernel_size_nd)
    convolve = F.conv2d if len(layer.stride_nd) == 2 else F.conv3d
    steps = tuple(layer.stride_nd), 0, tuple(layer.dilation_nd), layer.num_groups
    return convolve(_padded(layer, x.float()), kernel.float(), _bias(layer, bias), *steps).to(
        x.dtype
    )


def deconvolution_layer(layer, x, kernel=None, bias=None):
    if kernel is None:
        kernel = _weights(layer, "kernel").reshape(x.shape[1], -1, *layer.kernel_size_nd)
    spread = F.conv_transpose2d if len(layer.stride_nd) == 2 else F.conv_transpose3d
    steps = tuple(layer.stride_nd), 0, 0, layer.num_groups, tuple(layer.dilation_nd)
    y = spread(x.float(), kernel.float(), None, *steps)
    ends = list(zip(layer.pre_padding, layer.post_padding, strict=True))
    y = F.pad(y, [-n for pair in reversed(ends) for n in pair])
    bias = _bias(layer, bias)
    return (y if bias is None else y + bias.reshape(-1, *[1] * len(ends))).to(x.dtype)


def pooling_layer(layer, x):
    window, stride = tuple(layer.window_size_nd), tuple(layer.stride_nd)
    sizes = zip(x.shape[-len(window) :], layer.pre_padding, layer.post_padding, strict=True)
    spans = [sum(parts) - k for parts, k in zip(sizes, window, strict=True)]
    rounds_up = layer.padding_mode.name == "EXPLICIT_ROUND_UP"
    extra = [-span % step * rounds_up for span, step in zip(spans, stride, strict=True)]

    def windows(t, value):
        t = _padded(layer, t, extra, value)
        for size, step in zip(window, stride, strict=True):
            t = t.unfold(-len(window), size, step)
        return t.flatten(-len(window))

    if layer.type.name == "MAX":
        numbers = x.float().masked_fill(x.isnan(), -math.inf)  # the kernel passes over a NaN
        return windows(numbers, -math.inf).amax(-1).to(x.dtype)
    counts = windows(torch.ones(x.shape), float(not layer.average_count_excludes_padding)).sum(-1)
    return (windows(x.float(), 0).sum(-1) / counts).to(x.dtype)


def scale_layer(layer, x):
    def parameter(name, neutral):
        value = _weights(layer, name).float()
        per_channel = value.reshape(-1, *[1] * (x.dim() - 1 - layer.channel_axis))
        return per_channel if value.numel() else neutral

    y = x.float() * parameter("scale", 1) + parameter("shift", 0)
    return (y ** parameter("power", 1)).to(x.dtype)


def grid_sample_layer(layer, x, grid):
    mode = {"NEAREST": "nearest", "LINEAR": "bilinear", "CUBIC": "bicubic"}
    outside = {"FILL": "zeros", "CLAMP": "border", "REFLECT": "reflection"}
    how = mode[layer.interpolation_mode.name], outside[layer.sample_mode.name], layer.align_corners
    return F.grid_sample(x.float(), grid.float(), *how).to(x.dtype)


def resize_layer(layer, x, shape=None):
    if shape is not None:
        shape = shape.tolist()
    elif len(layer.scales):
        shape = [int(n * scale) for n, scale in zip(x.shape, layer.scales, strict=True)]
    y = x.float() if x.is_floating_point() else x
    for dim, count in enumerate(list(layer.shape) if shape is None else shape):
        if count != x.shape[dim]:
            y = _resized(layer, y.movedim(dim, -1), count).movedim(-1, dim)
    return y.to(x.dtype)


def _resized(layer, x, count):
    size, place = x.shape[-1], torch.arange(count, dtype=torch.float64)
    source = {
        "ASYMMETRIC": place * size / count,
        "ALIGN_CORNERS": place * (size - 1) / max(count - 1, 1),
        "HALF_PIXEL": (place + 0.5) * size / count - 0.5,
    }[layer.coordinate_transformation.name]
    if count == 1 and layer.selector_for_single_pixel.name == "UPPER":
        source = source * 0
    below, mode = source.floor(), layer.resize_mode.name

    def tap(offset):
        return x[..., (below.long() + offset).clamp(0, size - 1)]

    if mode == "NEAREST":
        assert layer.nearest_rounding.name == "FLOOR"
        return tap(0)
    part = (source - below).float()
    if mode == "LINEAR":
        return tap(0) * (1 - part) + tap(1) * part
    a, total = layer.cubic_coeff, 0
    for offset in range(-1, 3):
        d = (part - offset).abs()
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
        total = total + tap(offset) * torch.where(d <= 1, near, far)
    return total

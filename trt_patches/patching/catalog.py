"""Every patch, declared once. The names are stable; docs/patches.md is generated from here."""

from __future__ import annotations

from dataclasses import dataclass

RELEASES = ("2.11", "2.12", "2.13", "2.14", "2.15")


@dataclass(frozen=True)
class Patch:
    name: str
    module: str  # of this package; its install(edits) makes the changes
    fault: str
    fix: str
    releases: tuple[str, ...] = RELEASES  # those that have the fault


def _through(last: str) -> tuple[str, ...]:
    return RELEASES[: RELEASES.index(last) + 1]


# Where two patches intercept one function, the later one sees the call first.
PATCHES = (
    Patch(
        "cumsum",
        "patches.operators.cumsum",
        "Through 2.14 a float32 loop: inexact, mistyped and slow. On 2.15 the input is not rounded "
        "to `dtype` first, and long rows and other axes are slow.",
        "The cumulative layer in PyTorch's types: blocked for long rows, transposed for other "
        "axes, and plain sums for small tensors.",
    ),
    Patch(
        "layer_norm",
        "patches.operators.layer_norm",
        "Using the mean or rstd crashes, and float32 weights of a half input are rounded.",
        "The normalization layer with float32 arithmetic, and real statistics.",
    ),
    Patch(
        "group_norm",
        "patches.operators.group_norm",
        "Using the mean or rstd crashes, and the affine step runs in half precision.",
        "Statistics and affine step in float32.",
    ),
    Patch(
        "rms_norm",
        "patches.operators.rms_norm",
        "The fused form squares in half precision, which overflows through 2.14, and takes 1e-5 "
        "for the default epsilon.",
        "PyTorch's own float32 formula.",
    ),
    Patch(
        "index_put",
        "patches.operators.index_put",
        "Broadcast values and gaps between indices give wrong values or crash; masks and "
        "`accumulate` fall back, crash or lose repeated indices; a dynamic engine drops writes "
        "when the indices outnumber the rows.",
        "Scatters whole rows, selects by mask, and adds repeated indices up first.",
    ),
    Patch(
        "index",
        "patches.operators.index",
        "With several index tensors, a negative index reads the wrong element.",
        "Counts each index from the front before merging them.",
    ),
    Patch(
        "scatter",
        "patches.operators.scatter",
        "Slice, select, masked and scalar assignment fail with dynamic sizes or steps, and from "
        "2.14 an out-of-place cache write changes the caller's tensor.",
        "Converters for `slice_scatter`, `select_scatter`, `index_copy`, `scatter`, `scatter_add`, "
        "`masked_scatter`, `copy` and `empty`.",
    ),
    Patch(
        "where",
        "patches.operators.where",
        "`where` and `masked_fill` cut int64 values down to int32, and through 2.13 bfloat16 "
        "values too.",
        "Selects in PyTorch's type.",
    ),
    Patch(
        "slice",
        "patches.operators.slice",
        "Negative and out-of-range bounds fail or read out of bounds on dynamic axes.",
        "Python's clamping, at run time where the size ranges do not decide it.",
    ),
    Patch(
        "expand",
        "patches.operators.expand",
        "A size that is 1 only at run time is not broadcast.",
        "The stride is chosen at run time.",
        _through("2.14"),
    ),
    Patch(
        "repeat",
        "patches.operators.repeat",
        "Dynamic repeat counts crash.",
        "A broadcast and a reshape.",
        ("2.14", "2.15"),
    ),
    Patch(
        "arange",
        "patches.operators.arange",
        "With symbolic bounds: wrong lengths and types, and failed builds for half types, "
        "fractional steps and values beyond int32.",
        "An exact length, and values computed in int64 or float32.",
    ),
    Patch(
        "gather",
        "patches.operators.gather",
        "With dynamic shapes it runs in PyTorch, which splits the engine.",
        "The gather layer for any shape.",
        _through("2.14"),
    ),
    Patch(
        "cat",
        "patches.operators.cat",
        "An empty tensor among the parts, as a growing cache has at first, splits the engine.",
        "Leaves it out.",
        _through("2.14"),
    ),
    Patch(
        "sort",
        "patches.operators.sort",
        "Sorting along the default axis, or sorting a scalar, crashes.",
        "Names the last axis, and leaves a scalar to PyTorch.",
        _through("2.13"),
    ),
    Patch(
        "half_division",
        "patches.operators.half_division",
        "On TensorRT-RTX before 1.6, a float16 division by a tiny divisor overflows, so that "
        "`0 / 1e-6` is NaN.",
        "Divides in float32.",
        _through("2.13"),
    ),
    Patch(
        "launches",
        "patches.engines.launches",
        "When TensorRT refuses to launch an engine, as it does if an output is empty, the outputs "
        "are garbage and nothing is raised.",
        "In the Python runtime, binds empty outputs and raises on a refusal. For the C++ runtime, "
        "warns of an output that can be empty.",
        _through("2.14"),
    ),
    Patch(
        "empty_operands",
        "patches.operators.empty_operands",
        "Arithmetic on an empty tensor, such as an empty slice, or flipping one fails the build.",
        "Broadcasts a size of 0 like any other, and skips the flip.",
    ),
    Patch(
        "partition_edges",
        "patches.engines.partition_edges",
        "A clone or cast at the edge of an engine aborts the build or falls back. Through 2.14 a "
        "scalar output gains an axis, a size reaches PyTorch as a tensor, and an output that "
        "repeats or is an input is lost.",
        "Converts them, and gives every output a tensor of its own, with PyTorch's type and rank.",
    ),
    Patch(
        "full_compilation",
        "patches.engines.full_compilation",
        "`require_full_compilation` returns a bare engine module, which flattens nested outputs "
        "and cannot be saved.",
        "Returns the usual graph module around the engine.",
        ("2.15",),
    ),
    Patch(
        "data_dependent",
        "patches.lowering.data_dependent",
        "On TensorRT-RTX `nonzero` and a float from `.item()` abort the build through 2.14, and a "
        "size with no upper bound gets an unusable profile.",
        "Runs those nodes in PyTorch.",
    ),
    Patch(
        "whole_attention",
        "patches.lowering.whole_attention",
        "Half-precision attention, once traced to one of PyTorch's kernels, can give an engine "
        "that does not launch.",
        "Converts it whole, as later releases do.",
        ("2.11",),
    ),
    Patch(
        "attention_heads",
        "patches.operators.attention_heads",
        "With dynamic sizes, attention fails the build if the query's number of heads was written "
        "as -1 and the key's was not, as in grouped-query models.",
        "Gives TensorRT the number that PyTorch recorded.",
        _through("2.13"),
    ),
    Patch(
        "attention_sizes",
        "patches.lowering.attention_sizes",
        "Float32 attention with a mask fixes every dynamic size to the example's.",
        "Traces its decomposition with the sizes left symbolic.",
        ("2.15",),
    ),
    Patch(
        "grid_tables",
        "patches.lowering.grid_tables",
        "Joining tables that are expanded over a grid, as for video rotary angles, is slow.",
        "Stores each table once, and selects among them.",
    ),
    Patch(
        "write_back",
        "patches.lowering.write_back",
        "Writes to inputs and buffers are silently dropped, and from 2.12 torch.compile drops the "
        "clone that should shield a tensor from a write.",
        "Replays each write after the engines, at the cost of the update.",
    ),
    Patch(
        "item",
        "patches.lowering.item",
        "Under torch.compile, a Python float that varies, or a captured `.item()` of an input or a "
        "buffer, keeps one value for good.",
        "Compiles again for another float, and reads `.item()` at each call.",
        RELEASES[1:],
    ),
    Patch(
        "mixed_precision",
        "patches.lowering.mixed_precision",
        "Autocast crashes on dynamic sizes, casts indices, and rounds rotary angles and the inputs "
        "of norms.",
        "Half precision for matrix products, convolutions and attention, found by data flow.",
    ),
    Patch(
        "alias",
        "patches.lowering.alias",
        "Returning a view of a whole tensor, such as `y[:, :]`, fails in tracing if the model "
        "wrote to that tensor.",
        "Drops the view after tracing instead of during it.",
        _through("2.14"),
    ),
    Patch(
        "size_ranges",
        "patches.lowering.size_ranges",
        "Writing to a slice, as in `y[:, 1:] = 0`, narrows the exported range of a size, so the "
        "engine refuses inputs for which the slice is short.",
        "Forgets what tracing assumes only to lay tensors out.",
    ),
    Patch(
        "attention_mask",
        "patches.entry.attention_mask",
        "`attn_bias_is_causal` defaults to True, which turns a padding mask into a causal one.",
        'The default becomes "proven" where the release has it, else False.',
    ),
    Patch(
        "torchscript",
        "patches.entry.torchscript",
        'A TorchScript module is refused with `ir="dynamo"`, and otherwise goes to a frontend that '
        "is not patched.",
        "Converts it to an exported program, or warns.",
    ),
    Patch(
        "options",
        "patches.entry.options",
        "Old options crash or are silently ignored, as are misspelt ones.",
        "Translates them, with a warning that gives the modern spelling.",
    ),
    Patch(
        "engine_cache",
        "patches.engines.engine_cache",
        "The cache key ignores which converters built the engine, and through 2.14 the arguments "
        "of nodes.",
        "Adds this library's version, the active patches and the arguments to the key.",
    ),
    Patch(
        "build_errors",
        "patches.engines.build_errors",
        "A failed build raises an error that names no node.",
        "Names the nodes, their shapes and TensorRT's own message.",
    ),
)

NAMES = tuple(patch.name for patch in PATCHES)

"""PyTorch's own samples for every patched operator. `--all-samples` takes all of them."""

import random

import pytest
import torch
from support.harness import DEVICE, as_module, check, export, on_device, seen
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import PendingUnbackedSymbolNotFound
from torch.utils._pytree import tree_flatten, tree_unflatten

pytest.importorskip("expecttest", reason="PyTorch's OpInfo needs it")
from torch.testing._internal.common_methods_invocations import op_db

OPERATORS = """
    cumsum native_layer_norm nn.functional.layer_norm nn.functional.group_norm
    nn.functional.rms_norm index_put index_add index_copy index_fill masked_scatter scatter
    scatter_add slice_scatter select_scatter slice narrow expand repeat arange gather
""".split()
DTYPES = [torch.float32, torch.int64, torch.float16, torch.bfloat16, torch.int32, torch.bool]
QUICK = 2  # samples for each operator, each way
# From export, for narrow from a tensor and for a symbolic arange from a bool.
NOT_EXPORTABLE = (PendingUnbackedSymbolNotFound, TypeError)


def samples_of(name, everything):
    [op] = [op for op in op_db if op.name == name and not op.variant_test_name]
    dtypes = [dtype for dtype in DTYPES if op.supports_dtype(dtype, DEVICE)]
    # Not `op.sample_inputs`, which spends longer walking the call stack than a build takes.
    found = [(op, s) for dtype in dtypes for s in op.sample_inputs_func(op, DEVICE, dtype, False)]
    return found if everything else random.Random(0).sample(found, QUICK)


@pytest.mark.once
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.sample(8)
def test_samples(name, dynamic, request):
    failures, built = [], 0
    for op, sample in samples_of(name, request.config.getoption("--all-samples")):
        try:
            check_sample(op, sample, dynamic)
        except Exception as error:
            failures.append(f"{sample.summary()}: {type(error).__name__}: {str(error)[:600]}")
        built += bool(seen.layers)
    assert not failures, "\n".join(failures)
    assert built


def check_sample(op, sample, dynamic):
    leaves, spec = tree_flatten((sample.input, tuple(sample.args), sample.kwargs))
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def model(*tensors):
        given = dict(zip(places, tensors, strict=False))
        first, args, kwargs = tree_unflatten(
            [given.get(i, leaf) for i, leaf in enumerate(leaves)], spec
        )
        if op.name == "arange":  # a constant one never reaches a converter
            zero = tensors[0].shape[0] - 5
            first, args = (first, (args[0] + zero, *args[1:])) if args else (first + zero, args)
            return op(first, *args, **kwargs | {"device": DEVICE}), tensors[0] + 1
        return op(first, *args, **kwargs)

    inputs = tuple(leaves[i].contiguous() for i in places) or (torch.zeros(5),)
    shapes = (
        [dict.fromkeys(range(t.dim()), Dim.AUTO(max=max((16, *t.shape)))) for t in inputs]
        if dynamic
        else None
    )
    try:
        check(model, [inputs], shapes, pytorch=None)
    except NOT_EXPORTABLE:
        if exports(model, inputs, shapes):
            raise


def exports(model, inputs, shapes):
    try:
        export(as_module(model), on_device(inputs), shapes)
    except NOT_EXPORTABLE:
        return False
    return True

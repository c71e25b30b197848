"""Saves and loads as a user does. With no GPU, a token in the file stands for each engine."""

import importlib
import io

import pytest
import torch

from .harness import GPU, evaluator, torch_tensorrt, upstream

loading = importlib.import_module("trt_patches.patches.entry.saving.loading")
_evaluators = []


def _token(number):
    """A C++ object that can be pickled, as an engine is, but one that needs no GPU."""
    return torch.ops.quantized.linear_prepack_fp16(torch.ones(1, 1), torch.tensor([float(number)]))


def _evaluate(inputs, token):
    _, number = torch.ops.quantized.linear_unpack_fp16(token)
    assert all(isinstance(x, torch.Tensor) and x.is_contiguous() for x in inputs)
    return _evaluators[int(number)].tensors_for(inputs)


def save(compiled, path, **settings):
    has_the_operator = hasattr(torch.ops.tensorrt, "execute_engine")  # the sources of 2.12 lack it
    if not has_the_operator or (GPU and not upstream.hook("features").torch_tensorrt_runtime):
        pytest.skip("saving needs the C++ runtime")
    modules = [m for m in compiled.modules() if isinstance(m, evaluator.Evaluator)]
    for module in modules:
        module.engine = _token(len(_evaluators))
        _evaluators.append(module)
    try:
        torch_tensorrt.save(compiled, path, **settings)
    finally:
        for module in modules:
            del module.engine


def _execute(module, *inputs):
    results = _evaluate(inputs, module.engine)
    return results[0] if module.num_user_outputs == 1 else tuple(results)


if not GPU:
    loading.LoadedEngine.forward = _execute


def load(path):
    module = torch.export.load(path).module()
    for part in () if GPU else getattr(module, "parts", [module]):
        for node in part.graph.nodes:
            if str(node.target).startswith("tensorrt.execute_engine"):
                node.target = _evaluate
        part.recompile()
    return module


def reloaded(compiled, **settings):
    save(compiled, file := io.BytesIO(), **settings)
    return load(io.BytesIO(file.getvalue()))

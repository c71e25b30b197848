"""With no GPU, the evaluator multiplies as TensorRT-RTX does on Hopper."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from trt_patches import upstream
from trt_patches.fx.families import multiplies_matrices

from . import evaluator
from .harness import GPU


def as_on_hopper(monkeypatch):
    if not GPU:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
        forward = evaluator.Evaluator.forward
        monkeypatch.setattr(evaluator.Evaluator, "forward", lambda *a: in_tf32(forward, *a))
    if not upstream.always_takes_tf32():
        pytest.skip("this GPU is not known to have the fault")


class RoundFactors(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if multiplies_matrices(func):
            args = *tree_map_only(torch.Tensor, _rounded, args[:2]), *args[2:]
        return func(*args, **(kwargs or {}))


def in_tf32(function, *args):
    with RoundFactors():
        return function(*args)


def _rounded(x):
    return (x.view(torch.int32) + 4096 & -8192).view(x.dtype)

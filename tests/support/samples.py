"""Samples and models that several tests share."""

import torch

from .harness import assigned, dim, rand

GRIDS = [(rand(b, n, 4),) for b, n in ((3, 12), (2, 9), (8, 33))]
BOTH = [{0: dim("b", 2, 8), 1: dim("n", 9, 33)}]
FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def affine(module):
    for parameter in module.parameters():
        parameter.data.normal_()
    return module


ALL = slice(None)


def assign(key):
    def model(x, values, *indices):
        return assigned(x, key(*indices), values)

    return model


def masks(*shape):
    return [rand(*shape, dtype=torch.bool), torch.ones(shape).bool(), torch.zeros(shape).bool()]

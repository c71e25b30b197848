import torch
from support.harness import check, rand

import trt_patches


def test_indices_do_not_overflow_in_stock_arithmetic():
    trt_patches.apply(only="result_types")
    check(lambda x: x.topk(3).indices * 2**30, [(rand(4, 9),)])


def test_a_scalar_does_not_broadcast_as_a_vector():
    check(lambda x: torch.stack([x.sum() + 1, x.mean() * 2]), [(rand(4, 9).round(),)])

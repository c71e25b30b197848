"""Any choice of patches is at least as right as stock: each patch alone, and each left out."""

import functools
import random

import pytest
import torch
from support.harness import GPU

import trt_patches
from trt_patches.check.judge import all_cases, judge
from trt_patches.patching.case import Case
from trt_patches.patching.catalog import NAMES

pytestmark = pytest.mark.filterwarnings("ignore::trt_patches.PatchWarning")


def copy_key(cache, position, key):
    cache.index_copy_(2, position, key)
    return cache.sum(-1) * 2


def assign_key(cache, position, key):
    cache[:, :, 3:4] = key
    return cache.sum(-1) * position


class Cache(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(1, 4, 8, 16))

    def forward(self, position, key):
        return copy_key(self.keys, position, key)


STEPS = [(torch.tensor([n]), torch.full((1, 4, 1, 16), n + 1.0)) for n in (3, 1)]
WITH_CACHE = [(torch.zeros(1, 4, 8, 16), *step) for step in STEPS]
WRITES = [
    Case("index_copy_", copy_key, WITH_CACHE),
    Case("slice assignment", assign_key, WITH_CACHE),
    Case("a buffer", Cache(), STEPS),
    Case("under torch.compile", copy_key, WITH_CACHE, frontend="torch.compile"),
]
CASES = WRITES + [
    c for _, c in all_cases() if not (c.inspect or c.is_fatal) and (GPU or not c.needs_gpu)
]


def is_right(case):
    return judge(case, engines_run=True).verdict in ("ok", "fallback")


@functools.cache
def right_on_stock(number):
    with trt_patches.disabled():
        return is_right(CASES[number])


@pytest.mark.parametrize("choice", ["only", "skip"])
@pytest.mark.parametrize("name", NAMES)
def test_no_worse_than_stock(name, choice, request):
    numbers = range(len(CASES))
    if not request.config.getoption("--all-samples"):
        writes = numbers[: len(WRITES)] if name in ("scatter", "write_back") else []
        draw = random.Random(name + choice)
        numbers = [*writes, *draw.sample(numbers, draw.random() < 0.1)]
        if not numbers:
            pytest.skip("needs --all-samples")
    trt_patches.apply(**{choice: name})
    assert not [CASES[n].name for n in numbers if not is_right(CASES[n]) and right_on_stock(n)]

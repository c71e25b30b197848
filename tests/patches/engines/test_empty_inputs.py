import pytest
import torch
import torch.nn.functional as F
from support.harness import (
    DEVICE,
    OPTIONS,
    RELEASE,
    as_module,
    check,
    compile_model,
    dim,
    is_applied,
    rand,
    torch_tensorrt,
    upstream,
)


def step(past, token):
    seen = past.shape[3]
    positions = torch.arange(seen, seen + token.shape[2], device=token.device)
    keys, values = (torch.cat([past[i], token + positions[:, None] / 8], 2) for i in range(2))
    mask = torch.arange(keys.shape[2], device=token.device) <= positions[:, None]
    return (token @ keys.mT).masked_fill(~mask, -1e4).softmax(-1) @ values, keys


@pytest.mark.parametrize("split", [False, True])
def test_a_cache_that_starts_empty(split):
    samples = [(rand(2, 1, 2, m, 4), rand(1, 2, n, 4)) for m, n in ((3, 2), (0, 1), (0, 5), (8, 1))]
    options = {"torch_executed_ops": {"torch.ops.aten.cat.default"}} if split else {}
    sizes = [{3: dim("past", 0, 8)}, {2: dim("new", 1, 5)}]
    is_skipped = is_applied("launches") and upstream.runs_in_cpp(None)  # with an empty output
    left = ["cat", *["select"] * is_skipped] * split
    check(step, samples, sizes, pytorch=left, atol=5e-3, **options)


@pytest.mark.skipif(RELEASE in ("2.11", "2.12"), reason="Input turns 0 into 1 there")
def test_the_top_level_entry_point():
    past = torch_tensorrt.Input(min_shape=(0, 4), opt_shape=(3, 4), max_shape=(8, 4))
    model, new = as_module(lambda a, b: torch.cat([a, b]).cumsum(0)), rand(2, 4).to(DEVICE)
    compiled = torch_tensorrt.compile(model, inputs=[past, new], **OPTIONS)
    torch.testing.assert_close(compiled(new[:0], new), new.cumsum(0))


def test_elsewhere_an_empty_input_is_refused_by_name():
    compiled = compile_model(lambda x: F.softmax(x, 1), (rand(3, 4),), [{0: dim("n", 0, 8)}])
    with pytest.raises(ValueError, match="axis 0 must be from 1 to 8"):
        compiled(rand(0, 4).to(DEVICE))

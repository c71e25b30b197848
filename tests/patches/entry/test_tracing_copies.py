"""At some sizes `contiguous` and `reshape` give a view, and a write then reaches the original."""

import pytest
import torch
from support.harness import DEVICE, OPTIONS, as_module, dim, export, rand, torch_tensorrt
from torch.fx import GraphModule

LENGTHS = torch_tensorrt.Input(min_shape=(1, 4), opt_shape=(5, 4), max_shape=(8, 4))


def to_an_input(x):
    return x.T.contiguous().add_(1) * 2


def to_the_original(x):
    y = x * 2
    flat = y.T.reshape(-1)
    y += 1
    return flat * 3


def in_a_block(x):
    y = x * 2
    with torch.autocast(x.device.type, enabled=False):
        z = y.T.contiguous()
    return z.relu_().T + y


def after_halving(x):
    y = x[::2] * 2
    return y.T.contiguous().relu_().T + y


def to_a_whole_slice(x):
    table = x.new_ones(4, 8)
    return table[:, : len(x)].contiguous().add_(x.T) + table.sum()


def assert_like_eager(model, compiled, lengths):
    for length in lengths:
        x = rand(length, 4).to(DEVICE)
        ours, theirs = x.clone(), x.clone()
        torch.testing.assert_close((compiled(ours), ours), (model(theirs), theirs))


@pytest.mark.parametrize(
    "model", [to_an_input, to_the_original, in_a_block, after_halving, to_a_whole_slice]
)
def test_a_write_reaches_what_it_does_in_eager_at_every_size(model):
    compiled = torch_tensorrt.compile(as_module(model), inputs=[LENGTHS], **OPTIONS)
    assert_like_eager(model, compiled, range(1, 9))


def test_a_write_that_nothing_else_sees_leaves_one_module():
    def model(x):
        first, second = (x * 2).chunk(2, 1)
        return first.T.reshape(-1).relu_() + second.T.flatten()

    compiled = torch_tensorrt.compile(as_module(model), inputs=[LENGTHS], **OPTIONS)
    assert isinstance(compiled, GraphModule)
    assert_like_eager(model, compiled, range(1, 9))


def test_the_users_own_export_refuses_such_a_size():
    program = export(
        as_module(to_the_original), (rand(5, 4).to(DEVICE),), [{0: dim(low=1, high=8)}]
    )
    compiled = torch_tensorrt.dynamo.compile(program, inputs=[LENGTHS], **OPTIONS)
    assert_like_eager(to_the_original, compiled, (2, 8))
    with pytest.raises(ValueError, match="takes another path"):
        compiled(rand(1, 4).to(DEVICE))

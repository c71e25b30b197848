import pytest
import torch
from support.harness import (
    DEVICE,
    OPTIONS,
    as_module,
    check,
    dim,
    rand,
    self_checking,
    torch_tensorrt,
)

import trt_patches


def test_a_permuted_tensor_of_dynamic_size():
    def model(x):
        y = (x * 2).permute(2, 0, 1)
        return y.as_strided((x.shape[0], 2), (12, 5), 1), y.as_strided(y.shape, y.stride())

    check(model, [(rand(n, 3, 4),) for n in (5, 9)], [{0: dim()}], ours="as_strided")


def test_a_view_that_does_not_fill_its_memory():
    def model(x):
        part = (x * 2)[1:, ::2]
        return part.as_strided((2, 3), (6, 1)) + 1, part.as_strided((2, 2), (1, 6), 2) + 1

    check(model, [(rand(4, 6),)], ours="as_strided")


def test_an_input_that_does_not_fill_its_memory():
    model, x = as_module(lambda x: x.as_strided((2, 3), (8, 1)) * 2), rand(4, 8).to(DEVICE)[:, 1::2]
    compiled = torch_tensorrt.dynamo.compile(torch.export.export(model, (x,)), [x], **OPTIONS)
    torch.testing.assert_close(compiled(x), model(x))


def from_the_last_rows(x):
    return x[x.shape[0] - 2 :, 1:].as_strided((2, 2), (1, 2)) + 1


def test_a_slice_with_a_dynamic_start():
    samples, sizes = [(rand(n, 4),) for n in (6, 9)], [{0: dim(low=4)}]
    check(lambda x: from_the_last_rows(x * 2), samples, sizes, pytorch=["slice", "as_strided"])
    with pytest.raises(trt_patches.PatchError, match="dynamic place in a permuted tensor"):
        check(lambda x: from_the_last_rows(x.T.contiguous().T * 2), samples, sizes)


@pytest.mark.parametrize("pytorch", [[], ["sin"], ["as_strided"]], ids=str)
def test_no_split_changes_the_memory_that_it_reads(pytorch):
    def model(x):
        y = (x * 3).T
        return (y + y.sin().sum()).as_strided((3, 2), (2, 1)) + 1

    with self_checking():
        named = {f"torch.ops.aten.{name}.default" for name in pytorch}
        check(model, [(rand(6, 4),)], pytorch=pytorch, torch_executed_ops=named)


def test_of_parts_that_are_rejoined():
    check(lambda x: torch.cat((x * 2).T.chunk(2)).as_strided((3, 2), (2, 1)) + 1, [(rand(6, 4),)])

import pytest
import torch
import torch.nn.functional as F
from support.harness import check, compile_model, dim, on_device, rand
from support.samples import BOTH, GRIDS

from trt_patches import PatchWarning
from trt_patches.patching.edits import Edits
from trt_patches.upstream.registry import override_converter


def test_outputs_that_repeat_or_are_inputs():
    def model(x):
        y = x * 2
        return y, y.clone(), x.clone(), x[:], y.argmax(-1)

    check(model, GRIDS, BOTH)


def test_clone_and_cast_next_to_an_operator_in_pytorch():
    def model(x):
        return (x.logcumsumexp(0).clone().half() * 2).clone().float().logcumsumexp(0)

    check(model, [(torch.full((3, 4), 0.5),)], pytorch=["logcumsumexp"])


def test_none_and_numbers_among_the_outputs():
    check(lambda x: (None, x * 2, {"count": 3, "sum": x.sum(0)}), [(rand(4, 3).round(),)])


def test_a_size_that_the_model_returns_is_a_number():
    compiled = compile_model(lambda x: (x * 2, x.shape[0] * 2), (rand(6, 4),), ({0: dim()},))
    _, size = compiled(*on_device((rand(5, 4),)))
    assert (type(size), size) == (int, 10)


def test_a_float_from_a_size_leaves_the_engine():
    def model(x):
        return (x * 2).clamp(max=x.shape[0] ** 0.1)

    clamp = {torch.ops.aten.clamp.default}
    check(model, GRIDS, BOTH, pytorch=["clamp"], torch_executed_ops=clamp)


def test_a_returned_float_has_all_its_digits():
    compiled = compile_model(lambda x: (x * 2, x.shape[0] ** 0.1), GRIDS[0], BOTH)
    for sample in GRIDS:
        assert compiled(*on_device(sample))[1] == len(sample[0]) ** 0.1


def test_an_equality_of_sizes_leaves_an_engine():
    def model(x):
        return (x + 1).double() * (x.shape[0] % 3 == 0)

    samples = [(rand(n, 4).round(),) for n in (6, 7)]
    check(model, samples, [{0: dim()}], pytorch=["_to_copy", "mul"])


def test_a_comparison_of_sizes_at_a_graph_break():
    def model(x):
        q = x[:, None] * 0.5
        return F.scaled_dot_product_attention(q, q, q, is_causal=x.shape[1] > 1)

    samples = [(rand(2, n, 8),) for n in (5, 1)]
    check(model, samples, True, frontend="torch.compile", atol=1e-5)


def test_sizes_reach_a_node_that_failed_to_convert():
    def fails(*args):
        raise AssertionError("planted")

    def model(x):
        y = (x + 1).repeat(2, 1)
        return y * (1 / x.shape[0]), y * (x.shape[0] // 2)

    with Edits() as edits:
        override_converter(
            edits, torch.ops.aten.mul.Tensor, fails, lambda *_: True, lambda _: False
        )
        with pytest.warns(PatchWarning, match="planted"):
            check(model, [(rand(n, 4),) for n in (4, 8)], [{0: dim()}], pytorch=["mul"])

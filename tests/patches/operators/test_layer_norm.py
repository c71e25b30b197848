import pytest
import torch
import torch.nn.functional as F
from support.harness import GPU, check, dim, rand, seen
from support.samples import FLOATS, affine


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_layer_norm_of_values_whose_squares_overflow_half(dtype):
    samples = [((rand(n, 256) * 3000).to(dtype),) for n in (4, 1, 9)]
    check(
        affine(torch.nn.LayerNorm(256)).to(dtype),
        samples,
        [{0: dim("n", 1)}],
        ours="native_layer_norm",
    )
    [layer] = seen.of_kind("NORMALIZATION")
    assert layer.inputs == [dtype] * 3, "a cast costs time"


@pytest.mark.parametrize(
    ("weight", "bias"), [(False, False), (True, False), (False, True), (True, True)]
)
def test_layer_norm_with_optional_run_time_weights_over_dynamic_axes(weight, bias):
    def model(x, w, b):
        return F.layer_norm(x, x.shape[1:], w if weight else None, b if bias else None)

    samples, n = [(rand(3, n, 8), rand(n, 8), rand(n, 8)) for n in (5, 2, 30)], dim()
    check(model, samples, [{1: n}, {0: n}, {0: n}], ours="native_layer_norm")


@pytest.mark.skipif(GPU, reason="eager PyTorch mixes these types only on the CPU")
def test_layer_norm_does_not_round_wider_weights():
    sample = (rand(4, 64).half(), rand(64) + 1e5, torch.zeros(64))
    check(lambda x, w, b: F.layer_norm(x * 1e-5, [64], w, b), [sample], ours="native_layer_norm")
    assert seen.of_kind("NORMALIZATION")[0].inputs == [torch.float32] * 3


@pytest.mark.parametrize("used", [slice(0, 3), slice(1, 2), slice(2, 3)], ids=str)
def test_layer_norm_statistics(used):
    samples = [(rand(n, 3, 16) + 5,) for n in (4, 9)]
    check(
        lambda x: torch.native_layer_norm(x, [3, 16], None, None, 1e-3)[used],
        samples,
        [{0: dim()}],
        ours="native_layer_norm",
    )


def test_weights_keep_their_names_between_builds():
    def constants():
        check(torch.nn.LayerNorm(8), [(rand(2, 8),)])
        return [layer.name for layer in seen.of_kind("CONSTANT")]

    first = constants()
    assert first == constants()
    assert [name.rpartition("_")[2] for name in first] == ["weight", "bias"]

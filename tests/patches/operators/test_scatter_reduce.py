import pytest
import torch
from support.harness import check, rand


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("how", ["sum", "mean", "prod", "amax", "amin"])
@pytest.mark.sample(5)
def test_with_repeats_and_untouched_places(how, own, dtype):
    def model(x, index, source):
        return x.scatter_reduce(1, index, source, how, include_self=own) * 2

    x, source = (rand(3, 5) * 9).to(dtype), (rand(3, 3) * 9).to(dtype)
    converts = how in ("sum", "mean") or (own and dtype.is_floating_point)
    check(
        model,
        [(x, torch.tensor([[0, 0, 2]] * 3), source)],
        pytorch=[] if converts else ["scatter_reduce"],
    )

import torch.nn.functional as F
from support.harness import check, dim, loose, rand


def test_only_the_axes_of_size_one_go():
    samples = [(rand(n, 1, 3, 1),) for n in (5, 9)]
    check(
        lambda x: (x.squeeze() * 2, x.squeeze(0) * 2, x.squeeze((-1, 2))),
        samples,
        [{0: dim()}],
        ours="squeeze",
    )


def test_a_scalar():
    check(lambda x: x.squeeze((0,)) * 2, [(rand(),)], ours="squeeze")


def test_a_dynamic_size_that_is_one_over_its_whole_range():
    def model(x):
        thirds = F.avg_pool1d(x, 3, 3)
        return sum(thirds.unbind(2)), x[..., ::9].squeeze((0, 2)) * 2

    check(model, [(rand(2, 4, n),) for n in (7, 6, 8)], [{2: loose(6, 8)}], ours="squeeze")

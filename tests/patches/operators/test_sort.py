import torch
from support.harness import check, dim, rand


def test_sort_along_the_default_axis_and_of_a_scalar():
    check(lambda x: tuple(x.sort()), [(rand(n, 5),) for n in (3, 8)], [{0: dim()}])
    check(lambda x: x.sum().sort().values * 2, [(rand(3, dtype=torch.int64),)], pytorch=["sort"])


def test_sort_of_a_vector():
    check(lambda x, y: (*x.sort(0, True), x.argsort(), *y.sort()), [(rand(5), rand(1))])

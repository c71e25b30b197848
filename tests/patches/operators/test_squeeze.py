from support.harness import check, dim, rand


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

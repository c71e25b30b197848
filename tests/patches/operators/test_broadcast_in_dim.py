from support.harness import check, dim, rand


def test_the_axes_that_a_variance_keeps():
    samples = [(rand(n, 3, 4),) for n in (5, 9)]
    check(
        lambda x: x.var((1, 2), keepdim=True) + x.var(1, keepdim=True),
        samples,
        [{0: dim()}],
        atol=1e-5,
    )

from support.harness import check, dim, rand


def test_a_vector_and_a_scalar():
    samples = [(rand(n),) for n in (5, 1, 40)]
    check(
        lambda x: (x.softmax(0), x.sum().softmax(0)),
        samples,
        [{0: dim("n", 1)}],
        ours="_softmax",
        atol=1e-6,
    )

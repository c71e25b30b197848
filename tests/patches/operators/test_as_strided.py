from support.harness import check, dim, rand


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

import torch
from support.harness import check, loose, rand, seen


def test_shifts_beyond_the_length():
    def model(x):
        along = x.roll(-11, 1), x.roll((-5, 2, -6), (1, 0, 1)), x.roll((1, 2), (1, -1))
        return *along, x.roll(-29), (x > 0).roll(-4, 0), x.roll(11, 1), x[0, 0].roll(-2)

    check(model, [(rand(3, 8),)], ours="roll")


def test_shifts_computed_from_a_size():
    def model(x):
        n = x.shape[0]
        return x.roll(-(n // 2), 0), x.roll((n, 7 - 3 * n, 1), (-1, 0, 0)), x.roll(-n)

    check(model, [(rand(n, 4),) for n in (5, 2, 3, 18)], [{0: loose()}], ours="roll")


def test_constant_shifts_beyond_a_dynamic_length():
    def model(x):
        return x.roll(-11, 0), x.roll((7, -9, 1), (0, 1, -2)), x.roll(-50)

    check(model, [(rand(n, 4),) for n in (5, 2, 18)], [{0: loose()}])


def test_an_empty_tensor():
    check(lambda x: torch.cat([x[:0].roll(1, 0), x * 2]), [(rand(3, 4),)], ours="roll")


def test_a_shifted_window_stays_one_slice():
    check(lambda x: x.roll((-3, 3), (1, 2)), [(rand(1, 7, 7, 2),)])
    assert [layer.kind for layer in seen.layers] == ["SLICE"]

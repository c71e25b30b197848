import torch
from support.harness import check, dim, rand


def test_dynamic_lengths():
    def model(a, b):
        return torch.cat([a, b]).split([b.shape[0], a.shape[0]])

    samples = [(rand(m, 3), rand(n, 3)) for m, n in ((9, 4), (2, 17))]
    check(model, samples, [{0: dim("m")}, {0: dim()}], ours="split_with_sizes")


def test_a_fixed_length_with_a_dynamic_rest():
    samples = [(rand(2, n),) for n in (13, 14, 12)]
    check(lambda x: (x * 2).split(5, -1), samples, [{1: dim("n", 12, 14)}], ours="split")


def test_lengths_from_the_data():
    def model(x, counts):
        parts = (x * 2).split(counts.tolist())
        return torch.cat([part.sin() * n for n, part in enumerate(parts)])

    samples = [(rand(sum(counts), 3), torch.tensor(counts)) for counts in ([2, 3, 4], [5, 1, 1])]
    check(model, samples, [{0: dim()}, None], pytorch=["split_with_sizes"])

import math

import pytest
import torch
import torch.nn.functional as F
from support.harness import DEVICE, check, dim, loose, rand

EDGES = torch.tensor([-1.0, 0, 0, 2])
MODELS = {
    "all": lambda x: ((x > -1).all(), x.all(1, keepdim=True)),
    "var_mean": lambda x: (
        *torch.var_mean(x.nan_to_num(0, 0, 0), 1),
        *torch.std_mean(x.nan_to_num(0, 0, 0), 0, correction=0),
    ),
    "isin": lambda x: torch.isin(x, EDGES.to(x), invert=True),
    "bucketize": lambda x: [torch.bucketize(x, EDGES.to(x), right=side) for side in (False, True)],
    "fmax": lambda x: (x.fmax(x.flip(1)), x.fmin(x.flip(1))),
    "copysign": lambda x: x.flip(1).copysign(x.nan_to_num(1)).nan_to_num(0, 9, -9),
    "round": lambda x: (x * 12.34).round(decimals=-1),
    "copies": lambda x: torch.unsqueeze_copy(torch.t_copy(x), 0),
    "glu": lambda x: F.glu(x.nan_to_num(0, 0, 0)),
    "baddbmm": lambda x: torch.baddbmm(*[x.nan_to_num(0, 0, 0)[None, :4]] * 3, beta=2),
    "shifts": lambda x: (x.nan_to_num(0, 0, 0).long() << 40) >> 3,
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sample(6)
def test_in_the_engine(name):
    x = torch.tensor([[0.0, -0.0, 2, -3], [math.nan, 1, math.inf, -1]])
    samples = [(x.repeat(n, 1),) for n in (3, 5)]
    check(MODELS[name], samples, [{0: dim("n", 5)}], atol=1e-5)


def test_a_long_search():
    check(lambda x, s: torch.searchsorted(s, x * 2), [(rand(5), torch.linspace(-3, 3, 5000))])


def test_the_final_states_of_an_lstm():
    class Last(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = torch.nn.LSTM(4, 4, 2, batch_first=True)
            self.lstm.flatten_parameters = lambda: None  # on a GPU it reads data pointers

        def forward(self, x):
            return self.lstm(x)[1]

    check(Last().half(), [(rand(n, 2, 4).half(),) for n in (3, 4)], [{0: dim()}], atol=0.01)


def test_windows_of_a_slice_and_of_windows():
    def model(x):
        return (x * 2)[:, 1:, ::2].unfold(1, 3, 2) + 1, x.unfold(1, 4, 2).unfold(2, 3, 3) + 1

    check(model, [(rand(2, n, 12),) for n in (11, 20)], [{1: loose(9)}])


def test_index_select_of_a_scalar():
    check(lambda x, i: x.index_select(0, i) * 2, [(rand(), torch.tensor([0]))])


def test_variances_over_a_dynamic_size():
    def model(x):
        return x.std(), x.var(0), x.var(0, correction=0.5), F.instance_norm(x.t()[None])

    check(model, [(rand(n, m),) for n, m in ((10, 4), (17, 7))], [{0: loose(), 1: loose()}])


def test_erfc_keeps_its_digits_in_the_tail():
    x = torch.tensor([-torch.inf, -3, -0.1, 0, 0.5, 2, 5, 9, torch.inf, torch.nan])
    compiled = check(torch.erfc, [(x,)], atol=5e-7)
    x = x.to(DEVICE)
    torch.testing.assert_close(compiled(x), x.erfc(), rtol=2e-5, atol=0, equal_nan=True)


@pytest.mark.parametrize("right", [False, True])
def test_a_search_among_many_candidates(right):
    def model(x, edges, rows):
        inside = torch.searchsorted(rows, x.float(), right=right)
        return torch.bucketize(x, edges, right=right), inside, torch.searchsorted(edges, 0.5)

    edges = (torch.arange(2500) // 2 - 600.0).repeat(2, 1)
    x = torch.tensor([[-700, -600, 0, 0.5, 649], [torch.nan, 3, torch.inf, 1000, -1]]).half()
    check(model, [(x, edges[0].clone(), edges)])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_shifts_by_a_tensor(dtype):
    x = torch.tensor([[-77], [5], [2**30 + 3]], dtype=dtype)
    counts = torch.tensor([-1, 0, 1, 7, 30, 31, 32, 62, 63, 64], dtype=dtype)
    check(lambda x, n: (x << n, x >> n), [(x, counts)])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_variance_of_half_precision_stays_in_the_engine(dtype):
    check(lambda x: (x.var(1), x.std(0)), [(rand(4, 9, dtype=dtype),)])


def test_glu_along_a_dynamic_axis():
    samples = [(rand(3, n),) for n in (6, 4, 20)]
    check(torch.nn.functional.glu, samples, [{1: 2 * torch.export.Dim("half", min=2, max=10)}])


def test_a_bias_that_is_scaled_by_zero_is_not_read():
    def model(bias, a):
        return (
            torch.addmm(bias, a, a, beta=0),
            torch.addmm(bias[0], a, a, beta=0.0, alpha=2),
            torch.addmv(bias[0], a, a[0], beta=0),
            torch.addr(bias, a[0], a[1], beta=0),
            torch.baddbmm(bias, a[None], a[None], beta=0),
            torch.addbmm(bias, a[None], a[None], beta=0),
        )

    bias = torch.tensor([math.nan, math.inf, 1]).repeat(3, 1)
    check(model, [(bias, (rand(3, 3) * 4).round())], pytorch=["addbmm"])


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_a_variance_with_no_degrees_of_freedom():
    def model(x):
        static = x[:, :1].std(1), x.var(1, correction=4), x[0, 0].var(), *torch.std_mean(x[0, 0])
        return *static, x.var(0, correction=3), x.std(0, correction=2.5)

    check(model, [(rand(n, 3),) for n in (9, 2, 3)], [{0: loose()}])


def test_index_select_with_a_scalar_index():
    check(lambda x, i: x.index_select(1, i) * 2, [(rand(2, 3, 4), torch.tensor(1))])

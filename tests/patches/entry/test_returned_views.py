"""PYTEST_DONT_REWRITE, since Dynamo must see a model's `assert` as it was written."""

import pytest
import torch
from support.harness import DEVICE, check, compile_model, rand, seen
from torch._dynamo import graph_break


def compiled(function, dynamic=False):
    return compile_model(function, (), dynamic, "torch.compile")


def into_a_view_of_the_input(x):
    rows, new = x.t()[1 : x.shape[1] // 2 + 1], x.sin().sum(1)
    graph_break()
    rows.copy_(new)
    return new


def into_a_view_after_a_write(x):
    return x.mul_(2)[0].unsqueeze(0)


def views_of_one_result(x):
    y = x.t().sin()
    return y, *y.t().view(-1).chunk(2)


def transposed(x):
    return x.sin().t()


@pytest.mark.parametrize(
    "function",
    [into_a_view_of_the_input, into_a_view_after_a_write, views_of_one_result, transposed],
)
def test_a_write_to_a_result_reaches_what_it_does_in_eager(function):
    def observed(call, x):
        results = call(x := x.clone())
        results = [results] if isinstance(results, torch.Tensor) else results
        results[-1].zero_()
        return x, results, [y.stride() for y in results]

    model = compiled(function, dynamic=True)
    for x in rand(3, 4).to(DEVICE), rand(5, 6).to(DEVICE):
        torch.testing.assert_close(observed(model, x), observed(function, x))
    assert seen.settings


def test_a_graph_that_only_takes_a_view():
    x = torch.ones(2, 2, device=DEVICE)
    compiled(lambda x: x.view(-1))(x).zero_()
    assert not x.any()


@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_a_view_is_taken_at_the_position_from_before_a_write():
    def next_row(x, position):
        row = position.item()
        torch._check(row >= 0)
        torch._check(row < len(x))
        position += 1
        return x[row]

    x, position = rand(3, 2).to(DEVICE), torch.tensor(1, device=DEVICE)
    assert torch.equal(compiled(next_row)(x, position), x[1])
    assert position == 2


def test_an_assert_on_a_tensor():
    def root(x):
        assert (x >= 0).all(), "it is negative"
        return x.sqrt()

    model, x = compiled(root), torch.full((2,), 4.0, device=DEVICE)
    assert model(x).tolist() == [2, 2]
    with pytest.raises(AssertionError, match="it is negative"):
        model(-x)


def test_a_change_of_the_grad_mode():
    def frozen(x):
        torch.set_grad_enabled(False)
        return x.sin()

    model = compiled(frozen)
    for _ in range(2):
        with torch.enable_grad():
            model(rand(2).to(DEVICE))
            assert not torch.is_grad_enabled()


def test_two_results_of_one_operator_stay_in_the_engine():
    check(lambda x: tuple(x.softmax(-1).topk(2)), [(rand(3, 5),)], frontend="torch.compile")


def test_a_view_keeps_the_data_that_an_assignment_replaces():
    def function(state, x):
        last = state[-1]
        state.data = state + x
        return last, x.sin()

    state, x = rand(2, 3, 4).to(DEVICE)
    want = state[-1].clone()
    assert torch.equal(compiled(function)(state.clone(), x)[0], want)

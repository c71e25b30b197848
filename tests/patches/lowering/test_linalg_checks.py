import io
import re

import pytest
import torch
from support.harness import check, compile_model, dim, on_device, rand
from support.saving import load, save

import trt_patches


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_several_checks_beside_a_write(dynamic):
    def model(x, total):
        square = x.T @ x + torch.eye(3, device=x.device)
        total += torch.linalg.solve(square, x[0])
        return x @ torch.linalg.inv(square), torch.linalg.cholesky(square) * 2

    samples = [(rand(n, 3), rand(3)) for n in (5, 7 if dynamic else 5)]
    check(model, samples, dynamic, frontend="torch.compile", pytorch=None, atol=1e-4)


OPERATORS = {
    "inv": torch.linalg.inv,
    "solve": lambda a: torch.linalg.solve(a, a[0] + 1),
    "cholesky": torch.linalg.cholesky,
    "lu_factor": lambda a: torch.linalg.lu_factor(a)[0],
    "matrix_power": lambda a: torch.linalg.matrix_power(a, -2),
    "tensorinv": lambda a: torch.linalg.tensorinv(a, 1),
}
REGULAR, SINGULAR = on_device((torch.eye(3) + 0.25, torch.zeros(3, 3)))


@pytest.mark.parametrize("frontend", ["top", "torch.compile"])
@pytest.mark.parametrize("name", OPERATORS)
def test_a_singular_matrix_raises_as_in_eager(name, frontend):
    def model(x):
        return OPERATORS[name](x * 2) + 1

    with pytest.raises(RuntimeError) as eager:
        model(SINGULAR)
    compiled = check(model, [(REGULAR,)], frontend=frontend, pytorch=None, atol=1e-5)
    with pytest.raises(eager.type, match=re.escape(str(eager.value).partition(": ")[2][:20])):
        compiled(SINGULAR)
    torch.testing.assert_close(compiled(REGULAR), model(REGULAR))


def test_a_saved_program_checks_a_batch_without_the_patches():
    def model(x):
        return torch.linalg.inv(x * 2) + 1

    good, bad = torch.stack([REGULAR] * 3), torch.stack([REGULAR, SINGULAR])
    save(compile_model(model, (good,), [{0: dim()}], "top"), file := io.BytesIO())
    with trt_patches.disabled():
        loaded = load(io.BytesIO(file.getvalue()))
        torch.testing.assert_close(loaded(good), model(good))
        with pytest.raises(torch.linalg.LinAlgError, match="Batch element 1"):
            loaded(bad)


class Solver(torch.nn.Module):
    def __init__(self, matrix):
        super().__init__()
        self.register_buffer("matrix", matrix)

    def forward(self, x):
        return torch.linalg.inv(self.matrix) @ x


def test_a_constant_matrix_is_checked_once():
    compiled = check(Solver(REGULAR), [(rand(3, 2),)], frontend="top", atol=1e-5)
    assert "linalg" not in compiled.code
    with pytest.raises(torch.linalg.LinAlgError):
        compile_model(Solver(SINGULAR), (rand(3, 2),), frontend="top")


def test_the_unchecked_form_stays_unchecked():
    compiled = compile_model(lambda x: torch.linalg.inv_ex(x * 2)[1], (REGULAR,), frontend="top")
    assert compiled(SINGULAR) == 1

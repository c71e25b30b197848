import pytest
from support.harness import FRONTENDS, check, rand


@pytest.mark.parametrize("frontend", FRONTENDS)
def test_returning_whole_views_of_written_tensors(frontend):
    def model(x):
        y = x * 2
        taken_before = y[...]
        y[0] = 1
        x[:, 1] += y[:, :][:, 0]
        return taken_before, x[:, :]

    check(model, [(rand(3, 4),)] * 2, frontend=frontend)

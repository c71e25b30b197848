"""A fixed sample of the acceptance cases, the zoo and the operator sweep."""

import random

import pytest
from support.harness import GPU
from system import sweep
from system.acceptance import judge

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore:.*is an old option")]
NEED_A_GPU = {"own_index_beyond_int32", "serve_generate_past_4096_tokens"}
PROGRAMS = judge.names(*(file for file in judge.FILES if file != "zoo"))


def sampled(names, count):
    chosen = set(random.Random(0).sample(names, count))
    return [pytest.param(n, marks=() if n in chosen else pytest.mark.slow) for n in names]


@pytest.mark.parametrize("name", sampled(PROGRAMS, 5) + sampled(judge.names("zoo"), 2))
def test_case(name):
    if name in NEED_A_GPU and not GPU:
        pytest.skip("needs a GPU")
    try:
        verdict, detail = judge.judge(name)
    except ModuleNotFoundError as error:
        pytest.skip(f"needs {error.name}")
    assert verdict in ("ok", "fallback"), detail


@pytest.mark.parametrize("row", random.Random(0).sample(sweep.rows(), 8))
def test_operator(row):
    verdict, detail = sweep.judge(row)
    assert verdict not in ("wrong", "error"), detail

"""Samples of the cases, the zoo and the catalogues, drawn for each commit, and of the sweep."""

import random
import re

import pytest
from support.harness import GPU
from support.sampling import SEED
from system import catalogue, sweep
from system.acceptance import judge

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore:.*is an old option")]
NEED_A_GPU = {"own_index_beyond_int32", "serve_generate_past_4096_tokens"}
PROGRAMS = judge.names(*(file for file in judge.FILES if not file.startswith("zoo")))


# One case of each of these kinds always runs.
CORE = ["cumsum", "^layer_norm", "^index_put_mutates", "^rotary"]


def sampled(names, count, kinds=()):
    draw, runnable = random.Random(SEED), [n for n in names if GPU or n not in NEED_A_GPU]
    chosen = {draw.choice([n for n in runnable if re.search(kind, n)]) for kind in kinds}
    chosen |= set(draw.sample(runnable, count))
    return [pytest.param(n, marks=() if n in chosen else pytest.mark.slow) for n in names]


@pytest.mark.parametrize(
    "name", sampled(PROGRAMS, 4, CORE) + sampled(judge.names("zoo", "zoo_more"), 1)
)
def test_case(name):
    if name in NEED_A_GPU and not GPU:
        pytest.skip("needs a GPU")
    try:
        verdict, detail = judge.judge(name)
    except ModuleNotFoundError as error:
        pytest.skip(f"needs {error.name}")
    assert verdict == "ok", f"{detail} (SAMPLE_SEED={SEED})"


# These compile in seconds, and need no timm.
QUICK = [f"causal {name}" for name in "biogpt codegen falcon gptj mpt persimmon xglm".split()]
QUICK += [f"masked {name}" for name in "bert convbert nomic_bert".split()]


@pytest.mark.parametrize("name", sampled(QUICK, 1))
def test_an_entry_of_the_catalogues(name):
    verdict, detail = catalogue.judge(name)
    assert verdict == "ok", f"{detail} (SAMPLE_SEED={SEED})"


@pytest.mark.parametrize("row", random.Random(0).sample(sweep.rows(), 8))
def test_operator(row):
    verdict, detail = sweep.judge(row)
    assert verdict not in ("wrong", "error"), detail

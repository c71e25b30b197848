import gc
import random
from collections import defaultdict

import pytest
import torch
from support import faster_export, harness
from support.attention import as_on_a_gpu
from support.hopper import as_on_hopper
from support.sampling import SEED, seed_of

import trt_patches


def pytest_configure():
    faster_export.install()


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the slow tests")
    parser.addoption("--examples", type=int, default=2, help="for each Hypothesis test")
    parser.addoption(
        "--all-samples", action="store_true", help="everything of which CI takes a sample"
    )
    parser.addoption("--bindings", action="append", metavar="DIR", help="of standard TensorRT")


def pytest_report_header():
    from trt_patches.environment import environment, summary

    return [summary(environment()), f"SAMPLE_SEED={SEED} repeats this sample of cases"]


def pytest_collectstart(collector):
    """A table of models draws its weights when its file is imported, before any test starts."""
    torch.manual_seed(seed_of(collector.path.name))


def pytest_collection_modifyitems(config, items):
    variants = defaultdict(list)
    for item in items:
        if (mark := item.get_closest_marker("sample")) and not config.getoption("--all-samples"):
            variants[item.function, mark.args[0]].append(item)
    for (_, count), group in variants.items():
        for item in random.Random(0).sample(group, max(len(group) - count, 0)):
            item.add_marker(pytest.mark.skip("needs --all-samples"))


def pytest_collection_finish():
    """Each export makes thousands of closures, and the collections that they set off are slow."""
    gc.freeze()
    if not harness.GPU:  # where garbage holds no device memory, it can wait
        gc.set_threshold(100_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not harness.GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("needs --slow")


def pytest_fixture_setup(fixturedef):
    """A shared fixture runs before `_fresh_state`, after whichever test the worker had last."""
    if fixturedef.scope != "function":
        torch.manual_seed(seed_of(fixturedef.argname))


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    harness.seen.clear()
    with torch.no_grad():
        yield
    if any(
        patch.reason.startswith(("named", "not named", "reverted"))
        for patch in trt_patches.status()
    ):
        trt_patches.apply()


@pytest.fixture
def gpu_attention():
    with as_on_a_gpu():
        yield


@pytest.fixture
def hopper(monkeypatch):
    as_on_hopper(monkeypatch)

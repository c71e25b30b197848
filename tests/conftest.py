import pytest
import torch
from support import harness

import trt_patches


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the slow tests")
    parser.addoption("--examples", type=int, default=6, help="for each Hypothesis test")
    parser.addoption("--all-samples", action="store_true", help="every OpInfo sample and dtype")
    parser.addoption("--bindings", action="append", metavar="DIR", help="of standard TensorRT")


def pytest_report_header():
    from trt_patches.environment import environment, summary

    return summary(environment())


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not harness.GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("needs --slow")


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
def gpu_attention(monkeypatch):
    """On the CPU, makes attention trace to the operator that a GPU picks."""
    if harness.GPU:
        yield
        return
    stock = torch.nn.functional.scaled_dot_product_attention

    def kernel(q, k, v, bias, logsumexp, dropout_p=0.0, is_causal=False, scale=None):
        out = stock(q, k, v, bias, is_causal=is_causal, scale=scale)
        return out, q.new_empty(0), torch.tensor(0), torch.tensor(0)

    def attention(q, k, v, mask=None, **options):
        if mask is None:
            return stock(q, k, v, **options)
        if mask.dtype == torch.bool:
            mask = torch.where(mask, 0.0, -torch.inf).to(q.dtype)
        bias = mask.expand(*q.shape[:-1], k.shape[-2])
        return torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, bias, False)[0]

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attention)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_efficient_attention", kernel, "CPU")
        yield

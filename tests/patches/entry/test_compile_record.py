import logging
import pickle

import pytest
import torch
from support.harness import as_module, compile_model, on_device, rand

import trt_patches
from trt_patches.fx.marks import RECORD

X = rand(4, 8)


def report_of(model, **options):
    model = as_module(model)
    return trt_patches.verify(model, compile_model(model, (X,), **options), [on_device((X,))])


@pytest.mark.parametrize("frontend", ["dynamo", "top", "torch.compile"])
def test_only_the_patches_that_acted_are_named(frontend):
    def model(x):
        x[0] += 1
        return x.cumsum(0)

    acted = set(report_of(model, frontend=frontend).changed_by)
    assert acted - {"scatter", "partition_edges", "cache_reads"} == {"cumsum", "write_back"}
    assert report_of(lambda x: x.sin() + x, frontend=frontend).changed_by == ()


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (lambda x: x.sin().logcumsumexp(0), {}, "no converter"),
        (
            lambda x: x.sin().cos(),
            {"torch_executed_ops": {"torch.ops.aten.cos.default"}},
            "named in",
        ),
        (lambda x: x.sin().cos(), {"min_block_size": 5}, "min_block_size"),
        (lambda x: x.sin().to(torch.int16).cumsum(0), {}, "cannot hold torch.int16"),
    ],
)
def test_each_node_in_pytorch_has_its_reason(model, options, reason, caplog):
    with caplog.at_level(logging.INFO, "trt_patches"):
        report = report_of(model, **options)
    call, why = report.pytorch_nodes[-1]
    assert "[4, 8]" in call
    assert reason in why
    assert f"{call}: {why}" in str(report)
    assert f"{call}: {why}" in caplog.text


def test_the_record_is_the_compiles_and_not_the_process():
    model = as_module(lambda x: x.cumsum(0))
    patched = compile_model(model, (X,))
    with trt_patches.disabled():
        stock = compile_model(as_module(lambda x: x + 1), (X,))
        assert trt_patches.verify(model, patched, [on_device((X,))]).changed_by == ("cumsum",)
    assert trt_patches.verify(model, stock, [on_device((X,))]).changed_by is None


def test_the_record_holds_nothing_of_this_library():
    record = compile_model(lambda x: x.cumsum(0).logcumsumexp(0), (X,)).meta[RECORD]
    assert b"trt_patches" not in pickle.dumps(record)

"""The check command, and through its cases that stock really has each fault."""

import json

import pytest
import torch
from support.harness import GPU, RELEASE, compile_model, python, rand

import trt_patches
from trt_patches.check.cases import cases
from trt_patches.check.judge import judge
from trt_patches.patching.catalog import PATCHES
from trt_patches.patching.edits import Edits
from trt_patches.upstream.registry import change_decompositions

pytestmark = pytest.mark.filterwarnings("ignore:.*is an old option")
CASES = cases()
SHOWN_ELSEWHERE = {
    "build_errors",
    "engine_cache",
    "full_compilation",
    "grid_tables",
    "half_division",
    "item",
    "launches",
    "whole_attention",
}


@pytest.fixture
def _graphs_as_on_a_gpu(gpu_attention, monkeypatch):
    fused = torch.ops.aten._fused_rms_norm.default
    with Edits() as edits:
        if not GPU:
            monkeypatch.setattr(
                torch.nn.functional, "rms_norm", lambda x, shape: fused(x, shape, None, None)[0]
            )
            change_decompositions(edits, {fused: lambda stock: None})
        yield


@pytest.mark.usefixtures("_graphs_as_on_a_gpu")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_patched(case):
    verdict = judge(case, engines_run=True)
    assert verdict.verdict == "ok", verdict.detail


@pytest.mark.usefixtures("_graphs_as_on_a_gpu")
@pytest.mark.parametrize(
    "patch", [p for p in PATCHES if p.name not in SHOWN_ELSEWHERE], ids=lambda p: p.name
)
def test_stock_fails_on_just_the_releases_that_the_patch_names(patch):
    """When this fails on a new release, the patch can retire there."""
    with trt_patches.disabled():
        verdicts = [judge(case, engines_run=True) for case in CASES if case.patch == patch.name]
    failures = [v for v in verdicts if not v.passed and "the evaluator has no" not in v.detail]
    assert verdicts
    assert bool(failures) == (RELEASE in patch.releases), verdicts


def test_stock_full_compilation_is_bare_on_just_the_releases_named():
    with trt_patches.disabled():
        compiled = compile_model(lambda x: {"y": x * 2}, (rand(3),), require_full_compilation=True)
    [patch] = [p for p in PATCHES if p.name == "full_compilation"]
    assert isinstance(compiled, torch.fx.GraphModule) == (RELEASE not in patch.releases)


@pytest.mark.gpu
def test_stock_build_errors_name_no_node():
    [case] = [case for case in CASES if case.patch == "slice"]
    with trt_patches.disabled():
        verdict = judge(case, engines_run=True)
    assert verdict.verdict == "error"
    assert "aten.slice" not in verdict.detail


@pytest.mark.once
def test_the_command():
    done = python("-m", "trt_patches", "check", "--json")
    found = json.loads(done.stdout)
    assert found["ok"]
    assert len(found["cases"]) == len(CASES)
    [row] = [row for row in found["cases"] if row["patch"] == "slice"]
    assert (row["stock"]["verdict"], row["patched"]["verdict"]) == (
        "error",
        "ok" if GPU else "built",
    )
    assert found["engines_run"] == GPU == ("NOT RUN" not in done.stderr)


@pytest.mark.once
def test_the_command_fails_when_a_patched_case_overruns():
    done = python("-m", "trt_patches", "check", "-k", "x[:, -1:]", "--timeout", "0.001", ok=False)
    assert "timeout: no result in 0.001 s" in done.stdout

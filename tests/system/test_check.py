"""The check command, and through its cases that stock really has each fault."""

import json
import random

import pytest
import torch
from support.harness import GPU, RELEASE, is_applied, python

import trt_patches
from trt_patches import upstream
from trt_patches.check.judge import all_cases, cases_of, judge
from trt_patches.patching import compilation
from trt_patches.patching.catalog import NAMES, record
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import RELEASES
from trt_patches.pipeline import change_decompositions

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*is an old option"),
    # NVIDIA's container 26.05 has the fault of the case that passes it, but not yet the option.
    pytest.mark.filterwarnings("ignore:.*attn_bias_is_causal is not an option"),
]
CASES = all_cases()
# These act alike on every compile, only when a module runs or on one GPU, or by what they keep
# stock from doing.
UNRECORDED = """build_errors compile_record cuda_graphs devices float32_attention float32_products
full_compilation input_checks launches runtime_cache saving self_check shape_inputs size_ranges
threads weight_memory whole_attention""".split()


def sampled(patch, value, name):
    """A run over several releases takes those of some releases only, and a sixth of the rest."""
    everywhere = record(patch).releases == RELEASES
    spared = everywhere and random.Random(patch + RELEASE).random() > 1 / 6
    return pytest.param(value, id=name, marks=[pytest.mark.once] * spared)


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
@pytest.mark.parametrize("name", [sampled(name, name, name) for name in NAMES])
def test_patched(name):
    with compilation.during(acted=(acted := set())):
        verdicts = {case.name: judge(case, engines_run=True) for case in cases_of(name)}
    assert {case: v for case, v in verdicts.items() if v.verdict != "ok"} == {}
    is_needed = is_applied(name) and not upstream.is_prerelease()  # which gets more patches
    assert name in acted or name in UNRECORDED or not is_needed


def failures(name):
    cases = [case for case in cases_of(name) if GPU or not case.needs_gpu]
    if not cases:
        pytest.skip("needs a GPU")
    verdicts = [judge(case, engines_run=True) for case in cases]
    return [v for v in verdicts if not v.passed and "the evaluator has no" not in v.detail]


@pytest.mark.usefixtures("_graphs_as_on_a_gpu")
@pytest.mark.parametrize("name", [sampled(name, name, name) for name in NAMES])
@pytest.mark.sample(20)
def test_a_model_fails_with_just_its_patch_off(name):
    """Where a patch is not applied, `test_patched` shows that its models do without it."""
    if not is_applied(name):
        pytest.skip("not needed here")
    if fatal := [case.name for case in cases_of(name) if case.is_fatal]:
        command = "-m", "trt_patches", "check", "-k", fatal[0], "--json"
        done = python(*command, ok=False, TRT_PATCHES_DISABLE=name)
        assert json.loads(done.stdout)["cases"][0]["patched"]["detail"] == "the process died"
        return
    # On 2.11 `whole_attention` writes that model's attention as products, which are right too.
    trt_patches.apply(skip=[name, "whole_attention"] if name == "hidden_rows" else name)
    assert failures(name)


@pytest.mark.once
def test_the_command():
    done = python("-m", "trt_patches", "check", "--json", "-k", "slice")
    found = json.loads(done.stdout)
    assert found["ok"]
    assert len(found["cases"]) == sum("slice" in patch + case.name for patch, case in CASES) > 1
    [row] = [row for row in found["cases"] if row["patch"] == "slice"]
    assert (row["stock"]["verdict"], row["patched"]["verdict"]) == (
        "error",
        "ok" if GPU else "built",
    )
    assert found["engines_run"] == GPU == ("NOT RUN" not in done.stderr)


@pytest.mark.once
@pytest.mark.slow
def test_the_command_fails_when_a_patched_case_overruns():
    done = python("-m", "trt_patches", "check", "-k", "x[:, -1:]", "--timeout", "0.001", ok=False)
    assert "timeout: no result in 0.001 s" in done.stdout


@pytest.mark.once
def test_bad_input_gets_one_plain_line():
    done = python("-m", "trt_patches", "status", ok=False, TRT_PATCHES_DISABLE="cumsun")
    [line] = done.stderr.splitlines()
    assert (done.returncode, "did you mean 'cumsum'" in line) == (2, True)
    done = python("-m", "trt_patches", "check", "--timeout", "abc", ok=False)
    assert done.stderr.endswith("--timeout: abc is not a positive number of seconds\n")

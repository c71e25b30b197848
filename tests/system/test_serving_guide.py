"""Runs the examples of docs/serving.md, in order."""

import re

import pytest
from support.harness import DEVICE, GPU, ROOT, TARGET, seen, upstream

from trt_patches.patching.edits import Edits

pytestmark = pytest.mark.once


def test_the_examples(tmp_path, monkeypatch):
    if TARGET:
        pytest.skip("with no GPU, this release must be told its target")
    monkeypatch.chdir(tmp_path)
    scope = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/serving.md").read_text(), re.S):
        saves, built = "torch_tensorrt.save" in block, len(seen.settings)
        if saves and not upstream.hook("features").torch_tensorrt_runtime:
            continue
        with Edits() as edits:
            if saves and not GPU:  # the evaluator cannot be saved
                edits.intercept(upstream.hook("compile_module"), lambda inner, gm, *_, **__: gm)
            exec(block.replace('"cuda"', repr(DEVICE)), scope)
        assert len(seen.settings) > built or saves or "compile(" not in block, block
    assert "grouped_attention" in scope["step"].meta["trt_patches"]["changed_by"]
    with pytest.raises(ValueError, match=r"'input_ids' has shape \[3, 200\]: axis 1 must"):
        scope["embed"](scope["ids"].new_ones(3, 200))

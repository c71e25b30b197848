"""Runs the examples of docs/serving.md, in order."""

import re

import pytest
import torch
from support import saving
from support.harness import DEVICE, GPU, ROOT, TARGET, seen, upstream

pytestmark = pytest.mark.once


def test_the_examples(tmp_path, monkeypatch):
    if TARGET:
        pytest.skip("with no GPU, this release must be told its target")
    monkeypatch.chdir(tmp_path)
    scope = {"saving": saving}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/serving.md").read_text(), re.S):
        saves, built = "torch_tensorrt.save" in block, len(seen.settings)
        if saves and not upstream.hook("features").torch_tensorrt_runtime:
            continue
        if saves and not GPU:  # the evaluator stands in for the engine in the file too
            block = block.replace("torch_tensorrt.save", "saving.save")
            block = re.sub(r"torch.export.load(.*).module\(\)", r"saving.load\1", block)
        exec(block.replace('"cuda"', repr(DEVICE)), scope)
        assert len(seen.settings) > built or "compile(" not in block, block
    assert "grouped_attention" in scope["step"].meta["trt_patches"]["changed_by"]
    if upstream.hook("features").torch_tensorrt_runtime:
        step, loaded = scope["step"], saving.reloaded(scope["step"])
        for position in torch.arange(6, 8, device=DEVICE):
            given = {"input_ids": scope["prompt"][:, :1], "cache_position": position[None]}
            torch.testing.assert_close(loaded(**given), step(**given))
    with pytest.raises(ValueError, match=r"'input_ids' has shape \[3, 200\]: axis 1 must"):
        scope["embed"](scope["ids"].new_ones(3, 200))

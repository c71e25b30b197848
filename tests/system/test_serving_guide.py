"""Runs the examples of docs/serving.md, in order."""

import re

import pytest
import torch
from support import saving
from support.harness import DEVICE, GPU, ROOT, TARGET, python, seen, upstream
from torch.utils._pytree import tree_leaves

pytestmark = pytest.mark.once
WORKER = """
import sys, torch, trt_patches, torch_tensorrt
from concurrent.futures import ThreadPoolExecutor
for path, calls in torch.load(sys.argv[1]):
    loaded = torch.export.load(path).module()
    def serve(call):
        with torch.cuda.stream(torch.cuda.Stream()):
            got = torch.utils._pytree.tree_leaves(loaded(*call[0], **call[1]))
            torch.testing.assert_close(got, call[2], atol=0.02, rtol=0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, calls * 50))
"""


def serve_in_a_fresh_process(scope, folder):
    """The decoder's calls are all at position 0, so their order does not matter."""
    ids, images, start = scope["ids"], scope["images"], scope["ids"].new_zeros(1)
    calls = {
        "encoder": [
            ((x, torch.ones_like(x)), {}) for x in (ids, ids + 0, ids.flip(0), ids[:1, :5])
        ],
        "vision": [((x,), {}) for x in (images, -images, images[:1, :, :64])],
        "step": [((), {"input_ids": x[None, :1], "cache_position": start}) for x in ids],
    }
    jobs = []
    for name, some in calls.items():
        saving.save(scope[name], path := str(folder / f"{name}.pt2"))
        jobs.append((path, [(*c, tree_leaves(scope[name](*c[0], **c[1]))) for c in some]))
    torch.save(jobs, folder / "jobs.pt")
    python("-c", WORKER, folder / "jobs.pt")
    assert python("-m", "trt_patches", "verify", jobs[-1][0]).stdout.endswith("ok\n")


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
    acted = scope["step"].meta["trt_patches"]["changed_by"]
    assert "grouped_attention" in acted
    if upstream.hook("features").torch_tensorrt_runtime:
        step, loaded = scope["step"], saving.reloaded(scope["step"])
        for position in torch.arange(6, 8, device=DEVICE):
            given = {"input_ids": scope["prompt"][:, :1], "cache_position": position[None]}
            torch.testing.assert_close(loaded(**given), step(**given))
        if GPU:
            serve_in_a_fresh_process(scope, tmp_path)
    with pytest.raises(ValueError, match=r"'input_ids' has shape \[3, 200\]: axis 1 must"):
        scope["embed"](scope["ids"].new_ones(3, 200))

import gc
import weakref

import pytest
import torch
from support.harness import DEVICE, OPTIONS, torch_tensorrt
from torch import nn


class Retried(nn.Linear):
    """The first export of its range fails, since a guard cannot be proved."""

    def forward(self, x):
        return super().forward(x)[: len(x) // 2]


@pytest.mark.parametrize("how", ["strict", "ranges"])
def test_the_weights_go_with_the_model(how):
    model, x = Retried(4, 4, device=DEVICE), torch.randn(6, 4, device=DEVICE)
    weight, want = weakref.ref(model.weight), model(x).detach()
    if how == "strict":
        program = torch.export.export(model, (x,), strict=True)
        compiled = torch_tensorrt.dynamo.compile(program, inputs=[x], **OPTIONS)
        del program
    else:
        spec = torch_tensorrt.Input(min_shape=(2, 4), opt_shape=(6, 4), max_shape=(9, 4))
        compiled = torch_tensorrt.compile(model, inputs=[spec], **OPTIONS)
    torch.testing.assert_close(compiled(x), want, atol=1e-2, rtol=0)
    for engine in compiled.children():
        vars(engine).pop("interpreter", None)  # the evaluator keeps the network's weights
    del model
    gc.collect()
    assert weight() is None

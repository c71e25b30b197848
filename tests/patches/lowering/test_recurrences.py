import pytest
import torch
from support.harness import DEVICE, GPU, TARGET, compile_model, rand, torch_tensorrt
from torch import nn

from trt_patches.fx.nodes import nodes_of
from trt_patches.patches.lowering import recurrences
from trt_patches.pipeline.outline import operator_name, outline


class Tagger(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.first, self.layers, self.last = nn.Linear(4, 4), nn.ModuleList(layers), nn.Linear(4, 3)

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x, states = layer(x)
        return self.last(x), states


def left_in_pytorch(model, shape, **options):
    model, x = model.to(DEVICE).eval(), rand(*shape).to(DEVICE)
    options = TARGET | {"min_block_size": 1} | options
    compiled = torch_tensorrt.compile(model, inputs=[x], **options)
    for _ in range(4 if GPU else 1):  # the later calls replay a CUDA graph
        x = torch.randn_like(x)
        torch.testing.assert_close(compiled(x), model(x), rtol=0, atol=5e-3)  # TF32's error
    return [operator_name(node) for node in outline([compiled]).pytorch_nodes]


def test_a_long_sequence_is_not_unrolled():
    layer = nn.LSTM(4, 2, batch_first=True, bidirectional=True)
    assert left_in_pytorch(Tagger(layer), (2, 129, 4)) == ["aten.lstm.input"]


@pytest.fixture
def four_steps(monkeypatch):
    monkeypatch.setattr(recurrences, "_MOST_STEPS", 4)


def test_the_steps_of_all_layers_count_together(four_steps):
    assert not left_in_pytorch(Tagger(nn.GRU(4, 4)), (4, 9, 4))
    model = Tagger(nn.GRU(4, 4), nn.RNN(4, 4, 2), nn.RNN(4, 4, nonlinearity="relu"))
    assert len(left_in_pytorch(model, (2, 9, 4))) == 3


def test_it_is_unrolled_where_an_engine_must_hold_it(four_steps):
    assert not left_in_pytorch(Tagger(nn.RNN(4, 4)), (5, 2, 4), require_full_compilation=True)


def test_it_is_unrolled_as_a_refit_would_unroll_it(four_steps):
    model, options = Tagger(nn.RNN(4, 4)), {"immutable_weights": False, "dryrun": True}
    compiled = compile_model(model, (rand(5, 2, 4),), frontend="top", **options)
    assert "aten.tanh.default" in map(operator_name, nodes_of(compiled))

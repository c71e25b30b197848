import operator

import pytest
import torch
import torch.nn.functional as F
from support.harness import compile_model, on_device, rand
from torch.fx import GraphModule

from trt_patches.patches.engines import attention_bias

KERNEL = torch.ops.aten._scaled_dot_product_efficient_attention.default


def attend(x, bias):
    padded = F.pad(bias * 2, (0, 16 - bias.shape[3]))[..., : bias.shape[3]]
    return KERNEL(x, x, x, padded, False, scale=0.3)[0] + 1


@pytest.mark.gpu
def test_a_bias_from_an_engine():
    sample = on_device([rand(2, 2, 9, 16), rand(2, 2, 9, 9)])
    compiled = compile_model(attend, sample, torch_executed_ops={KERNEL})
    torch.testing.assert_close(compiled(*sample), attend(*sample))


def test_the_operator_gets_the_kernels_arguments():
    x, bias = rand(2, 2, 9, 16), rand(2, 2, 9, 9)
    graph = torch.fx.Graph()
    parts = graph.placeholder("x"), graph.placeholder("bias")
    kernel = graph.call_function(KERNEL, (*[parts[0]] * 3, parts[1], False), {"scale": 0.3})
    graph.output(graph.call_function(operator.getitem, (kernel, 0)))
    module = attention_bias._compile(GraphModule, {}, graph)
    assert torch.equal(module(x, bias), F.scaled_dot_product_attention(x, x, x, bias, scale=0.3))

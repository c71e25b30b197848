import pytest
import torch
from support.harness import check, dim, rand, upstream
from torch import nn

from trt_patches.fx.nodes import is_dynamic, value_of
from trt_patches.patching.edits import Edits


class Heads(nn.Linear):
    def forward(self, x):
        batch, length, _ = x.shape
        y = super().forward(x.tanh()).reshape(batch * length, 2, 4).logcumsumexp(1)
        return super().forward(y.reshape(batch, length, 8).sin()).flatten(0, 1) * length, batch + 1


@pytest.mark.parametrize("fast", [True, False])
def test_no_engine_returns_a_size(fast):
    samples = [(rand(*sizes, 8),) for sizes in ((3, 5), (2, 7))]
    dynamic = ({0: dim("batch", 2, 4), 1: dim("length", 2, 9)},)
    options = {
        "torch_executed_ops": {"torch.ops.aten.linear.default"},
        "use_fast_partitioner": fast,
    }
    compiled = check(Heads(8, 8), samples, dynamic, pytorch=None, atol=1e-2, **options)
    engines = [n for n in compiled.graph.nodes if str(n.target).startswith("_run_on_acc")]
    results = torch.utils._pytree.tree_leaves([value_of(engine) for engine in engines])
    assert len(engines) > 1
    assert not any(map(is_dynamic, results))


def unflattened(x):
    batch, length, width = x.shape
    rows = (x * 2).reshape(batch * length, width).logcumsumexp(1)
    return rows.reshape(batch, length, width).sum(1)


@pytest.mark.parametrize("frontend", ["dynamo", "torch.compile"])
def test_a_size_that_no_tensor_has_reaches_its_engine_as_a_shape(frontend):
    taken = []
    with Edits() as edits:

        def record(inner, part, *args, **kwargs):
            taken.extend(value_of(list(part.graph.find_nodes(op="placeholder"))))
            return inner(part, *args, **kwargs)

        edits.intercept(upstream.hook("convert_module"), record)
        samples = [(rand(*sizes, 8),) for sizes in ((3, 5), (2, 7), (1, 2), (4, 9))]
        dynamic = ({0: dim("batch", 1, 4), 1: dim("length", 2, 9)},)
        check(unflattened, samples, dynamic, pytorch=["logcumsumexp"], frontend=frontend)
    assert taken
    assert all(isinstance(value, torch.Tensor) for value in taken)

"""What the CUDA graphs decide before a GPU is needed."""

import pytest
import torch
from support.harness import DEVICE, OPTIONS, rand, torch_tensorrt
from torch import nn

from trt_patches.errors import PatchError
from trt_patches.fx.nodes import nodes_of
from trt_patches.patches.engines.cuda_graphs.obstacles import _reason
from trt_patches.patches.engines.cuda_graphs.replayer import Replayer
from trt_patches.patches.engines.cuda_graphs.watch import Watch
from trt_patches.patches.entry import own_weights
from trt_patches.patching.edits import Edits


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("form", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_a_sparse_weight_has_no_address_to_watch_and_prevents_a_graph(form):
    class Mixing(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("matrix", form(torch.eye(3, device=DEVICE)))

        def forward(self, x):
            return torch.mm(self.matrix, x.sin()).cos()

    options = OPTIONS | {"torch_executed_ops": {"torch.ops.aten.mm.default"}}
    compiled = torch_tensorrt.compile(Mixing(), inputs=[rand(3, 4).to(DEVICE)], **options)
    assert Watch(compiled).is_unchanged()
    assert "is sparse" in {_reason(node, False, False) for node in nodes_of(compiled)}


def test_a_replay_does_not_skip_the_check_of_shared_weights():
    model, x = nn.Sequential(nn.Tanh(), nn.Conv1d(3, 3, 1)).to(DEVICE), rand(3, 4).to(DEVICE)
    options = OPTIONS | {"torch_executed_ops": {"torch.ops.aten.convolution.default"}}
    with Edits() as edits:
        edits.intercept(own_weights._have_room, lambda inner, weights: False)
        compiled = torch_tensorrt.compile(model, inputs=[x], **options)
    replayer = Replayer(compiled)
    replayer.is_active, replayer._watch = True, Watch(compiled)
    nn.init.ones_(model[1].weight)
    with pytest.raises(PatchError, match="has changed") as caught:
        replayer(x)
    assert "_call_impl" not in [entry.name for entry in caught.traceback]

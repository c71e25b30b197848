import torch
import torch.nn.functional as F
from support.harness import check, dim, rand
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x):
        batch, length, _ = x.shape
        heads = self.qkv(x.tanh()).reshape(batch, length, 3, 2, 8).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(*heads.unbind()).transpose(1, 2).contiguous()
        return x + self.out(F.dropout(y.view(batch, length, 16), training=False))


def test_an_attention_block_has_no_engine_between_its_products():
    aten = torch.ops.aten
    named = {aten.linear.default, aten.scaled_dot_product_attention.default}
    samples = [(rand(n, 5, 16),) for n in (3, 1)]
    dynamic = ({0: dim("batch", 1, 4)},)
    compiled = check(Block(), samples, dynamic, pytorch=None, atol=1e-5, torch_executed_ops=named)
    record = compiled.meta["trt_patches"]
    assert record["engines"] == 2
    assert not any(
        "aten.clone" in call or "copy.default" in call for call, _ in record["pytorch_nodes"]
    )

import torch
import transformers
from support.harness import check, rand


def test_windowed_attention_in_half_precision():
    sizes = {"image_size": 16, "patch_size": 2, "embed_dim": 32, "window_size": 4}
    swin = transformers.SwinModel(transformers.SwinConfig(**sizes, depths=[1], num_heads=[1]))

    class Features(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.swin = swin.half()

        def forward(self, x):
            return self.swin(x)[0]

    check(Features(), [(rand(2, 3, 16, 16).half(),)], atol=0.02)

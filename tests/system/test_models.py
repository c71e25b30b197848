"""Whole models from transformers, each as one engine with dynamic sizes."""

import pytest
import torch
from support.harness import GPU, check, dim

transformers = pytest.importorskip("transformers")
TINY = {
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
SIZES = [{0: dim("batch", 1, 8), 1: dim("length", 2, 128)}] * 2


class HiddenStates(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, ids, mask):
        return self.inner(ids, attention_mask=mask, use_cache=False).last_hidden_state


def padded_batches():
    for batch, length in ((2, 16), (1, 5), (3, 41)):
        mask = torch.arange(length) < length - 2 * torch.arange(batch)[:, None]
        yield torch.randint(3, 100, (batch, length)).where(mask, 1), mask.long()


# TensorRT-RTX multiplies float32 matrices in TF32, whatever the options say.
ATOL = 2e-2 if GPU else 1e-4


@pytest.mark.parametrize(
    ("kind", "ours"),
    [("roberta", "cumsum native_layer_norm"), ("llama", "arange slice"), ("gpt2", "arange")],
)
@pytest.mark.sample(2)
def test_small(kind, ours):
    config = transformers.AutoConfig.for_model(kind, **TINY)
    model = transformers.AutoModel.from_config(config)
    compiled = check(HiddenStates(model), list(padded_batches()), SIZES, ours=ours, atol=ATOL)
    assert len(list(compiled.children())) == 1


@pytest.mark.slow
def test_pretrained_roberta_base():
    model = transformers.AutoModel.from_pretrained("FacebookAI/roberta-base")
    compiled = check(HiddenStates(model), list(padded_batches()), SIZES, ours="cumsum", atol=ATOL)
    assert len(list(compiled.children())) == 1

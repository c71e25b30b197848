"""A causal language model as one program, which serves both the prompt and each later token."""

from __future__ import annotations

from typing import Any

import torch
import torch_tensorrt
from torch import Tensor, nn

from .cache import Written, slots_like


class Decoder(nn.Module):
    def __init__(self, model: Any, batch: int, length: int) -> None:
        super().__init__()
        token = torch.zeros(1, 1, dtype=torch.int64, device=model.device)
        self.model = model
        self.slots = slots_like(model(token, use_cache=True).past_key_values, batch, length)

    def forward(self, ids: Tensor, positions: Tensor) -> Tensor:
        """Both are [row, token]. Returns the logits that follow the last token of each row."""
        cache = Written(self.slots, positions)
        given = {
            "position_ids": positions,
            "attention_mask": cache.mask(),
            "past_key_values": cache,
        }
        logits: Tensor = self.model(ids, **given, use_cache=True, logits_to_keep=1).logits
        return logits[:, 0]


@torch.no_grad()
def compile_decoder(
    model: Any, batch: int, longest_prompt: int, length: int, **options: Any
) -> Any:
    """The cache has `length` positions for each of `batch` rows."""
    tokens = torch_tensorrt.Input(
        min_shape=(batch, 1),
        opt_shape=(batch, 1),
        max_shape=(batch, longest_prompt),
        dtype=torch.int64,
    )
    decoder = Decoder(model, batch, length).eval()
    return torch_tensorrt.compile(decoder, inputs=[tokens, tokens], **options)

"""A model such as T5 or Whisper as two programs: its encoder, and one step of its decoder."""

from __future__ import annotations

from typing import Any

import torch
import torch_tensorrt
from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache

from .cache import Written, slots_like


class Encoder(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.encoder = model.get_encoder()

    def forward(self, source: Tensor, mask: Tensor | None = None) -> Tensor:
        states: Tensor = self.encoder(source, attention_mask=mask).last_hidden_state
        return states


class Step(nn.Module):
    def __init__(self, model: Any, states: Tensor, length: int) -> None:
        super().__init__()
        token = torch.zeros(len(states), 1, dtype=torch.int64, device=states.device)
        cache = model(encoder_outputs=(states,), decoder_input_ids=token).past_key_values
        self.model = model
        self.slots = slots_like(cache.self_attention_cache, len(states), length)

    def forward(self, ids: Tensor, position: Tensor, states: Tensor, mask: Any = None) -> Tensor:
        """`ids` is [row, 1], and `position` has one element, since all rows start together."""
        cache = Written(self.slots, position)
        logits: Tensor = self.model(
            encoder_outputs=(states,),
            attention_mask=mask,
            decoder_input_ids=ids,
            decoder_attention_mask=cache.mask(),
            past_key_values=EncoderDecoderCache(cache, DynamicCache()),
        ).logits
        return logits[:, 0]


def _up_to(longest: int | None, example: Tensor) -> Any:
    """The example's sizes, with a range on axis 1 if the sources differ in length."""
    if longest is None:
        return example
    low, usual, high = (
        (len(example), n, *example.shape[2:]) for n in (2, example.shape[1], longest)
    )
    return torch_tensorrt.Input(min_shape=low, opt_shape=usual, max_shape=high, dtype=example.dtype)


@torch.no_grad()
def compile_pair(
    model: Any,
    sources: list[Tensor],
    length: int,
    longest_source: int | None = None,
    **options: Any,
) -> tuple[Any, Any]:
    """`sources` is an example batch: token ids and their mask, or else audio features alone."""
    encoder = Encoder(model).eval()
    states, *masks = encoder(*sources), *sources[1:]
    step = Step(model, states, length).eval()
    first = [states.new_zeros(shape, dtype=torch.int64) for shape in ((len(states), 1), (1,))]
    read = [_up_to(longest_source, x) for x in (states, *masks)]
    return (
        torch_tensorrt.compile(
            encoder, inputs=[_up_to(longest_source, x) for x in sources], **options
        ),
        torch_tensorrt.compile(step, inputs=[*first, *read], **options),
    )

"""A KV cache in a module's buffers, which each call writes at the positions that it is given."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache


class Slots(nn.Module):
    """The keys and values of one layer, as [row, head, position, width]."""

    keys: Tensor
    values: Tensor

    def __init__(self, like: Tensor, batch: int, length: int) -> None:
        super().__init__()
        for name in ("keys", "values"):
            self.register_buffer(name, like.new_zeros(batch, like.shape[1], length, like.shape[3]))


def slots_like(cache: Any, batch: int, length: int) -> nn.ModuleList:
    """`cache` is what the model returned for any one call, and so has the shapes of its layers."""
    return nn.ModuleList(Slots(layer.keys, batch, length) for layer in cache.layers)


class Written(Cache):  # type: ignore[misc]
    """What the model gets as its cache. `positions` is [row, token], or [token] for all rows."""

    def __init__(self, slots: nn.ModuleList, positions: Tensor) -> None:
        super().__init__(layers=[])
        self.slots, self.positions = slots, positions

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        slots: Any = self.slots[layer_idx]
        for held, new in ((slots.keys, keys), (slots.values, values)):
            if self.positions.dim() == 1:
                held.index_copy_(2, self.positions, new)
            else:
                rows = torch.arange(len(held), device=held.device)[:, None]
                held[rows, :, self.positions] = new.transpose(1, 2)
        return slots.keys, slots.values

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self.positions.flatten()[0]

    def mask(self) -> Tensor:
        """Each token sees its own position and those before it, and so nothing that is stale."""
        keys = self.slots.get_buffer("0.keys")
        places = torch.arange(keys.shape[2], device=keys.device)
        hidden = places > torch.atleast_2d(self.positions)[:, None, :, None]
        return keys.new_zeros(()).masked_fill(hidden, torch.finfo(keys.dtype).min)

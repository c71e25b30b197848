"""Greedy generation from compiled or loaded programs. A worker needs no transformers for it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor


def _room_in(module: Any, needed: int) -> torch.device:
    """The positions are known here. On the GPU, one beyond the cache would end the process."""
    keys: Tensor = module.get_buffer("slots.0.keys")
    if needed > keys.shape[2]:
        raise ValueError(
            f"this request needs {needed} positions, and the cache has {keys.shape[2]}"
        )
    return keys.device


def continuations(decoder: Any, prompts: Sequence[Sequence[int]], count: int) -> Iterator[Tensor]:
    """Yields the next token of every row, `count` times, and never waits for the GPU.

    A shorter prompt repeats its first token at position 0, which writes the same entry again. All
    rows then end in the last column.
    """
    if not all(prompts):
        raise ValueError("a prompt needs at least one token")
    longest = max(map(len, prompts))
    device = _room_in(decoder, longest + count - 1)
    places = [[max(n, 0) for n in range(len(row) - longest, len(row))] for row in prompts]
    tokens = [[row[n] for n in own] for row, own in zip(prompts, places, strict=True)]
    ids, positions = torch.tensor([tokens, places], device=device)
    for _ in range(count):
        ids = decoder(ids, positions).argmax(1, keepdim=True)
        positions = positions[:, -1:] + 1
        yield ids


def answers(
    encoder: Any, step: Any, sources: Sequence[Tensor], start: Sequence[int], count: int
) -> Iterator[Tensor]:
    """The same for an encoder and its decoder, which begins with the tokens `start`."""
    device = _room_in(step, steps := len(start) + count - 1)
    read, rows = (encoder(*sources), *sources[1:]), len(sources[0])
    for number, position in enumerate(torch.arange(steps, device=device)[:, None]):
        if number < len(start):
            ids = torch.full((rows, 1), start[number], device=device)
        ids = step(ids, position, *read).argmax(1, keepdim=True)
        if number >= len(start) - 1:
            yield ids

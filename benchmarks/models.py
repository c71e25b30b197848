"""Whole models, with random weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .workload import DEVICE, Problem, Workload

F16 = torch.float16


class _Call(torch.nn.Module):
    def __init__(self, inner: torch.nn.Module, call: Callable[..., Tensor]) -> None:
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        return self.call(self.inner, ids, mask)


def _tokens(batch: int, length: int) -> tuple[Tensor, Tensor]:
    ids = torch.randint(10, 30000, (batch, length), device=DEVICE)
    return ids, torch.ones_like(ids)


def _roberta(dtype: torch.dtype, **options: Any) -> Problem:
    from transformers import RobertaConfig, RobertaModel

    config = RobertaConfig(max_position_embeddings=514, pad_token_id=1)
    model = RobertaModel(config, add_pooling_layer=False).to(dtype)
    call = _Call(model, lambda m, ids, mask: m(ids, mask).last_hidden_state)
    return Problem(call, _tokens(8, 512), options=options, atol=0.1)


def _llama(frontend: str, **options: Any) -> Problem:
    from transformers import LlamaConfig, LlamaModel

    config = LlamaConfig(
        hidden_size=1024, intermediate_size=2816, num_hidden_layers=4, num_attention_heads=8
    )
    with torch.device(DEVICE):
        model = LlamaModel._from_config(config, dtype=F16)
    call = _Call(model, lambda m, ids, mask: m(ids, mask, use_cache=False).last_hidden_state)
    return Problem(call, _tokens(1, 2048), options=options, frontend=frontend, atol=0.1)


def _decode(length: int, attends: bool) -> Problem:
    def step(keys: Tensor, values: Tensor, position: Tensor, token: Tensor) -> Tensor:
        keys[:, :, position] = token * 2
        values[:, :, position] = token + 1
        if not attends:
            return token.relu()
        visible = torch.arange(length, device=DEVICE) <= position
        return F.scaled_dot_product_attention(token, keys, values, visible[None])

    keys, values, token = (
        torch.randn(8, 8, n, 128, dtype=F16, device=DEVICE) for n in (length, length, 1)
    )
    position = torch.tensor([length // 2], device=DEVICE)
    return Problem(step, (keys, values, position, token), atol=0.02)


def _top_p() -> Problem:
    def nucleus(logits: Tensor) -> Tensor:
        ranked = logits.softmax(-1).sort(descending=True).values
        kept = ranked.masked_fill(ranked.cumsum(-1) - ranked > 0.9, 0)
        return kept / kept.sum(-1, keepdim=True)

    return Problem(nucleus, (3 * torch.randn(4, 128256, device=DEVICE),), atol=1e-4)


def workloads() -> Iterator[Workload]:
    model = partial(Workload, group="models", contenders=("eager", "stock", "patched"))
    yield model("RoBERTa-base 8x512, fp16", make=partial(_roberta, F16), stock_since="2.15")
    asked = partial(_roberta, torch.float32, enabled_precisions={F16})
    yield model("RoBERTa-base 8x512, fp32, enabled_precisions fp16", make=asked, stock_since="2.15")
    yield model("Llama prefill 1x2048", make=partial(_llama, "export"))
    traced = partial(_llama, "torch.compile")
    yield model("Llama prefill 1x2048, torch.compile", make=traced, contenders=("patched",))
    causal = partial(traced, attn_bias_is_causal=True)
    yield model(
        "Llama prefill 1x2048, torch.compile, attn_bias_is_causal",
        make=causal,
        contenders=("patched",),
    )
    for length in (4096, 40960):
        yield model(f"cache write 8x8x{length}x128", make=partial(_decode, length, False))
        yield model(f"decode step 8x8x{length}x128", make=partial(_decode, length, True))
    yield model("top-p over 128256 logits, batch 4", make=_top_p)

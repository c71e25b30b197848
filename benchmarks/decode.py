"""One decode step of a Llama-shaped model with a static cache. Wall time is the figure."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .workload import DEVICE, Problem, Workload

_HEAD = 64


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class _Layer(nn.Module):
    def __init__(self, heads: int, groups: int) -> None:
        super().__init__()
        width, linear = heads * _HEAD, partial(nn.Linear, bias=False)
        self.before, self.after = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.q, self.o = linear(width, width), linear(width, width)
        self.k, self.v = linear(width, groups * _HEAD), linear(width, groups * _HEAD)
        self.gate, self.up = linear(width, 4 * width), linear(width, 4 * width)
        self.down = linear(4 * width, width)

    def forward(
        self, x: Tensor, at: Tensor, turn: list[Tensor], mask: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        normed = self.before(x)
        q, k, v = (
            f(normed).unflatten(-1, (-1, _HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        keys[:, :, at], values[:, :, at] = _rotate(k, *turn), v
        group = q.shape[1] // k.shape[1]  # repeated as Hugging Face models do
        k, v = (t[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for t in (keys, values))
        attended = F.scaled_dot_product_attention(_rotate(q, *turn), k, v, mask)
        x = x + self.o(attended.transpose(1, 2).flatten(2))
        normed = self.after(x)
        result: Tensor = x + self.down(F.silu(self.gate(normed)) * self.up(normed))
        return result


class _Decoder(nn.Module):
    def __init__(self, layers: int, heads: int, groups: int, caches: list[Tensor]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_Layer(heads, groups) for _ in range(layers))
        for number, cache in enumerate(caches):
            self.register_buffer(f"cache{number}", cache)

    def forward(self, x: Tensor, at: Tensor, *given: Tensor) -> Tensor:
        caches = given or [getattr(self, f"cache{i}") for i in range(2 * len(self.layers))]
        angles = at[:, None] * 1e4 ** (-torch.arange(0, _HEAD, 2, device=x.device) / _HEAD)
        turn = [f(angles).repeat(1, 2).to(x.dtype) for f in (torch.cos, torch.sin)]
        mask = (torch.arange(caches[0].shape[2], device=x.device) <= at[:, None])[None, None]
        for i, layer in enumerate(self.layers):
            x = layer(x, at, turn, mask, *caches[2 * i : 2 * i + 2])
        return x


def step(
    batch: int, length: int, as_inputs: bool, layers: int = 8, heads: int = 32, groups: int = 8
) -> Problem:
    with torch.device(DEVICE):
        caches = [torch.randn(batch, groups, length, _HEAD).half() for _ in range(2 * layers)]
        model = _Decoder(layers, heads, groups, [] if as_inputs else caches).half()
        inputs = torch.randn(batch, 1, heads * _HEAD).half(), torch.tensor([2])
    return Problem(model, (*inputs, *(caches if as_inputs else ())), atol=0.05, cuda_graphs=True)


class _HuggingFace(nn.Module):
    def __init__(self, step: nn.Module) -> None:
        super().__init__()
        self.step = step

    def forward(self, ids: Tensor, at: Tensor) -> Tensor:
        logits: Tensor = self.step(input_ids=ids, cache_position=at)
        return logits


def llama(length: int = 4096, layers: int = 8, heads: int = 32, vocabulary: int = 32000) -> Problem:
    """The same shape from transformers, with an embedding and a head."""
    import transformers
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=heads * _HEAD,
        intermediate_size=4 * heads * _HEAD,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
    )
    with torch.device(DEVICE):
        model = transformers.LlamaForCausalLM._from_config(config, dtype=torch.float16)
        inputs = torch.tensor([[7]]), torch.tensor([2])
    model.generation_config = transformers.GenerationConfig(
        use_cache=True,
        cache_implementation="static",
        cache_config={"batch_size": 1, "max_cache_len": length, "device": DEVICE},
    )
    step = _HuggingFace(TorchExportableModuleWithStaticCache(model))
    return Problem(step, inputs, atol=0.05, cuda_graphs=True, strict=True)


def workloads() -> Iterator[Workload]:
    contenders = ("eager", "inductor", "patched", "patched+cudagraphs")
    for batch, length, as_inputs in (
        *((1, 4096, False), (8, 4096, False), (1, 4096, True), (8, 4096, True)),
        (1, 40960, False),
    ):
        name = f"decode, batch {batch}, cache of {length}{' as inputs' * as_inputs}"
        yield Workload(name, "decode", partial(step, batch, length, as_inputs), contenders)
    for batch, length, groups in ((1, 4096, 32), (4, 1000, 32), (16, 2048, 2)):
        name = f"decode, batch {batch}, cache of {length}, {groups} groups"
        make = partial(step, batch, length, False, groups=groups)
        yield Workload(name, "decode", make, contenders)
    yield Workload("decode, Llama from transformers", "decode", llama, contenders)

"""Hugging Face architectures (transformers 5.17.0): small configs, random weights, no downloads.

Choices that keep the comparison honest:
- Weights are redrawn (see `_build`). The default init has near-uniform attention and identity
  norms, so a wrong rotary angle or a dropped layer_norm bias would pass unnoticed.
- Outputs at padded positions are zeroed: they are unspecified and differ between attention kernels.
- Where eager's own rounding (against fp32, on CPU) uses over a third of the default tolerance,
  `atol` is about four times that rounding error.
- The first sample has no dynamic size of 1 (export would specialise it); later ones do.
- The decode cases mutate their cache inputs. Right outputs alone do not prove the caller's cache
  was written, so they rely on the runner comparing the inputs after the call.
"""

import torch
from torch import nn

from .kit import Case, case, dim, in_pytorch

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
VOCAB, HIDDEN, CACHE_LEN = 1000, 128, 64
SMALL = {
    "hidden_size": HIDDEN,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 256,
}
TEXT = dict(SMALL, vocab_size=VOCAB, max_position_embeddings=256, bos_token_id=2, eos_token_id=3)
GQA = dict(TEXT, num_key_value_heads=2)


class Wrap1(nn.Module):
    """`call(inner, *inputs)` behind a fixed signature, so `dynamic` has one entry per input."""

    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call
        self.eval().requires_grad_(False)

    def forward(self, x):
        return self.call(self.inner, x)


class Wrap2(Wrap1):
    def forward(self, x, y):
        return self.call(self.inner, x, y)


class Wrap3(Wrap1):
    def forward(self, x, y, z):
        return self.call(self.inner, x, y, z)


def _build(cls, config, dtype, **kwargs):
    """As from_pretrained(dtype=...) would (rotary inv_freq stays fp32), with telling weights."""
    torch.manual_seed(0)
    model = cls._from_config(config, dtype=dtype, **kwargs).eval().requires_grad_(False)
    for module in model.modules():
        kind = type(module).__name__
        for name, p in module.named_parameters(recurse=False):
            noise = torch.randn(p.shape)
            if "Norm" in kind and name == "weight":
                p.copy_(1 + 0.2 * noise)
            elif p.ndim == 1:
                p.copy_(0.1 * noise)
            elif isinstance(module, nn.Embedding) or any(
                w in name for w in ("position", "token", "sinks")
            ):
                p.copy_(0.5 * noise)
            else:
                fan_in = (
                    p.shape[0]
                    if kind == "Conv1D"
                    else p.shape[-1]
                    if "Experts" in kind
                    else p[0].numel()
                )
                p.copy_(noise / fan_in**0.5)
    return model


def _exportable_gqa():
    """Name of an SDPA attention whose repeat_kv exports with a dynamic key length.

    The stock one makes torch 2.11 emit the guard min(32*seq, 64*seq) == 32*seq, which export cannot
    prove and rejects. The same expand + reshape in (batch, seq, head, dim) order is accepted.
    """
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.masking_utils import sdpa_mask

    def attention(module, query, key, value, mask, **kwargs):
        def repeat(x):
            x = x.transpose(1, 2)[:, :, :, None].expand(-1, -1, -1, module.num_key_value_groups, -1)
            return x.flatten(2, 3).transpose(1, 2)

        return sdpa_attention_forward(None, query, repeat(key), repeat(value), mask, **kwargs)

    AttentionInterface.register("exportable_gqa", attention)
    AttentionMaskInterface.register("exportable_gqa", sdpa_mask)
    return "exportable_gqa"


def _tokens(batch, length, pad=0, left=False):
    """Token ids and an int64 mask; every row is padded differently, the first not at all."""
    ids = torch.randint(10, VOCAB, (batch, length))
    kept = torch.tensor([max(1, length - row * length // (batch + 1)) for row in range(batch)])
    mask = torch.arange(length) < kept[:, None]
    mask = mask.flip(1) if left else mask
    return ids.masked_fill(~mask, pad), mask.long()


def _unpadded(x, mask):
    return x.masked_fill(mask[..., None] == 0, 0)


def _hidden(model, ids, mask):
    return _unpadded(model(input_ids=ids, attention_mask=mask).last_hidden_state, mask)


def _logits(model, ids, mask):
    return _unpadded(model(input_ids=ids, attention_mask=mask, use_cache=False).logits, mask)


def _prefill(model, ids, mask):
    """As generate() on a left-padded batch: positions from the mask, last-token logits, K/V."""
    positions = (mask.cumsum(-1) - 1).masked_fill(mask == 0, 0)
    out = model(
        input_ids=ids, attention_mask=mask, position_ids=positions, use_cache=True, logits_to_keep=1
    )
    last = out.past_key_values.layers[-1]
    return out.logits, _unpadded(last.keys, mask[:, None]), _unpadded(last.values, mask[:, None])


def _text(model, call, pad=0, left=False, **kwargs):
    shape = {0: dim("batch", 1, 8), 1: dim("seq", 2, 128)}
    samples = [_tokens(b, s, pad, left) for b, s in ((3, 24), (1, 7), (8, 128))]
    return Case(Wrap2(model, call), samples, (shape, shape), **kwargs)


# Text encoders


@case
def model_roberta():
    """RoBERTa, fp16: position ids from an int32 cumsum over a dynamic sequence."""
    from transformers import RobertaConfig, RobertaModel

    def call(model, ids, mask):
        out = model(input_ids=ids, attention_mask=mask)
        return _unpadded(out.last_hidden_state, mask), out.pooler_output

    return _text(
        _build(RobertaModel, RobertaConfig(**TEXT, pad_token_id=1), F16), call, pad=1, atol=0.035
    )


@case
def model_t5_encoder():
    """T5 v1.1 encoder, fp16: relative position buckets from two dynamic aranges, fp16 inf clamp."""
    from transformers import T5Config, T5EncoderModel

    config = T5Config(
        vocab_size=VOCAB, d_model=HIDDEN, d_kv=32, d_ff=256, num_layers=2, num_heads=4,
        feed_forward_proj="gated-gelu",
        # At 128, distances 16, 32, 64 sit exactly on a bucket edge.
        relative_attention_max_distance=100,
    )  # fmt: skip
    model = _build(T5EncoderModel, config, F16)
    for block in model.encoder.block:  # T5 folds the attention scale into its weights
        block.layer[0].SelfAttention.q.weight.mul_(32**-0.5)
    return _text(model, _hidden, atol=0.025)


# Decoders, whole prompt


@case
def model_bloom():
    """BLOOM, fp16, left padded: ALiBi from a cumsum of the mask, baddbmm attention."""
    from transformers import BloomConfig, BloomForCausalLM

    config = BloomConfig(vocab_size=VOCAB, hidden_size=HIDDEN, n_layer=2, n_head=4)
    model = Wrap2(_build(BloomForCausalLM, config, F16), _logits)
    # Batch is fixed at 1: with more, the head reshapes raise min(seq, 4*seq) guards that export
    # rejects.
    samples = [tuple(x[1:].clone() for x in _tokens(2, s, pad=3, left=True)) for s in (24, 7, 128)]
    return Case(model, samples, ({1: dim("seq", 2, 128)},) * 2)


@case
def model_gpt2():
    """GPT-2, fp32, no mask: arange positions, and the cumsum transformers adds to detect packed
    sequences.
    """
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=VOCAB,
        n_embd=HIDDEN,
        n_layer=2,
        n_head=4,
        n_positions=256,
        bos_token_id=2,
        eos_token_id=3,
    )
    # Eager attention: with SDPA, run_decompositions() on CPU fails on a view of the attention
    # output.
    gpt2 = _build(GPT2LMHeadModel, config, F32, attn_implementation="eager")
    model = Wrap1(gpt2, lambda m, ids: m(input_ids=ids, use_cache=False).logits)
    samples = [_tokens(b, s)[:1] for b, s in ((3, 24), (1, 7), (8, 128))]
    return Case(
        model, samples, ({0: dim("batch", 1, 8), 1: dim("seq", 2, 128)},), atol=0.02
    )  # TF32


@case
def model_llama_prefill():
    """Llama prefill, fp16, left padded: cumsum positions, rotary, grouped-query expand, K/V
    returned.
    """
    from transformers import LlamaConfig, LlamaForCausalLM

    model = _build(LlamaForCausalLM, LlamaConfig(**GQA), F16, attn_implementation=_exportable_gqa())
    return _text(model, _prefill, left=True, atol=0.025)


@case
def model_gpt_neox():
    """GPT-NeoX (Pythia), fp16: rotary on a quarter of each head, parallel residual."""
    from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

    return _text(_build(GPTNeoXForCausalLM, GPTNeoXConfig(**TEXT, rotary_pct=0.25), F16), _logits)


# Audio and vision


@case
def model_whisper_encoder():
    """Whisper encoder, fp16: the 3000 mel frames that the model fixes, dynamic batch."""
    from transformers import WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    config = WhisperConfig(
        d_model=HIDDEN, encoder_layers=2, encoder_attention_heads=4, encoder_ffn_dim=256
    )
    model = Wrap1(_build(WhisperEncoder, config, F16), lambda m, mel: m(mel).last_hidden_state)
    return Case(
        model, [(torch.randn(b, 80, 3000).half(),) for b in (2, 1, 4)], ({0: dim("batch", 1, 4)},)
    )


@case
def model_detr_sine_position():
    """DETR sine position embedding, fp16: cumsum of a pixel mask along dynamic height and width."""
    from transformers.models.detr.modeling_detr import DetrSinePositionEmbedding

    def call(embed, features, mask):
        position = embed(
            shape=features.shape, device=features.device, dtype=features.dtype, mask=mask
        )
        return features + position

    def sample(batch, height, width):
        mask = torch.zeros(batch, height, width, dtype=torch.bool)
        for row in range(batch):
            mask[row, : height - 2 * row, : width - 3 * row] = True
        return (0.1 * torch.randn(batch, 64, height, width)).half(), mask

    torch.manual_seed(0)
    b, h, w = dim("batch", 1, 4), dim("height", 4, 42), dim("width", 4, 42)
    return Case(
        Wrap2(DetrSinePositionEmbedding(32, normalize=True), call),
        [sample(2, 13, 17), sample(1, 7, 5), sample(4, 25, 42)],
        ({0: b, 2: h, 3: w}, {0: b, 1: h, 2: w}),
        atol=0.015,
    )


@case
def model_vit():
    """ViT, fp16: class token expanded to a dynamic batch."""
    from transformers import ViTConfig, ViTModel

    model = _build(ViTModel, ViTConfig(**SMALL, image_size=64, patch_size=16), F16)
    samples = [(torch.randn(b, 3, 64, 64).half(),) for b in (2, 1, 8)]
    return Case(
        Wrap1(model, lambda m, x: m(x).to_tuple()), samples, ({0: dim("batch", 1, 8)},), atol=0.02
    )


# Mixture of experts, vision-language


def _mixtral_block(dtype, experts):
    from transformers import MixtralConfig, MixtralModel

    config = MixtralConfig(**GQA, num_local_experts=4, num_experts_per_tok=2)
    block = _build(MixtralModel, config, dtype, experts_implementation=experts).layers[0].mlp
    samples = []
    for batch, length in ((3, 24), (1, 7), (4, 64)):
        # Keep tokens with a clear second expert: a near tie would route differently by rounding
        # alone.
        pool = torch.randn(4 * batch * length, HIDDEN).to(dtype)
        top = (pool.float() @ block.gate.weight.float().T).topk(3).values
        samples.append(
            (
                pool[top[:, 1] - top[:, 2] > 0.1][: batch * length]
                .view(batch, length, HIDDEN)
                .clone(),
            )
        )
    return block, samples, ({0: dim("batch", 1, 4), 1: dim("seq", 2, 64)},)


@case
@in_pytorch("nonzero")
def model_mixtral_moe_index_add():
    """Mixtral MoE block, fp16, with the classic per-expert loop: nonzero, gather, in-place
    index_add_.
    """

    def call(
        block, x
    ):  # MixtralExperts.forward, over all experts: its loop over hit experts cannot export
        flat, experts = x.flatten(0, 1), block.experts
        _, weights, chosen = block.gate(flat)
        out = torch.zeros_like(flat)
        for e in range(experts.num_experts):
            token, slot = torch.where(chosen == e)
            gate, up = nn.functional.linear(flat[token], experts.gate_up_proj[e]).chunk(2, dim=-1)
            y = nn.functional.linear(experts.act_fn(gate) * up, experts.down_proj[e])
            out.index_add_(0, token, (y * weights[token, slot, None]).to(out.dtype))
        return out.view_as(x)

    block, samples, dynamic = _mixtral_block(F16, "eager")
    return Case(Wrap1(block, call), samples, dynamic)


@case
def model_mixtral_moe_grouped():
    """Mixtral MoE block, bf16, as transformers 5 runs it by default: sort, histc, cumsum, grouped
    matmul.
    """
    block, samples, dynamic = _mixtral_block(BF16, "grouped_mm")
    return Case(Wrap1(block, lambda m, x: m(x)), samples, dynamic)


@case
def model_llava_merge():
    """LLaVA, fp16: CLIP features replace image tokens by masked_scatter, then a Llama decoder."""
    from transformers import CLIPVisionConfig, LlamaConfig, LlavaConfig, LlavaModel

    image_token, patches = 5, 4
    config = LlavaConfig(
        vision_config=CLIPVisionConfig(**SMALL, image_size=32, patch_size=16),
        text_config=LlamaConfig(**TEXT),  # as LLaVA-1.5: no grouped-query attention
        image_token_index=image_token,
        image_seq_length=patches,
    )

    # LlavaModel.forward, less its per-image list and its token-count check (which breaks
    # run_decompositions).
    def call(model, ids, mask, pixels):
        hidden = model.vision_tower(pixels, output_hidden_states=True).hidden_states[-2]
        features = model.multi_modal_projector(hidden[:, 1:])
        embeds = model.get_input_embeddings()(ids)
        embeds = embeds.masked_scatter((ids == image_token)[..., None], features)
        out = model.language_model(inputs_embeds=embeds, attention_mask=mask, use_cache=False)
        return _unpadded(out.last_hidden_state, mask)

    def sample(batch, length, images):
        ids, mask = _tokens(batch, length)
        for i in range(images):
            start = 1 + i % batch + (i // batch) * (patches + 1)
            ids[i % batch, start : start + patches] = image_token
        return ids, mask, torch.randn(images, 3, 32, 32).half()

    model = Wrap3(_build(LlavaModel, config, F16), call)
    shape = {0: dim("batch", 1, 4), 1: dim("seq", 8, 128)}
    samples = [sample(2, 24, 3), sample(1, 9, 1), sample(4, 128, 6)]
    return Case(model, samples, (shape, shape, {0: dim("images", 1, 8)}), atol=0.03)


# Decode steps that write into the caller's cache


class Decode(nn.Module):
    def __init__(self, inner, step):
        super().__init__()
        self.inner, self.step = inner, step
        self.eval().requires_grad_(False)

    def forward(self, ids, position, k0, v0, k1, v1):
        logits = self.step(self.inner, ids, position, [(k0, v0), (k1, v1)])
        return logits, k0, v0, k1, v1


def _caches(batch):
    return [torch.randn(batch, 2, CACHE_LEN, HIDDEN // 4).half() for _ in range(4)]


@case
def model_llama_decode_static_cache():
    """Llama decode, fp16: transformers' StaticCache over input buffers (index_copy_), 1 to 8 new
    tokens.
    """
    from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

    def step(model, ids, past, buffers):
        cache = StaticCache(config=model.config, max_cache_len=CACHE_LEN)
        for layer, (k, v) in zip(cache.layers, buffers, strict=False):
            layer.keys, layer.values, layer.cumulative_length = k, v, past[0].clone()
            layer.dtype, layer.device, layer.batch_size, layer.is_initialized = (
                k.dtype,
                k.device,
                k.shape[0],
                True,
            )
        return model(input_ids=ids, past_key_values=cache, use_cache=True).logits

    model = Decode(_build(LlamaForCausalLM, LlamaConfig(**GQA), F16), step)
    samples = [
        (_tokens(batch, new)[0], torch.tensor([past]), *_caches(batch))
        for batch, new, past in ((2, 3, 10), (1, 1, CACHE_LEN - 1), (4, 8, 0))
    ]
    b = dim("batch", 1, 4)
    return Case(model, samples, ({0: b, 1: dim("new", 1, 8)}, None, *[{0: b}] * 4))

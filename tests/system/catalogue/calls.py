"""The models of transformers that take other inputs than the rest of their task.

Positions and layouts are made inside the call, so that any values of the inputs are valid.
"""

import torch

from ..acceptance import zoo


def _text_and(*shapes):
    def draw(batch, length):
        return *zoo.token_ids(batch, length), *(torch.randn(batch, *shape) for shape in shapes)

    return draw


def _text_and_sound(batch, length):
    """Each token has eight frames of a spectrogram."""
    return *zoo.token_ids(batch, length), torch.randn(batch, length, 8, 128)


def _state_and_cache(batch, length):
    return torch.randn(batch, 1, 128), torch.randn(batch, 2, 2, length, 16)


def _read(model, ids, mask, **others):
    logits = model(input_ids=ids, attention_mask=mask, use_cache=False, **others).logits
    return zoo.unpadded(logits, mask)


def _decode(model, ids, mask, **others):
    out = model(decoder_input_ids=ids, decoder_attention_mask=mask, use_cache=False, **others)
    return zoo.unpadded(out.logits, mask)


def _first(count, like):
    """A mask of the first tokens of each row."""
    return (torch.arange(like.shape[1], device=like.device) < count).expand_as(like)


def _captioner(model, ids, mask, pixels):
    return _decode(model, ids, mask, pixel_values=pixels)


def _diffusion_gemma(model, ids, mask):
    """The prompt reaches the decoder through the cache, and a canvas of tokens is denoised."""
    canvas = ids[:, :4].flip(1)
    seen = torch.cat([mask, torch.ones_like(canvas)], 1)
    return model(ids, mask, decoder_input_ids=canvas, decoder_attention_mask=seen).logits


def _gemma_assistant(model, state, cache):
    """It drafts one token from the state, the keys and the values of a larger model."""
    shared = dict.fromkeys(("full_attention", "sliding_attention"), cache.unbind(1))
    return model(inputs_embeds=state, shared_kv_states=shared).logits


def _idefics(model, ids, mask, pixels):
    return _read(model, ids, mask, pixel_values=pixels, image_attention_mask=mask[..., None])


def _instructblip_video(model, ids, mask, frames):
    places = _first(frames.shape[1] * model.config.num_query_tokens, ids)
    prompt = ids.clamp(min=1).masked_fill(places, model.config.video_token_index)
    return _read(model, prompt, mask, pixel_values=frames, qformer_input_ids=ids)


def _kosmos(model, ids, mask, pixels):
    places = _first(model.config.latent_query_num, ids)
    return _read(model, ids, mask, pixel_values=pixels, image_embeds_position_mask=places)


def _musicgen(model, ids, mask):
    """Each codebook has a row of tokens, and a row of logits."""
    books = model.config.num_codebooks
    rows = torch.stack([ids // (book + 1) for book in range(books)], 1).flatten(0, 1)
    logits = model(input_ids=rows, attention_mask=mask, use_cache=False).logits
    return zoo.unpadded(logits.unflatten(0, (-1, books)), mask[:, None])


def _pi0(model, ids, mask, pixels, motion):
    """One step of denoising. The rows of `motion` are the state and then the noisy actions."""
    picture = ids.new_full((ids.shape[0], 16), model.config.vlm_config.image_token_index)
    return model(
        state=motion[:, 0],
        noise=motion[:, 1:],
        timestep=motion[:, 0, 0].sigmoid(),
        input_ids=torch.cat([picture, ids.clamp(min=1)], 1),
        attention_mask=torch.cat([torch.ones_like(picture), mask], 1),
        pixel_values=pixels,
        pixel_attention_mask=torch.ones_like(ids[:, :1], dtype=torch.bool),
    ).logits


def _pix2struct(model, ids, mask, patches):
    """A patch starts with its row and its column."""
    index = torch.arange(patches.shape[1], device=patches.device)
    places = torch.stack([index // 4 + 1, index % 4 + 1], -1).to(patches.dtype)
    patches = torch.cat([places.expand(patches.shape[0], -1, -1), patches], -1)
    return _decode(model, ids, mask, flattened_patches=patches)


def _shieldgemma(model, ids, mask):
    """It answers at the last token, so the padding goes to the left."""
    return model(input_ids=ids.flip(1), attention_mask=mask.flip(1), use_cache=False).logits


def _siglip2(model, patches):
    grids = torch.tensor([4, 6], device=patches.device).expand(patches.shape[0], 2)
    return model(patches, torch.ones_like(patches[..., 0], dtype=torch.long), grids).logits


def _udop(model, ids, mask):
    """Each token has a box on the page."""
    boxes = torch.stack([ids % 8, ids % 5, ids % 8 + 8, ids % 5 + 8], -1).to(model.dtype) / 16
    return _read(model, ids, mask, bbox=boxes, decoder_input_ids=ids)


def _voxtral(model, ids, mask, frames):
    delay = model.config.default_num_delay_tokens
    return _read(model, ids, mask, input_features=frames.flatten(1, 2).mT, num_delay_tokens=delay)


# Each entry has a function from a batch and a length to a sample, and the call that takes it.
CALLS = {
    "causal gemma4_assistant": (_state_and_cache, _gemma_assistant),
    "causal gemma4_unified_assistant": (_state_and_cache, _gemma_assistant),
    "causal musicgen": (zoo.token_ids, _musicgen),
    "causal musicgen_melody": (zoo.token_ids, _musicgen),
    "multimodal diffusion_gemma": (zoo.token_ids, _diffusion_gemma),
    "multimodal idefics": (_text_and((1, 3, 32, 32)), _idefics),
    "multimodal instructblipvideo": (_text_and((2, 3, 32, 32)), _instructblip_video),
    "multimodal kosmos-2": (_text_and((3, 32, 32)), _kosmos),
    "multimodal pi0": (_text_and((1, 3, 32, 32), (9, 32)), _pi0),
    "multimodal pix2struct": (_text_and((16, 768)), _pix2struct),
    "multimodal pp_formulanet": (_text_and((3, 32, 32)), _captioner),
    "multimodal udop": (zoo.token_ids, _udop),
    "multimodal vision-encoder-decoder": (_text_and((3, 32, 32)), _captioner),
    "seq2seq voxtral_realtime": (_text_and_sound, _voxtral),
    "vision shieldgemma2": (zoo.token_ids, _shieldgemma),
    "vision siglip2": (lambda batch, _: (torch.randn(batch, 24, 768),), _siglip2),
}

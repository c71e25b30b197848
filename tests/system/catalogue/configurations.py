"""Small configurations for the models of transformers."""

import copy
import dataclasses
import re

import transformers

from ..acceptance import zoo

SHRUNK = {
    64: "hidden_size d_model n_embd embedding_size emb_dim embed_dim word_embed_proj_dim lru_width "
    "attention_hidden_size d_latents output_hidden_size out_hidden_size",
    128: "intermediate_size ffn_dim d_ff d_inner n_inner encoder_ffn_dim decoder_ffn_dim dff "
    "hidden_dim ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size "
    "shared_intermediate_size intermediate_size_mlp mamba_d_ssm expert_ffn_hidden_size "
    "dense_intermediate_size",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers depth "
    "num_decoder_layers num_encoder_layers num_key_value_heads num_experts_per_tok moe_topk "
    "num_experts_per_token num_self_attends_per_block linear_num_key_heads",
    4: "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads "
    "decoder_attention_heads num_experts num_local_experts n_routed_experts linear_num_value_heads",
    16: "head_dim d_kv d_head v_head_dim qk_nope_head_dim mamba_d_head mamba_head_dim "
    "global_head_dim linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input",
    8: "rotary_dim qk_rope_head_dim mamba_chunk_size chunk_size mamba_d_state ssm_state_size "
    "mamba_n_heads mamba_num_heads",
    32: "q_lora_rank kv_lora_rank",
    zoo.VOCAB: "vocab_size vocab_size_per_layer_input",
    1: "pad_token_id n_group topk_group first_k_dense_replace",
    3: "bos_token_id eos_token_id decoder_start_token_id",
    0: "num_kv_shared_layers",
}
_ROTARY = {"rope_type": "default", "rope_theta": 1e4}
_COMPASS = {"rope_parameters": {"full_attention": _ROTARY}}
_HYBRID = {"layers_block_type": ["hybrid"] * 2, "attention_hidden_size": 128, "n_mamba_heads": 2}
_PICTURE = {"image_size": 32, "patch_size": 8}
_DECODER = zoo.TEXT | {"model_type": "bert", "is_decoder": True, "add_cross_attention": True}
_GROUPED = zoo.TEXT | {"num_key_value_heads": 2}
_GEMMA = _GROUPED | {"head_dim": 16, "global_head_dim": 16, "sliding_window": 16}
_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 128}
_ASSISTANT = {
    "backbone_hidden_size": 64,
    "text_config": _GEMMA | {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0},
}
_SOUND = {"num_filters": 4, "depths": [1] * 7}
# These have no usual configuration to shrink, or none for their parts, so they are given whole.
WHOLE = {
    "diffusion_gemma": {"text_config": _GEMMA | _EXPERTS, "vision_config": zoo.SMALL},
    "encoder-decoder": {"encoder": zoo.TEXT | {"model_type": "bert"}, "decoder": _DECODER},
    "gemma4_assistant": _ASSISTANT,
    "gemma4_unified_assistant": _ASSISTANT,
    "granite4_vision": {
        "text_config": _GROUPED,
        "vision_config": zoo.SMALL | _PICTURE,
        "deepstack_layer_map": [(-1, 0)],
        "downsample_rate": "1/2",
    },
    "vision-encoder-decoder": {
        "encoder": zoo.SMALL | _PICTURE | {"model_type": "vit"},
        "decoder": _DECODER,
    },
}
# Of these, only the decoder is a causal language model.
DECODERS = {"musicgen": "musicgen_decoder", "musicgen_melody": "musicgen_melody_decoder"}
# What these need besides, to be valid when they are small. A key may start with a task.
NEEDS = {
    "blip-2": {"image_token_index": 0},
    "blt": {
        "encoder_hash_byte_group_vocab": zoo.VOCAB,
        "encoder_config": {"hidden_size_global": 64},
        "decoder_config": {"hidden_size_global": 64},
    },
    "chameleon": {"vocabulary_map": {"<image>": zoo.VOCAB}},
    "cohere_compass": {"text_config": _COMPASS},
    "cohere_compass_text": _COMPASS,
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64},
    },
    "deepseek_ocr2": {"text_config": {"mlp_layer_types": ["dense", "sparse"]}},
    "emu3": {"vocabulary_map": {"<image>": zoo.VOCAB}, "vq_config": {"base_channels": 32}},
    "esmc": {"num_key_value_heads": 4, "vocab_size": zoo.VOCAB},
    "falcon_h1": {"mamba_d_head": 16},
    "gemma3n": {
        "text_config": {
            "intermediate_size": 128,
            "layer_types": ["sliding_attention", "full_attention"],
        },
        "vision_config": {"model_args": {"channel_multiplier": 0.125}},
    },
    "hunyuan_v1_moe": {"num_experts": 4, "moe_topk": 2},
    "hunyuan_vl": {"text_config": {"rope_parameters": _ROTARY | {"mrope_section": [16] * 4}}},
    "idefics": {"vision_config": _PICTURE},
    "inkling_mm_model": {
        "text_config": {
            "swa_num_attention_heads": 4,
            "swa_num_key_value_heads": 2,
            "swa_head_dim": 16,
            "sliding_window_size": 16,
        },
        # With fewer layers than scales, it needs SciPy to choose among them.
        "vision_config": {"patch_size": 2, "temporal_patch_size": 2, "num_hidden_layers": 3},
    },
    "instructblip": {"image_token_index": 0},
    "instructblipvideo": {"video_token_index": 0, "num_query_tokens": 2, "vision_config": _PICTURE},
    "kosmos-2": {"latent_query_num": 4, "vision_config": _PICTURE},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 8},
    "perception_lm": {
        "vision_config": {
            "architecture": "vit_pe_core_tiny_patch16_384",
            "model_args": {"embed_dim": 48, "depth": 2},
        }
    },
    "pi0": {
        "vlm_config": {"projection_dim": 64, "image_token_index": 0, "vision_config": _PICTURE}
    },
    "pp_formulanet": {
        "vision_config": {
            "image_size": 32,
            "patch_size": 4,
            "window_size": 3,
            "global_attn_indexes": [1],
            "decoder_hidden_size": 64,
        }
    },
    "qwen2_5_omni_thinker": {"vision_start_token_id": zoo.VOCAB},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": zoo.VOCAB},
    "step3p7": {"text_config": {"sliding_window": 16}},
    "vibevoice_asr": {
        "acoustic_tokenizer_encoder_config": _SOUND,
        "semantic_tokenizer_encoder_config": _SOUND,
    },
    "vision shieldgemma2": {"yes_token_index": 10, "no_token_index": 11},
    "xmod": {"default_language": "en_XX"},
    "zamba": _HYBRID,
    "zamba2": _HYBRID,
}
# The sections of a multimodal rotary embedding fix the width of a head.
WIDE_HEADS = {"hidden_size": 256, "num_attention_heads": 2, "head_dim": 128}


def _shrunk(config, kept, needs):
    """The arguments for a small configuration of the same class, and for those inside it."""
    usual = config.to_dict()
    small = {
        key: min(size, usual[key]) if size > 1 and not key.endswith("_id") else size
        for size, keys in SHRUNK.items()
        for key in keys.split()
        if type(usual.get(key)) is int and usual[key] > 0
    }
    unset = {"head_dim": 16, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    unset |= {"vocab_size": zoo.VOCAB, "n_routed_experts": 4, "num_experts": 4, "pad_token_id": 1}
    unset |= {"n_shared_experts": 1, "moe_intermediate_size": 128, "top_k_experts": 2}
    small |= {key: size for key, size in unset.items() if key in usual and usual[key] is None}
    if usual.get("sliding_window"):
        small["sliding_window"] = 16
    if "num_key_value_heads" in usual and "kv_lora_rank" in usual:
        small |= {"num_key_value_heads": 4, "head_dim": 8}
    small = {key: size for key, size in small.items() if not re.search(kept, key)}
    is_multimodal = re.search("(vl|omni|4v_moe|edge|compass)(_moe)?_text$", config.model_type)
    small |= WIDE_HEADS if is_multimodal else {}
    small |= (
        WIDE_HEADS | {"hidden_size": 128, "head_dim": 64}
        if config.model_type == "glm4v_text"
        else {}
    )
    fields = {field.name for field in dataclasses.fields(config)}
    for name in config.sub_configs.keys() & fields:
        if (inner := getattr(config, name)) is not None:
            small[name] = type(inner)(**_shrunk(inner, kept, needs.get(name, {})))
    return small | {
        key: copy.deepcopy(x) for key, x in needs.items() if key not in config.sub_configs
    }


def configurations(task, kind):
    """The smallest first. Some models tie the number of their layers or their widths to others."""
    if kind in WHOLE:
        yield lambda: transformers.AutoConfig.for_model(kind, **copy.deepcopy(WHOLE[kind]))
        return
    needs = NEEDS.get(f"{task} {kind}") or NEEDS.get(kind, {})
    kind = DECODERS.get(kind, kind)
    usual = transformers.AutoConfig.for_model(kind)
    layers, heads = "layers?$", "head|^hidden_size|d_model|n_embd|mamba|_per_tok"
    for kept in ("^$", layers, heads, f"{layers}|{heads}", "."):
        yield lambda kept=kept: transformers.AutoConfig.for_model(
            kind, architectures=[], **_shrunk(usual, kept, needs)
        )

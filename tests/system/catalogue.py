"""Every family of timm and every model of transformers' catalogues, compiled as the guide says.

Of timm it is the smallest model of each family, at its published size on a GPU, with a dynamic
batch. Those of transformers are shrunk by `SHRUNK`, and text has a dynamic batch and length.
Weights are random, and the settings are the defaults.

Beside the verdicts of the acceptance cases there are `mended` (right, after the self-check),
`net` (right, after a failed build), `split` (right, with its ranges in several parts),
`unexportable`, and `skipped` where the model does not run in eager as it is built here.
"""

import copy
import dataclasses
import inspect
import re
import warnings
import zlib

import torch
import transformers
from support.harness import DEVICE, GPU, TARGET, torch_tensorrt
from torch.utils._pytree import tree_leaves
from transformers.models.auto import modeling_auto

import trt_patches
from trt_patches.errors import one_line
from trt_patches.pipeline.outline import dynamic_engines, outline
from trt_patches.upstream import specialization

from .acceptance import zoo
from .acceptance.judge import left_in_pytorch

# Each task's class after "AutoModelFor", and its table in transformers.
TASKS = {
    "masked": ("MaskedLM", "MASKED_LM"),
    "seq2seq": ("Seq2SeqLM", "SEQ_TO_SEQ_CAUSAL_LM"),
    "multimodal": ("ImageTextToText", "IMAGE_TEXT_TO_TEXT"),
    "causal": ("CausalLM", "CAUSAL_LM"),
    "vision": ("ImageClassification", "IMAGE_CLASSIFICATION"),
    "audio": ("AudioClassification", "AUDIO_CLASSIFICATION"),
}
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
# What these need besides, to be valid when they are small.
NEEDS = {
    "blip-2": {"image_token_index": 0},
    "chameleon": {"vocabulary_map": {"<image>": zoo.VOCAB}},
    "cohere_compass": {"text_config": _COMPASS},
    "cohere_compass_text": _COMPASS,
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64},
    },
    "deepseek_ocr2": {"text_config": {"mlp_layer_types": ["dense", "sparse"]}},
    "emu3": {"vocabulary_map": {"<image>": zoo.VOCAB}},
    "esmc": {"num_key_value_heads": 4, "vocab_size": zoo.VOCAB},
    "falcon_h1": {"mamba_d_head": 16},
    "hunyuan_vl": {"text_config": {"rope_parameters": _ROTARY | {"mrope_section": [16] * 4}}},
    "instructblip": {"image_token_index": 0},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 8},
    "qwen2_5_omni_thinker": {"vision_start_token_id": zoo.VOCAB},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": zoo.VOCAB},
    "step3p7": {"text_config": {"sliding_window": 16}},
    "xmod": {"default_language": "en_XX"},
    "zamba": _HYBRID,
    "zamba2": _HYBRID,
}
# The sections of a multimodal rotary embedding fix the width of a head.
WIDE_HEADS = {"hidden_size": 256, "num_attention_heads": 2, "head_dim": 128}
# These run in eager only in float32, or are chaotic in half precision.
IN_FLOAT32 = {"fnet", "longt5", "mra"}
SIZES = (3, 24), (1, 7), (4, 64)  # the usual batch and length, the least and the greatest
MOST_WEIGHTS = 150e6


def names():
    import timm

    found, seen = [f"timm {family}" for family in timm.list_modules()], set()
    for task, (_, table) in TASKS.items():
        kinds = getattr(modeling_auto, f"MODEL_FOR_{table}_MAPPING_NAMES")
        found += [f"{task} {kind}" for kind in kinds if task != "causal" or kind not in seen]
        seen |= set(kinds)
    return found


def _weight_count(build):
    try:
        with torch.device("meta"):
            return sum(weight.numel() for weight in build().parameters())
    except (NotImplementedError, RuntimeError):  # it reads the values of a tensor as it is built
        return sum(weight.numel() for weight in build().parameters())


def _from_timm(family):
    import timm

    known = timm.list_models(module=family, pretrained=True) or timm.list_models(module=family)
    variants = sorted({name.partition(".")[0] for name in known if not name.startswith("test_")})
    little = r"tiny|nano|small|_s\d*$|_t$|_xs|b0|_0|11|18|26|50|mini"
    variants = [name for name in variants if re.search(little, name)] or variants
    count, variant = min((_weight_count(lambda n=n: timm.create_model(n)), n) for n in variants[:4])
    assert count < MOST_WEIGHTS, "too large"
    model = timm.create_model(variant)
    batches = (3, 1, 8) if GPU else (2, 1, 3)
    samples = [(torch.randn(batch, *model.pretrained_cfg["input_size"]),) for batch in batches]
    return zoo.Wrap(model, zoo.plain), samples, zoo.F16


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


def _configurations(kind):
    """The smallest first. Some models tie the number of their layers or their widths to others."""
    needs = NEEDS.get(kind, {})
    usual = transformers.AutoConfig.for_model(kind)
    layers, heads = "layers?$", "head|^hidden_size|d_model|n_embd|mamba|_per_tok"
    for kept in ("^$", layers, heads, f"{layers}|{heads}", "."):
        yield lambda kept=kept: transformers.AutoConfig.for_model(
            kind, architectures=[], **_shrunk(usual, kept, needs)
        )


def _samples(task, model):
    config, batches = model.config, [batch for batch, _ in SIZES]
    if config.model_type == "imagegpt":  # its pixels are tokens
        return [(zoo.token_ids(*size)[0],) for size in SIZES]
    if task == "vision":
        side = getattr(getattr(config, "vision_config", config), "image_size", 224)
        sides = (side, side) if isinstance(side, int) else side
        return [(torch.randn(batch, 3, *sides),) for batch in batches]
    if task != "audio":
        return [zoo.token_ids(*size) for size in SIZES]
    if hasattr(config, "conv_kernel"):
        return [(torch.randn(batch, length * 320),) for batch, length in SIZES]
    if hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
        shape = config.num_mel_bins, 2 * config.max_source_positions
    elif hasattr(config, "num_mel_bins"):
        shape = config.max_length, config.num_mel_bins
    else:
        shape = 40, config.feature_projection_input_dim
    return [(torch.randn(batch, *shape),) for batch in batches]


def _from_transformers(task, configuration):
    config, auto = configuration(), getattr(transformers, f"AutoModelFor{TASKS[task][0]}")
    assert _weight_count(lambda: auto.from_config(config)) < MOST_WEIGHTS, "too large"
    model = auto.from_config(config).float()
    takes = inspect.signature(model.forward).parameters

    def call(model, x, mask=None):
        if mask is None:
            return model(x)[0]
        extra = {"decoder_input_ids": x} if "decoder_input_ids" in takes else {}
        extra |= {} if task == "masked" else {"use_cache": False}
        if "pixel_values" in takes and takes["pixel_values"].default is inspect.Parameter.empty:
            side = config.vision_config.image_size
            extra["pixel_values"] = (
                x[:, :1, None, None].to(model.dtype).sin().expand(-1, 3, side, side)
            )
            extra |= dict.fromkeys(takes.keys() & {"qformer_input_ids"}, x)
        logits = model(input_ids=x, attention_mask=mask, **extra).logits
        return zoo.unpadded(logits[:, : mask.shape[1]], mask)

    dtype = (zoo.F16, zoo.BF16, zoo.F32)[zlib.crc32(config.model_type.encode()) % 3]
    dtype = zoo.F32 if config.model_type in IN_FLOAT32 else dtype
    return zoo.Wrap(model, call), _samples(task, model), dtype


def _error(got, exact):
    """Relative, in the row at the third quartile: a near tie in a router may change a few rows."""
    got, exact = tree_leaves(got)[0], tree_leaves(exact)[0]
    if got.shape != exact.shape or not got.isfinite().all():
        return float("inf")
    rows = (got.float() - exact).flatten(0, -2).square().mean(-1).sqrt()
    return (rows.quantile(0.75) / exact.square().mean().sqrt()).item()


def _with_references(fresh, samples, dtype):
    """The model in its type, its samples, their exact results and eager's own error."""
    samples = [tuple(x.to(DEVICE) for x in sample) for sample in samples]
    for redraws in (True, False):  # a deep network can be chaotic with redrawn weights
        wide = copy.deepcopy(fresh).eval()
        if redraws:
            zoo.redraw(wide)
        zoo.fit_batch_norms(wide.to(DEVICE).requires_grad_(False), samples[0])
        model, given = zoo.cast(wide, samples, dtype)
        wide, widened = zoo.cast(model, given, zoo.F32)
        exact, probe = [wide(*sample) for sample in widened], copy.deepcopy(model)
        for weight in probe.parameters() if dtype == zoo.F32 else ():
            weight.copy_(weight.half())  # with the digits of TF32, which engines use by default
        own = max(_error(probe(*sample), want) for sample, want in zip(given, exact, strict=True))
        if own < 0.05:
            return model, given, exact, max(own, 1e-3 if dtype == zoo.F32 else 2e-4)
    raise ValueError("eager itself is off by over 5%")


def prepared(name):
    torch.manual_seed(0)
    task, kind = name.split()
    if task == "timm":
        return _with_references(*_from_timm(kind))
    errors = []
    for configuration in _configurations(kind):
        try:
            return _with_references(*_from_transformers(task, configuration))
        except Exception as error:
            errors.append(error)
    raise errors[0]


def _spec(usual, least, most):
    if least.shape == most.shape:
        return torch_tensorrt.Input(usual.shape, dtype=usual.dtype)
    shapes = {"min_shape": least.shape, "opt_shape": usual.shape, "max_shape": most.shape}
    return torch_tensorrt.Input(**shapes, dtype=usual.dtype)


def judge(name, verifies=False):
    """The verdict and its detail. An error is raised."""
    try:
        model, samples, exact, own = prepared(name)
    except Exception as error:
        return "skipped", one_line(error)

    def worst(run, count=None):
        return max(_error(run(*x), want) for x, want in zip(samples[:count], exact, strict=False))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            specs = list(map(_spec, *samples))
            compiled = torch_tensorrt.compile(copy.deepcopy(model), inputs=specs, **TARGET)
        except Exception as error:
            if "cannot export this model" not in str(error):
                raise
            return "unexportable", one_line(error)
    error = worst(compiled)
    if engines := GPU and [e for part in compiled.modules() for e in dynamic_engines(part)]:
        with specialization.kernels(engines, specialization.SPECIALIZED):
            error = max(error, worst(compiled, 2))
    if error > (limit := max(10 * own, 0.02)):
        traced = (torch.export.export(model, x).module()(*x) for x in samples)
        if max(map(_error, traced, exact)) > limit:
            return "unexportable", "the exported program differs from eager"
        return "wrong", f"off by {error:.3g}, and eager by {own:.3g}"
    if verifies and not (report := trt_patches.verify(model, compiled, samples)):
        return "alarm", report.problems[0]
    if mended := [str(w.message) for w in caught if "an engine disagreed" in str(w.message)]:
        return "mended", mended[0]
    if netted := [str(w.message) for w in caught if "after a failure" in str(w.message)]:
        return "net", netted[0]
    left, parts = left_in_pytorch([compiled]), compiled.meta["trt_patches"].get("parts", ())
    detail = f"engines: {outline([compiled]).engines}; {', '.join(left)}"
    if len(parts) > 1:
        return "split", f"{detail}; {[part['sizes'] for part in parts]}"
    return "fallback" if left else "ok", detail

"""Builds the models of the catalogues, with random weights, and their samples.

Of timm it is the smallest model of each family, with a dynamic batch, and at its published size
unless that is large. Those of transformers are shrunk, and text has a dynamic batch and length.
"""

import inspect
import re
import zlib
from functools import partial

import torch
import transformers
from support.harness import GPU
from transformers.models.auto import modeling_auto

from ..acceptance import zoo
from .calls import CALLS
from .configurations import configurations

# Each task's class after "AutoModelFor", and its table in transformers.
TASKS = {
    "masked": ("MaskedLM", "MASKED_LM"),
    "seq2seq": ("Seq2SeqLM", "SEQ_TO_SEQ_CAUSAL_LM"),
    "multimodal": ("ImageTextToText", "IMAGE_TEXT_TO_TEXT"),
    "causal": ("CausalLM", "CAUSAL_LM"),
    "vision": ("ImageClassification", "IMAGE_CLASSIFICATION"),
    "audio": ("AudioClassification", "AUDIO_CLASSIFICATION"),
}
# These run in eager only in float32, or are chaotic in half precision.
IN_FLOAT32 = {"fnet", "longt5", "mra", "udop"}
# The automatic classes do not know the configurations that these are built from.
BY_CLASS = {"evolla", "musicgen", "musicgen_melody"}
# These families of timm are large, so each has a variant, the side of its pictures and its options.
SHRUNK_IN_TIMM = {
    "deepseek_vit": ("deepseek_vit_412m", 126, {"depth": 2}),
    "gemma4_vit": ("gemma4_vit_167m", 144, {"depth": 2}),
    "mobilenetv5": ("mobilenetv5_base", 256, {"channel_multiplier": 0.125}),
    "qwen3_vit": ("qwen3_vit_88m", 128, {"depth": 2}),
}
SIZES = (3, 24), (1, 7), (4, 64)  # the usual batch and length, the least and the greatest
MOST_WEIGHTS = 150e6


def _classes(task):
    return getattr(modeling_auto, f"MODEL_FOR_{TASKS[task][1]}_MAPPING_NAMES")


def names():
    import timm

    found, seen = [f"timm {family}" for family in timm.list_modules()], set()
    for task in TASKS:
        kinds = _classes(task)
        found += [f"{task} {kind}" for kind in kinds if task != "causal" or kind not in seen]
        seen |= set(kinds)
    return found


def _weight_count(build):
    try:
        with torch.device("meta"):
            return sum(weight.numel() for weight in build().parameters())
    except (NotImplementedError, RuntimeError):  # it reads the values of a tensor as it is built
        return sum(weight.numel() for weight in build().parameters())


def _smallest_of_timm(family):
    import timm

    known = timm.list_models(module=family, pretrained=True) or timm.list_models(module=family)
    variants = sorted({name.partition(".")[0] for name in known if not name.startswith("test_")})
    little = r"tiny|nano|small|_s\d*$|_t$|_xs|b0|_0|11|18|26|50|mini"
    variants = [name for name in variants if re.search(little, name)] or variants
    count, variant = min((_weight_count(lambda n=n: timm.create_model(n)), n) for n in variants[:4])
    assert count < MOST_WEIGHTS, "too large"
    return variant


def _from_timm(family):
    import timm

    if family in SHRUNK_IN_TIMM:
        variant, side, options = SHRUNK_IN_TIMM[family]
        model, shape = timm.create_model(variant, **options), (3, side, side)
    else:
        model = timm.create_model(_smallest_of_timm(family))
        shape = model.pretrained_cfg["input_size"]
    batches = (3, 1, 8) if GPU else (2, 1, 3)
    samples = [(torch.randn(batch, *shape),) for batch in batches]
    return zoo.Wrap(model, zoo.plain), samples, zoo.F16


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


def _from_transformers(task, kind, configuration):
    config, auto = configuration(), getattr(transformers, f"AutoModelFor{TASKS[task][0]}")
    build = auto.from_config
    if kind in BY_CLASS:
        build = getattr(transformers, _classes(task)[kind])._from_config
    assert _weight_count(lambda: build(config)) < MOST_WEIGHTS, "too large"
    model = build(config).float()
    dtype = (zoo.F16, zoo.BF16, zoo.F32)[zlib.crc32(config.model_type.encode()) % 3]
    dtype = zoo.F32 if config.model_type in IN_FLOAT32 else dtype
    if own := CALLS.get(f"{task} {kind}"):
        draw, call = own
        return zoo.Wrap(model, call), [draw(*size) for size in SIZES], dtype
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

    return zoo.Wrap(model, call), _samples(task, model), dtype


def builders(name):
    """Functions that each return a model, its samples and its type. The smallest comes first."""
    task, kind = name.split()
    if task == "timm":
        return [partial(_from_timm, kind)]
    return [partial(_from_transformers, task, kind, make) for make in configurations(task, kind)]

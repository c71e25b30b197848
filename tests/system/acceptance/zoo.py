"""A zoo of real architectures: tiny configs, random weights, no downloads. zoo_more.py adds to it.

Written for torch 2.11, transformers 5.17.0, timm 1.0, torchvision 0.26 and torchaudio 2.11.
A case is one call of `add`, or of a family's shorthand for it. To keep the comparison honest:
- Weights are redrawn (`redraw`), and batch norms get the statistics of the first sample. Default
  inits have near-uniform attention, identity norms and switched-off branches, which hide faults.
- Outputs at padded positions are zeroed: they are unspecified and differ between attention kernels.
- `atol` comes from an eager run on the CPU (`tolerance`).
- No output hangs on a near tie: experts are routed by wide margins (`widen_routing`), and models
  stop before NMS, top-k proposals and codebook searches.
- An axis given as a tuple is dynamic: those are its sizes in the three samples, and its range runs
  from the least to the greatest. An axis given as a number is static, because the model or export
  fixes it.
"""

import copy
import re
from functools import partial

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from .kit import CASES, IN_PYTORCH, Case, dim

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
VOCAB, HIDDEN, EXPERTS = 256, 64, 8
BATCH, SEQ = (
    (3, 1, 4),
    (24, 7, 64),
)  # no first sample has a dynamic size of 1: export would specialise it
SMALL = {
    "hidden_size": HIDDEN,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 128,
}
TOKENS = {"vocab_size": VOCAB, "pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3}
TEXT = dict(SMALL, **TOKENS, max_position_embeddings=128)


# From a table row to a case


class Wrap(nn.Module):
    """`call(inner, *inputs)` behind named parameters, so that `dynamic` has one entry per input."""

    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call
        for module in inner.modules():
            if isinstance(
                module, nn.RNNBase
            ):  # on a GPU it reads data pointers, which export's tensors lack
                module.flatten_parameters = lambda: None

    def forward(self, a, b=None, c=None, d=None):
        return self.call(self.inner, *(x for x in (a, b, c, d) if x is not None))


def add(name, dtype, build, call, inputs, tweak=None, pytorch="", **options):
    """Register `call(build(), *sample)`. `tweak(model)` adjusts the redrawn weights."""

    def make():
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # the runner starts a worker per core
        torch.manual_seed(0)
        try:
            model, (samples, dynamic) = Wrap(build(), call).eval(), inputs()
            with torch.no_grad():
                redraw(model)
                if tweak:
                    tweak(model.inner)
                fit_batch_norms(model, samples[0])
                model, samples = cast(model.requires_grad_(False), samples, dtype)
                return Case(
                    model, samples, dynamic, atol=tolerance(model, samples, dtype), **options
                )
        finally:
            torch.set_num_threads(threads)

    assert f"zoo_{name}" not in CASES, name
    CASES[f"zoo_{name}"], IN_PYTORCH[f"zoo_{name}"] = make, set(pytorch.split())


def redraw(model):
    for module in model.modules():
        kind = type(module).__name__
        if kind == "ParametrizationList":  # weight norm
            module.right_inverse(
                torch.randn_like(module.original1) / module.original1[0].numel() ** 0.5
            )
            continue
        for name, p in module.named_parameters(recurse=False):
            noise = torch.randn(p.shape)
            if not p.requires_grad:  # a fixed table, such as sinusoids
                continue
            if "Norm" in kind and name == "weight":
                p.copy_(
                    0.2 * noise + ("RMS" not in kind or bool(p.any()))
                )  # Gemma's norms add the 1 themselves
            elif "BatchNorm" in kind:
                p.copy_(
                    0.2 * noise + 0.5
                )  # centred on zero, a stack of ReLUs amplifies rounding chaotically
            elif (
                re.search("gamma|lambda1|scale|alpha|gain|temperature", name)
                or "LayerScale" in kind
            ):
                p.copy_(0.1 * noise + 0.7)
            elif p.ndim <= 1 or name.endswith("bias"):
                p.copy_(0.1 * noise)
            elif ("Embedding" in kind and name == "weight") or not re.search(
                "weight|proj|^.$", name
            ):
                p.copy_(0.5 * noise)  # embeddings, class tokens, position tables
            else:
                p.copy_(noise / (p.shape[-1] if "Experts" in kind else p[0].numel()) ** 0.5)


def fit_batch_norms(model, sample):
    def fit(norm, args):
        x = args[0].transpose(0, 1).flatten(1)
        norm.running_mean.copy_(x.mean(1))
        norm.running_var.copy_(x.var(1) + 0.5 * x.square().mean())

    norms = [
        m for m in model.modules() if "BatchNorm" in type(m).__name__ and hasattr(m, "running_var")
    ]
    if norms:
        probe = copy.deepcopy(model)  # some models cache tensors on their first call
        for module in probe.modules():
            if type(module) in set(map(type, norms)):
                module.register_forward_pre_hook(fit)
        probe(*sample)
        model.load_state_dict(probe.state_dict())


def cast(model, samples, dtype):
    """A copy in `dtype`. As with from_pretrained(dtype=...), rotary frequencies stay in float32."""
    result = copy.deepcopy(model).to(dtype)
    for name, buffer in model.named_buffers():
        if name.endswith("inv_freq"):
            owner, _, leaf = name.rpartition(".")
            setattr(result.get_submodule(owner), leaf, buffer)
    return result, [
        tuple(x.to(dtype) if x.is_floating_point() else x for x in sample) for sample in samples
    ]


def tolerance(model, samples, dtype):
    """float32: 1% of the largest output, for TF32. Half types: four times eager's own error against
    float32.
    """

    def outputs(dtype):
        copied, inputs = cast(model, samples, dtype)
        return torch.cat(
            [y.float().flatten() for sample in inputs for y in tree_leaves(copied(*sample))]
        )

    exact = outputs(F32)
    assert exact.isfinite().all()
    return (
        0.01 * exact.abs().max().item()
        if dtype == F32
        else 4 * (outputs(dtype) - exact).abs().max().item()
    )


def hf(class_name, **config):
    """A builder of a transformers model. Keys ending in `_implementation` choose its kernels."""

    def build():
        import transformers

        cls, settings = getattr(transformers, class_name), copy.deepcopy(config)
        kernels = {key: settings.pop(key) for key in config if key.endswith("_implementation")}
        return cls._from_config(cls.config_class(**settings), **kernels)

    return build


# Inputs


def inputs(make, *layouts, step=1, **axes):
    """Samples `make(**sizes)` and their dynamic shapes. A layout names one input's axes.

    Dynamic axes other than the batch are declared as multiples of `step`.
    """

    def declare(name, sizes):
        if name == "batch" or step == 1:
            return dim(name, min(sizes), max(sizes))
        return step * dim(name, min(sizes) // step, max(sizes) // step)

    def draw():
        dims = {
            name: declare(name, sizes) for name, sizes in axes.items() if isinstance(sizes, tuple)
        }
        samples = [
            make(**{name: n[i] if name in dims else n for name, n in axes.items()})
            for i in range(3)
        ]
        shapes = [
            {i: dims[name] for i, name in enumerate(layout.split()) if name in dims}
            for layout in layouts
        ]
        return samples, tuple(shape or None for shape in shapes) if dims else None

    return draw


def padding(batch, seq):
    """An int64 mask; every row is padded differently, the first not at all."""
    kept = seq - torch.arange(batch) * seq // (batch + 1)
    return (torch.arange(seq) < kept[:, None]).long()


def token_ids(batch, seq, left=False):
    mask = padding(batch, seq).flip(1) if left else padding(batch, seq)
    return torch.randint(10, VOCAB - 1, (batch, seq)).masked_fill(
        mask == 0, TOKENS["pad_token_id"]
    ), mask


def pixels(batch, height, width):
    return torch.randn(batch, 3, height, width) + 0.5 * torch.randn(batch, 3, 1, 1)


def tokens(batch=BATCH, seq=SEQ, left=False):
    return inputs(partial(token_ids, left=left), "batch seq", "batch seq", batch=batch, seq=seq)


def prompts(batch=BATCH, seq=SEQ):
    """Token ids with no padding and no mask."""
    return inputs(
        lambda batch, seq: (torch.randint(10, VOCAB, (batch, seq)),),
        "batch seq",
        batch=batch,
        seq=seq,
    )


def pairs(batch=BATCH, seq=SEQ, target=(9, 2, 20)):
    """A padded source, its mask and the decoder's ids."""

    def make(batch, seq, target):
        return *token_ids(batch, seq), torch.randint(10, VOCAB, (batch, target))

    return inputs(
        make, "batch seq", "batch seq", "batch target", batch=batch, seq=seq, target=target
    )


def images(height=64, width=None, batch=BATCH, step=1):
    axes = {"batch": batch, "height": height, "width": width or height}
    return inputs(lambda **sizes: (pixels(**sizes),), "batch _ height width", step=step, **axes)


def floats(*shape, batch=BATCH, masked=False):
    """Noise of shape (batch, *shape), in which one size may be dynamic; `masked` adds a mask of the
    first.
    """
    axes = {"batch": batch} | {f"axis{i}": size for i, size in enumerate(shape, 1)}

    def make(**sizes):
        x = torch.randn(*sizes.values())
        return (x, padding(*x.shape[:2])) if masked else (x,)

    return inputs(make, " ".join(axes), *["batch axis1"] * masked, **axes)


def unpadded(x, mask):
    return x.masked_fill(mask[..., None] == 0, 0)


def plain(model, *args):
    return model(*args)


def fields(*names):
    """A call that returns the named fields of a transformers output."""

    def call(model, *args):
        out = model(*args)
        return tuple(out[name] for name in names)

    return call


LOGITS, STATES = fields("logits"), fields("last_hidden_state")


# Causal language models


def next_tokens(model, ids, mask=None, **kwargs):
    logits = model(input_ids=ids, attention_mask=mask, use_cache=False, **kwargs).logits
    return logits if mask is None else unpadded(logits, mask)


def prefill(model, ids, mask):
    """As generate() on a left-padded batch: positions from the mask, last-token logits, K/V."""
    positions = (mask.cumsum(-1) - 1).masked_fill(mask == 0, 0)
    out = model(
        input_ids=ids, attention_mask=mask, position_ids=positions, use_cache=True, logits_to_keep=1
    )
    last = out.past_key_values.layers[-1]
    return out.logits, unpadded(last.keys, mask[:, None]), unpadded(last.values, mask[:, None])


def widen_routing(model):
    """Make the choice of experts safe from rounding, without changing the graph.

    The first channels of each token's embedding hold well-spaced scores in a random order. No layer
    writes to those channels, and each router reads them alone, in an order of its own.
    """
    scores = torch.tensor([2.0, 0.0, -0.4, -0.8, -1.2, -1.6, -2.0, -2.4])
    model.get_input_embeddings().weight[:, :EXPERTS] = scores[torch.rand(VOCAB, EXPERTS).argsort()]
    for name, p in model.named_parameters():
        if re.search(r"\.(gate|router)\.(layer\.)?weight", name):
            p.copy_(torch.eye(EXPERTS, HIDDEN)[torch.randperm(EXPERTS)])
        elif name.endswith("router.bias"):
            p.mul_(0.1)
        elif name.endswith("layernorm.weight") and p.shape == (HIDDEN,):
            p[:EXPERTS] = 1
        elif re.search("o_proj|down_proj|output_linear", name):
            p.narrow(p.shape.index(HIDDEN), 0, EXPERTS).zero_()


def lm(name, dtype, family, data=tokens(), call=next_tokens, **config):
    add(name, dtype, hf(f"{family}ForCausalLM", **TEXT | config), call, data)


def moe(name, dtype, family, kernel, data=tokens(), **config):
    """As in cases_models.py, grouped_mm (transformers' default kernel) may be left to PyTorch."""
    config = (
        TEXT
        | {"num_experts_per_tok": 2, "moe_intermediate_size": 48, "experts_implementation": kernel}
        | config
    )
    build = hf(f"{family}ForCausalLM", **config)
    add(name, dtype, build, next_tokens, data, widen_routing)


LEFT, EAGER = tokens(left=True), {"attn_implementation": "eager"}
GQA = {"num_key_value_heads": 2, "head_dim": 16}
WINDOW = dict(GQA, sliding_window=8, layer_types=["sliding_attention", "full_attention"])
MLA = {
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
}
PER_LAYER = dict(WINDOW, vocab_size_per_layer_input=VOCAB, hidden_size_per_layer_input=16)

lm("cohere2", F16, "Cohere2", LEFT, **WINDOW, logit_scale=1.0)
lm(
    "gemma2",
    BF16,
    "Gemma2",
    **WINDOW,
    **EAGER,
    query_pre_attn_scalar=16,
    attn_logit_softcapping=3.0,
    final_logit_softcapping=5.0,
)
lm("gemma3", BF16, "Gemma3", LEFT, **WINDOW, query_pre_attn_scalar=16)
lm(
    "gemma3n",
    F32,
    "Gemma3n",
    **PER_LAYER,
    laurel_rank=8,
    num_kv_shared_layers=0,
    activation_sparsity_pattern=[0.5, 0.0],
)
lm("glm4", F16, "Glm4", LEFT, prefill, **GQA)
lm("gpt_bigcode", F16, "GPTBigCode", LEFT, n_embd=HIDDEN, n_layer=2, n_head=4)
lm("mamba", F32, "Mamba", tokens(seq=8, left=True), state_size=8)
lm("mistral", F16, "Mistral", LEFT, **GQA, sliding_window=8)
lm("olmo2", F32, "Olmo2", prompts(), **GQA)
lm("phi", F16, "Phi", prompts(), qk_layernorm=True)
lm(
    "qwen2",
    BF16,
    "Qwen2",
    prompts(),
    **GQA,
    rope_parameters={"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0},
)
lm(
    "qwen3_5",
    F16,
    "Qwen3_5",
    tokens(seq=20),
    partial(next_tokens, chunk_size=8),
    **GQA,
    layer_types=["linear_attention", "full_attention"],
    linear_key_head_dim=16,
    linear_value_head_dim=16,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
)
lm(
    "recurrent_gemma",
    F32,
    "RecurrentGemma",
    tokens(seq=12),
    lru_width=HIDDEN,
    attention_window_size=8,
    block_types=["recurrent", "attention"],
    num_key_value_heads=1,
)
lm("smollm3", BF16, "SmolLM3", LEFT, prefill, **GQA, no_rope_layer_interval=2)
lm(
    "stablelm",
    F16,
    "StableLm",
    num_key_value_heads=4,
    qk_layernorm=True,
    use_parallel_residual=True,
)
lm("starcoder2", F32, "Starcoder2", prompts(), **GQA, sliding_window=8)
moe("deepseek_v2", F16, "DeepseekV2", "batched_mm", **MLA)
moe("deepseek_v3", BF16, "DeepseekV3", "grouped_mm", **MLA, n_group=2, topk_group=1)
moe(
    "gpt_oss",
    BF16,
    "GptOss",
    "grouped_mm",
    **WINDOW,
    num_local_experts=EXPERTS,
    intermediate_size=48,
)
moe(
    "granite_moe",
    F32,
    "GraniteMoe",
    "batched_mm",
    **GQA,
    num_local_experts=EXPERTS,
    intermediate_size=48,
    attention_multiplier=0.25,
    residual_multiplier=0.5,
    logits_scaling=2.0,
)


# Text encoders and encoder-decoders


def per_token(model, ids, mask):
    """The hidden states, or the logits of a model with a token head."""
    return unpadded(model(input_ids=ids, attention_mask=mask)[0], mask)


def per_text(model, ids, mask):
    return model(input_ids=ids, attention_mask=mask).logits


def translate(model, ids, mask, target):
    out = model(input_ids=ids, attention_mask=mask, decoder_input_ids=target, use_cache=False)
    return out.logits, unpadded(out.encoder_last_hidden_state, mask)


def scale_queries(model):
    """For models that fold the attention scale into their weights."""
    for name, p in model.named_parameters():
        if name.endswith((".q.weight", ".q_proj.weight")):
            p.mul_(0.25)


def encoder(name, dtype, class_name, data=tokens(), call=per_token, pytorch="", **config):
    add(name, dtype, hf(class_name, **TEXT | config), call, data, pytorch=pytorch)


BART = dict(
    TOKENS,
    d_model=HIDDEN,
    encoder_layers=2,
    decoder_layers=2,
    encoder_attention_heads=4,
    decoder_attention_heads=4,
    encoder_ffn_dim=128,
    decoder_ffn_dim=128,
    decoder_start_token_id=2,
)
T5 = dict(
    TOKENS,
    d_model=HIDDEN,
    d_kv=16,
    d_ff=128,
    num_layers=2,
    num_heads=4,
    relative_attention_max_distance=100,
)  # at 128, distances 16, 32, 64 sit exactly on a bucket edge

encoder(
    "albert",
    F32,
    "AlbertForSequenceClassification",
    call=per_text,
    embedding_size=32,
    num_labels=16,
)
encoder(
    "deberta_v2",
    F16,
    "DebertaV2Model",
    relative_attention=True,
    position_buckets=16,
    share_att_key=True,
    pos_att_type=["p2c", "c2p"],
    norm_rel_ebd="layer_norm",
    position_biased_input=False,
)
encoder("distilbert", BF16, "DistilBertForTokenClassification", hidden_dim=128, num_labels=9)
encoder("mpnet", F32, "MPNetModel", tokens(seq=(12, 5, 16)))  # distance 16 sits on a bucket edge
add(
    "xlnet",
    F32,
    hf(
        "XLNetModel",
        **TOKENS,
        d_model=HIDDEN,
        n_layer=2,
        n_head=4,
        d_inner=128,
        use_mems_eval=False,
    ),
    per_token,
    LEFT,
)
add("bart", BF16, hf("BartForConditionalGeneration", **BART), translate, pairs())
add(
    "marian",
    F32,
    hf("MarianMTModel", **BART, activation_function="swish", scale_embedding=True),
    translate,
    pairs(),
)
add(
    "t5",
    BF16,
    hf("T5ForConditionalGeneration", **T5, tie_word_embeddings=False),
    translate,
    pairs(),
    scale_queries,
)


# Vision: timm


def timm_model(name, dtype, variant, data=images(), pytorch="", **config):
    def build():
        import timm

        return timm.create_model(variant, num_classes=16, **config)

    def call(model, x):
        features = model.forward_features(x)
        return features, model.forward_head(features)

    add(name, dtype, build, call, data, pytorch=pytorch)


ANY_SIZE = images((72, 65, 96), (80, 70, 128))
BY_32 = images(
    (96, 64, 128), (128, 64, 160), step=32
)  # where export would fix the parity of a pooled size

timm_model("convnext_v2", F32, "convnextv2_atto", BY_32, depths=(1, 1, 1, 1), dims=(16, 32, 48, 64))
timm_model("efficientnet", F16, "test_efficientnet", ANY_SIZE)
timm_model(
    "maxvit",
    F16,
    "maxvit_pico_rw_256",
    img_size=64,
    embed_dim=(32, 32, 64, 64),
    depths=(1, 1, 1, 1),
)
timm_model("nfnet", F32, "test_nfnet", images(batch=2))  # export fixes its batch
timm_model("resnest", F16, "resnest14d", base_width=16, channels=(16, 16, 32, 32))
timm_model("tf_mobilenet_v3", F16, "tf_mobilenetv3_small_075", images(75, 64))


# Vision: torchvision


def resnet():
    from torchvision.models.resnet import Bottleneck, ResNet

    return ResNet(Bottleneck, [1, 1, 1, 1], num_classes=16, groups=4, width_per_group=4)


def densenet():
    from torchvision.models import DenseNet

    return DenseNet(growth_rate=8, block_config=(2, 2, 2), num_init_features=16, num_classes=16)


def shufflenet():
    from torchvision.models import ShuffleNetV2

    return ShuffleNetV2([2, 2, 2], [16, 32, 48, 64, 96], num_classes=16)


def deeplab():
    from torchvision.models._utils import IntermediateLayerGetter
    from torchvision.models.segmentation.deeplabv3 import DeepLabHead, DeepLabV3

    return DeepLabV3(
        IntermediateLayerGetter(densenet().features, {"denseblock2": "out"}),
        DeepLabHead(32, 8, (2, 4)),
    )


def retinanet():
    from torchvision.models.detection.backbone_utils import BackboneWithFPN
    from torchvision.models.detection.retinanet import RetinaNetHead
    from torchvision.ops.feature_pyramid_network import LastLevelP6P7

    stages = {"stage2": "0", "stage3": "1", "stage4": "2"}
    backbone = BackboneWithFPN(shufflenet(), stages, [32, 48, 64], 32, LastLevelP6P7(32, 32))
    return nn.ModuleList([backbone, RetinaNetHead(32, 3, 5, partial(nn.GroupNorm, 4))])


def r2plus1d():
    from torchvision.models.video.resnet import BasicBlock, Conv2Plus1D, R2Plus1dStem, VideoResNet

    model = VideoResNet(BasicBlock, [Conv2Plus1D] * 4, [1, 1, 1, 1], R2Plus1dStem)
    model.layer3, model.layer4, model.fc = nn.Identity(), nn.Identity(), nn.Linear(128, 16)
    return model


def raft():
    from torchvision.models.optical_flow import raft_small

    return raft_small()


add("deeplab_v3", F16, deeplab, lambda m, x: m(x)["out"], BY_32)
add("densenet", BF16, densenet, plain, images())
add("r2plus1d", F32, r2plus1d, plain, floats(3, (6, 4, 8), 24, 24))
add(
    "raft",
    F32,
    raft,
    lambda m, x: m(x[:, 0], x[:, 1], num_flow_updates=2)[-1],
    floats(2, 3, 128, 128, batch=2),
)
add("resnext", F32, resnet, plain, BY_32)
add(
    "retinanet",
    F16,
    retinanet,
    lambda m, x: tuple(m[1](list(m[0](x).values())).values()),
    images(96, 128),
)
add("shufflenet_v2", F16, shufflenet, plain, BY_32)


# Vision: transformers


def padded_images(batch, height, width):
    return pixels(batch, height, width), padding(batch, height)[:, :, None] * padding(batch, width)[
        :, None
    ]


def clicks(batch, points):
    return (
        pixels(batch, 64, 64),
        64 * torch.rand(batch, 1, points, 2),
        torch.randint(-1, 2, (batch, 1, points)),
    )


VIT = dict(SMALL, image_size=64, patch_size=16)
STAGES = {"hidden_sizes": [16, 32, 48, 64], "depths": [1, 1, 1, 1]}
PYRAMID = dict(STAGES, num_attention_heads=[1, 2, 2, 4], decoder_hidden_size=32)
RESNET = dict(STAGES, model_type="resnet", embedding_size=16, layer_type="basic")
DETR = dict(BART, encoder_layers=1, num_queries=10, num_labels=8)
BOXES = fields("logits", "pred_boxes")
PADDED_IMAGES = inputs(
    padded_images, "batch", "batch", batch=(3, 2, 3), height=96, width=128
)  # export allows no more
SAM = {
    "vision_config": dict(
        SMALL,
        image_size=64,
        patch_size=8,
        window_size=3,
        global_attn_indexes=[1],
        mlp_dim=128,
        output_channels=32,
        num_pos_feats=16,
    ),
    "prompt_encoder_config": {"hidden_size": 32, "image_size": 64, "patch_size": 8},
    "mask_decoder_config": {
        "hidden_size": 32,
        "mlp_dim": 64,
        "num_attention_heads": 2,
        "iou_head_hidden_dim": 32,
    },
}

add(
    "detr",
    F16,
    hf("DetrForObjectDetection", **DETR, backbone_config=dict(RESNET, out_indices=[4])),
    BOXES,
    PADDED_IMAGES,
)
add(
    "dinov2",
    F16,
    hf("Dinov2WithRegistersModel", **VIT, use_swiglu_ffn=True),
    STATES,
    images(48, 96),
)
add(
    "dinov3",
    BF16,
    hf("DINOv3ViTModel", **VIT, num_register_tokens=4),
    STATES,
    images((64, 32, 96), (48, 32, 128), step=16),
)
add(
    "sam",
    F16,
    hf("SamModel", **SAM),
    fields("pred_masks", "iou_scores"),
    inputs(clicks, "batch", "batch _ points", "batch _ points", batch=BATCH, points=(3, 2, 6)),
)
add(
    "segformer", F16, hf("SegformerForSemanticSegmentation", **PYRAMID, num_labels=8), LOGITS, BY_32
)
add("timesformer", BF16, hf("TimesformerModel", **VIT, num_frames=4), STATES, floats(4, 3, 64, 64))
add(
    "upernet",
    F16,
    hf(
        "UperNetForSemanticSegmentation",
        hidden_size=32,
        use_auxiliary_head=False,
        num_labels=8,
        backbone_config=dict(STAGES, model_type="convnext", out_indices=[1, 2, 3, 4]),
    ),
    LOGITS,
    images(128),
)
add(
    "yolos",
    F16,
    hf(
        "YolosForObjectDetection",
        **SMALL,
        image_size=[64, 96],
        num_detection_tokens=10,
        num_labels=8,
    ),
    BOXES,
    images(80, 64),
)


# Audio


def frames(model, audio, mask):
    """A wav2vec2-like model's first output, less the frames that come from padding."""
    out = model(audio, attention_mask=mask)[0]
    kept = model._get_feat_extract_output_lengths(mask.sum(-1))
    return unpadded(out, torch.arange(out.shape[1], device=out.device) < kept[:, None])


def transcribe(model, audio, target):
    return model(audio, decoder_input_ids=target, use_cache=False).logits


def with_target(*shape):
    """Noise of shape (batch, *shape) for an encoder, and the decoder's ids."""

    def make(batch, target):
        return torch.randn(batch, *shape), torch.randint(10, VOCAB, (batch, target))

    return inputs(make, "batch", "batch target", batch=BATCH, target=(9, 2, 20))


def codes(batch, length):
    return (torch.randint(64, (batch, 2, length)),)


def conformer():
    from torchaudio.models import Conformer

    return Conformer(HIDDEN, num_heads=4, ffn_dim=128, num_layers=2, depthwise_conv_kernel_size=7)


def conformer_layers(model, x, mask):
    """Conformer.forward, given the mask: it would size its own from lengths.max().item()."""
    x = x.transpose(0, 1)
    for layer in model.conformer_layers:
        x = layer(x, mask == 0)
    return unpadded(x.transpose(0, 1), mask)


def conv_tasnet():
    from torchaudio.models import ConvTasNet

    return ConvTasNet(
        enc_num_feats=32,
        msk_num_feats=16,
        msk_num_hidden_feats=32,
        msk_num_layers=3,
        msk_num_stacks=1,
    )


def prepare_encodec(model):
    """Fill the codebooks, and turn paddings from tensors, which do not export, into numbers."""
    for layer in model.quantizer.layers:
        layer.codebook.embed.normal_()
    for conv in model.decoder.modules():
        if "padding_total" in conv._buffers:
            conv.padding_total = int(conv._buffers.pop("padding_total"))
            conv._get_extra_padding_for_conv1d = lambda _: 0  # at stride 1 there is none


WAV = dict(
    SMALL,
    vocab_size=32,
    conv_dim=[32] * 3,
    conv_kernel=[10, 3, 2],
    conv_stride=[5, 2, 2],
    num_conv_pos_embeddings=16,
    num_conv_pos_embedding_groups=4,
)
SAMPLES = (800, 333, 1600)

add("conformer", F16, conformer, conformer_layers, floats(SEQ, HIDDEN, masked=True))
add("conv_tasnet", F32, conv_tasnet, plain, floats(1, 803))
add(
    "encodec",
    F32,
    hf(
        "EncodecModel",
        hidden_size=32,
        num_filters=8,
        upsampling_ratios=[4, 2],
        codebook_size=64,
        num_lstm_layers=1,
        target_bandwidths=[60.0],
    ),
    lambda m, c: m.decode(c[None], [None]).audio_values,
    inputs(codes, "batch", batch=BATCH, length=12),
    prepare_encodec,
)
add(
    "hifigan",
    F16,
    hf(
        "SpeechT5HifiGan",
        model_in_dim=20,
        upsample_initial_channel=64,
        upsample_rates=[4, 4],
        upsample_kernel_sizes=[8, 8],
        resblock_kernel_sizes=[3, 7],
        resblock_dilation_sizes=[[1, 3]] * 2,
    ),
    plain,
    floats(SEQ, 20),
)
add(
    "wav2vec2",
    F16,
    hf("Wav2Vec2ForCTC", **WAV, feat_extract_norm="layer", do_stable_layer_norm=True),
    frames,
    floats(SAMPLES, masked=True),
)
add(
    "wav2vec2_bert",
    F32,
    hf(
        "Wav2Vec2BertModel",
        **SMALL,
        feature_projection_input_dim=32,
        conv_depthwise_kernel_size=7,
        left_max_position_embeddings=8,
    ),
    frames,
    floats(SEQ, 32, masked=True),
)
add(
    "whisper",
    F16,
    hf("WhisperForConditionalGeneration", **BART, num_mel_bins=32, max_source_positions=50),
    transcribe,
    with_target(32, 100),
)


# Multimodal models, time series, recurrent networks, recommenders


def captions(seq=(12, 4, 32)):
    """Texts that end in EOS, where CLIP pools, then images, in batches of independent sizes, then
    the mask.
    """

    def make(batch, seq, pictures):
        ids, mask = token_ids(batch, seq)
        ids[torch.arange(batch), mask.sum(1) - 1] = TOKENS["eos_token_id"]
        return ids, pixels(pictures, 64, 64), mask

    return inputs(
        make, "batch seq", "pictures", "batch seq", batch=BATCH, seq=seq, pictures=(2, 1, 5)
    )


def seq2seq_transformer():
    model = nn.Transformer(HIDDEN, 4, 2, 2, 128, batch_first=True)
    model.encoder.use_nested_tensor = False  # its check of the mask's values does not export
    return nn.ModuleList([nn.Embedding(VOCAB, HIDDEN), model])


def masked_transformer(model, ids, mask, target):
    embed, transformer = model
    future = torch.ones(target.shape[1], target.shape[1], dtype=torch.bool, device=ids.device).triu(
        1
    )
    pads = {"src_key_padding_mask": mask == 0, "memory_key_padding_mask": mask == 0}
    return transformer(embed(ids), embed(target), tgt_mask=future, tgt_is_causal=True, **pads)


class DLRM(nn.Module):
    """Dense features, a ragged sum bag, a padded mean bag and a max bag, joined by pairwise dot
    products.
    """

    def __init__(self):
        super().__init__()
        self.ragged = nn.EmbeddingBag(VOCAB, 16, mode="sum")
        self.padded = nn.ModuleList(
            nn.EmbeddingBag(VOCAB, 16, mode=mode, padding_idx=1) for mode in ("mean", "max")
        )
        self.bottom = nn.Sequential(nn.Linear(13, 32), nn.ReLU(), nn.Linear(32, 16), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(16 + 6, 32), nn.ReLU(), nn.Linear(32, 4))
        self.register_buffer("below_diagonal", torch.tril_indices(4, 4, -1))

    def forward(self, dense, history, ids, offsets):
        x = torch.stack(
            [self.bottom(dense), self.ragged(ids, offsets), *(bag(history) for bag in self.padded)],
            1,
        )
        dots = (x @ x.mT)[:, self.below_diagonal[0], self.below_diagonal[1]]
        return self.top(torch.cat([x[:, 0], dots], 1))

    @staticmethod
    def sample(batch, total):
        offsets = torch.arange(batch) ** 2 * total // batch**2
        return (
            torch.randn(batch, 13),
            token_ids(batch, 6)[0],
            torch.randint(VOCAB, (total,)),
            offsets,
        )


DUAL = {"text_config": TEXT, "vision_config": VIT}
MATCHES = fields("logits_per_image", "text_embeds", "image_embeds")
SERIES = {
    "num_input_channels": 3,
    "context_length": 64,
    "prediction_length": 16,
    "patch_length": 8,
    "patch_stride": 8,
    "d_model": 32,
}

add(
    "blip_captioner",
    F16,
    hf(
        "BlipForConditionalGeneration",
        text_config=TEXT | {"encoder_hidden_size": HIDDEN},
        vision_config=VIT,
    ),
    lambda m, x, ids: m(x, ids, use_cache=False).logits,
    with_target(3, 64, 64),
)
add("clip", F16, hf("CLIPModel", **DUAL, projection_dim=32), MATCHES, captions())
add(
    "idefics3_tower",
    BF16,
    hf("Idefics3VisionTransformer", **SMALL, image_size=112, patch_size=16),
    STATES,
    images(48, 80),
    pytorch="index",  # by a mask, so the size depends on the data
)  # thirds and fifths of the image fall clear of the sevenths that it buckets positions by
add(
    "patchtst",
    F32,
    hf("PatchTSTForPrediction", **SERIES, num_hidden_layers=2, ffn_dim=64),
    fields("prediction_outputs"),
    floats(64, 3),
)
add(
    "lstm",
    F16,
    partial(nn.LSTM, 32, HIDDEN, batch_first=True, bidirectional=True),
    plain,
    floats(8, 32),
)
add("nn_transformer", F32, seq2seq_transformer, masked_transformer, pairs())
add(
    "dlrm",
    F32,
    DLRM,
    plain,
    inputs(DLRM.sample, "batch", "batch", "total", "batch", batch=(6, 1, 16), total=(20, 3, 64)),
)

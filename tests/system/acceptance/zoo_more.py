"""More architectures for the zoo, picked for operators that the others lack. Its rules apply."""

import torch
from torch import nn

from .zoo import (
    BART,
    BF16,
    EAGER,
    F16,
    F32,
    GQA,
    HIDDEN,
    LEFT,
    LOGITS,
    SMALL,
    STATES,
    T5,
    add,
    encoder,
    floats,
    hf,
    images,
    lm,
    pairs,
    plain,
    prompts,
    scale_queries,
    timm_model,
    tokens,
    translate,
)

lm("bloom", F32, "Bloom", LEFT, n_layer=2, n_head=4)
lm("lfm2", F16, "Lfm2", num_key_value_heads=2, layer_types=["conv", "full_attention"])
lm("opt", F16, "OPT", LEFT, ffn_dim=128, word_embed_proj_dim=32)
lm("phi3", BF16, "Phi3", prompts(), **GQA)
lm("gpt_neox", F16, "GPTNeoX", LEFT)

encoder("canine", F32, "CanineModel", tokens(seq=24), num_hash_buckets=128)
encoder("fnet", F32, "FNetModel", prompts(), STATES, pytorch="_fft_c2c _to_copy view_as_real")
encoder("mobilebert", F32, "MobileBertModel", embedding_size=32, intra_bottleneck_size=32)
# Export cannot trace it with a dynamic length.
encoder(
    "deberta",
    F16,
    "DebertaModel",
    tokens(seq=24),
    relative_attention=True,
    pos_att_type=["c2p", "p2c"],
)
encoder("layoutlm", F16, "LayoutLMModel")
add("pegasus", F32, hf("PegasusForConditionalGeneration", **BART), translate, pairs())
encoder("esm", F16, "EsmModel", position_embedding_type="rotary", token_dropout=False)
encoder("modernbert", F16, "ModernBertModel", local_attention=8, cls_token_id=2, sep_token_id=3)
encoder("roformer", F32, "RoFormerModel", embedding_size=HIDDEN)
encoder("squeezebert", F32, "SqueezeBertModel", tokens(), embedding_size=HIDDEN)
add("m2m100", F32, hf("M2M100ForConditionalGeneration", **BART), translate, pairs())
add(
    "umt5",
    F32,
    hf("UMT5ForConditionalGeneration", **T5, **EAGER),  # with sdpa, export itself changes it
    translate,
    pairs(),
    scale_queries,
)

timm_model("edgenext", F32, "edgenext_xx_small", depths=(1, 1, 1, 1))
timm_model("poolformer", F16, "poolformerv2_s12")
timm_model("ghostnet", F32, "ghostnet_050")
timm_model("halonet", F32, "halonet26t", images(256, batch=(2, 1, 3)))
timm_model("pvt_v2", F16, "pvt_v2_b0", depths=(1, 1, 1, 1))
timm_model("xcit", F32, "xcit_nano_12_p16_224", depth=2)
timm_model("cait", F32, "cait_xxs24_224", images(224), depth=2)
timm_model("coat", F32, "coat_lite_tiny", images(224))
timm_model("davit", F32, "davit_tiny", depths=(1, 1, 1, 1))
timm_model("gmlp", F16, "gmlp_ti16_224", images(224))
timm_model(
    "hiera",
    F32,
    "hiera_tiny_224",
    images(224),
    stages=(1, 1, 1, 1),
)
timm_model("levit", F32, "levit_128s", images(224), depth=(1, 1, 1))
timm_model("mobilevit", F32, "mobilevit_xxs")
timm_model("res2net", F32, "res2net50_26w_4s", layers=[1, 1, 1, 1])
timm_model("sknet", F32, "skresnet18")
timm_model("volo", F32, "volo_d1_224", images(224))

PATCHES = dict(SMALL, image_size=32, patch_size=8)
add("beit", F16, hf("BeitModel", **PATCHES, use_relative_position_bias=True), STATES, images(32))
add(
    "swinv2",
    F32,
    hf(
        "Swinv2ForImageClassification",
        image_size=32,
        embed_dim=16,
        depths=[2, 2],
        num_heads=[2, 2],
        window_size=4,
        pretrained_window_sizes=[0, 0],
    ),
    LOGITS,
    images(32),
)
add(
    "audio_spectrogram",
    F16,
    hf("ASTModel", **SMALL, num_mel_bins=32, max_length=48),
    STATES,
    floats(48, 32),
)


class Upscaler(nn.Module):
    """As in super-resolution and style transfer."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.ReflectionPad2d(2),
            nn.Conv2d(3, 12, 5),
            nn.InstanceNorm2d(12, affine=True),
            nn.PReLU(12),
            nn.Conv2d(12, 12, 3, padding=1, padding_mode="replicate"),
            nn.PixelShuffle(2),
        )

    def forward(self, x):
        return self.body(x) + torch.nn.functional.interpolate(x, scale_factor=2, mode="bicubic")


add("upscaler", F32, Upscaler, plain, images((24, 9, 40), (30, 11, 48)))

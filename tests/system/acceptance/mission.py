"""The four failures that the library exists for, each in the forms that users write it."""

import torch
import torch.nn.functional as F
from support.harness import torch_tensorrt
from torch import nn

from .kit import Case, case, dim, in_pytorch


class VideoRotary(nn.Module):
    """Cosine and sine tables over (frame, row, column), built in float32 from the input's shape."""

    def __init__(self, bands=(22, 21, 21), fps=30, shards=2):
        super().__init__()
        self.bands, self.fps, self.shards = bands, fps, shards

    def forward(self, video):
        grid = (video.shape[2] * self.shards, video.shape[3] // 2, video.shape[4] // 2)
        steps = torch.arange(128, dtype=torch.float32, device=video.device)
        angles = []
        for axis, bands in enumerate(self.bands):
            exponent = torch.arange(0, 2 * bands, 2, dtype=torch.float32, device=video.device) / (
                2 * bands
            )
            position = steps[: grid[axis]] / self.fps * 24 if axis == 0 else steps[: grid[axis]]
            table = torch.outer(position, 1.0 / 10000.0**exponent)
            index = [slice(None) if i == axis else None for i in range(3)]
            angles.append(
                table[tuple(index)].expand(*[-1 if i == axis else grid[i] for i in range(3)], -1)
            )
        angle = torch.cat(angles * 2, dim=-1).flatten(0, 2)
        return [
            t.view(self.shards, t.shape[0] // self.shards, -1)[0]
            for t in (angle.cos(), angle.sin())
        ]


def rotary(atol=1e-4, **options):
    videos = [(torch.randn(1, 2, frames, 88, 160).bfloat16(),) for frames in (8, 2, 16)]
    return Case(VideoRotary(), videos, ({2: dim("frames", 1, 16)},), options, atol=atol)


@case
def rotary_dynamic():
    return rotary()


@case
def rotary_dynamic_bf16_enabled_precisions():
    return rotary(
        enabled_precisions={torch.bfloat16},
        use_explicit_typing=False,
        debug=False,
        use_python_runtime=True,
    )


@case
def rotary_dynamic_bf16_autocast():
    """Rounding cos and sin to bfloat16 is allowed (0.004); rounding the angles is not (0.12)."""
    return rotary(atol=0.01, enable_autocast=True, autocast_low_precision_type=torch.bfloat16)


class RotaryProjection(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(64, 64)
        self.register_buffer("rates", 10000.0 ** -torch.linspace(0, 1, 32))

    def forward(self, x):
        angle = torch.outer(torch.arange(x.shape[1], device=x.device).float(), self.rates)
        low, high = self.project(x).chunk(2, -1)
        return torch.cat(
            [low * angle.cos() - high * angle.sin(), high * angle.cos() + low * angle.sin()], -1
        )


@case
def rotary_long_sequence_fp16_autocast():
    samples = [(torch.randn(1, n, 64),) for n in (64, 8192)]
    options = {"enable_autocast": True, "autocast_low_precision_type": torch.float16}
    return Case(RotaryProjection(), samples, ({1: dim("n", 2, 8192)},), options, atol=0.02)


@case
def rotary_long_sequence_fp16_enabled_precisions():
    samples = [(torch.randn(1, n, 64),) for n in (64, 8192)]
    options = {"enabled_precisions": {torch.float16}}
    return Case(RotaryProjection(), samples, ({1: dim("n", 2, 8192)},), options, atol=0.02)


class PaddedPositions(nn.Module):
    """Position ids that count only real tokens, as RoBERTa-style encoders do."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(600, 16)

    def forward(self, tokens):
        real = (tokens != 1).int()
        ids = (real.cumsum(1).type_as(real) * real).long() + 1
        return self.table(ids), real.cumsum(1)


def tokens(batch, length):
    ids = torch.randint(2, 100, (batch, length))
    ids[0, length // 2 :] = 1
    return (ids,)


@case
def position_ids_static():
    return Case(PaddedPositions(), [tokens(2, 12)])


@case
def position_ids_dynamic():
    shapes = ({0: dim("b", 1, 8), 1: dim("n", 2, 512)},)
    return Case(PaddedPositions(), [tokens(2, 12), tokens(8, 512), tokens(1, 3)], shapes)


@case
def position_ids_torch_compile_old_options():
    options = {"truncate_long_and_double": True, "enabled_precisions": {torch.float16}}
    return Case(PaddedPositions(), [tokens(1, 12)], options=options, frontend="jit", atol=0.01)


@case
def position_ids_autocast_keeps_integers():
    options = {"enable_autocast": True, "autocast_low_precision_type": torch.bfloat16}
    return Case(PaddedPositions(), [tokens(2, 512)], options=options, atol=0.03)


@case
def roberta_torch_compile_old_options():
    """A padded batch through a whole encoder: attention must stay bidirectional."""
    from transformers import RobertaConfig, RobertaModel

    from .models import F32, TEXT, _build, _hidden, _text

    model = _build(
        RobertaModel, RobertaConfig(**TEXT, pad_token_id=1), F32, add_pooling_layer=False
    )
    options = {"truncate_long_and_double": True, "enabled_precisions": {torch.float16}}
    spec = _text(model, _hidden, pad=1)
    return Case(spec.model, spec.samples[:1], options=options, frontend="jit", atol=0.05)


@case
def attention_padding_mask_torch_compile():
    mask = (torch.arange(16) < torch.tensor([[16], [9]]))[:, None, None]
    sample = (torch.randn(2, 4, 16, 32), mask)
    return Case(
        lambda q, m: F.scaled_dot_product_attention(q, q, q, m), [sample], frontend="jit", atol=0.02
    )


class UpcastNorm(nn.Module):
    def __init__(self, width=1024):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, x):
        return F.layer_norm(x.float(), self.weight.shape, self.weight).to(x.dtype)


@case
def layer_norm_upcast_by_the_model():
    return Case(UpcastNorm(), [((torch.randn(2, 1024) * s).half(),) for s in (1, 3000)])


@case
def layer_norm_upcast_old_options():
    options = {
        "input_signature": (torch_tensorrt.Input((2, 1024), dtype=torch.half),),
        "enabled_precisions": {torch.float, torch.half},
        "require_full_compilation": True,
        "truncate_long_and_double": True,
    }
    return Case(
        UpcastNorm(), [((torch.randn(2, 1024) * 3000).half(),)], options=options, frontend="top"
    )


@case
def layer_norm_fp16_variance_overflows():
    return Case(nn.LayerNorm(1024).half(), [((torch.randn(4, 1024) * 3000).half(),)])


@case
def layer_norm_fp16_large_mean():
    return Case(nn.LayerNorm(4096).half(), [((torch.randn(4, 4096) * 4 + 2000).half(),)])


@case
def layer_norm_autocast_input_beyond_fp16():
    options = {"enable_autocast": True, "autocast_low_precision_type": torch.float16}
    model = nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 8))
    return Case(
        model, [(torch.randn(4, 256),), (torch.randn(4, 256) * 1e5,)], options=options, atol=0.02
    )


class RowWriter(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(128, 64, bias=False), nn.LayerNorm(64), nn.ReLU(inplace=True)
        )


class WriteFreshTensor(RowWriter):
    def forward(self, rows, features):
        hidden = self.body(features.view(1, -1, 128))
        canvas = torch.zeros(features.shape[0], 574, 64, device=features.device)
        canvas[:, rows.long()] = hidden[:, rows.long()]
        return canvas


class WriteInput(RowWriter):
    def forward(self, canvas, rows, features):
        canvas[:, rows.long()] = self.body(features.view(1, -1, 128))
        return canvas


class WriteWhere(RowWriter):
    def forward(self, canvas, scores, features):
        canvas[:, torch.where(scores > 0.2)[0]] = self.body(features.view(1, -1, 128))
        return canvas


TF32 = 0.01  # TensorRT-RTX multiplies float32 matrices in TF32 even with disable_tf32


def rows(count):
    return torch.randperm(574)[:count].int()


@case
def index_put_fresh_tensor():
    return Case(WriteFreshTensor(), [(rows(460), torch.rand(1, 574 * 128))], atol=TF32)


@case
def index_put_fresh_tensor_dynamic_count():
    samples = [(rows(n), torch.rand(1, 574 * 128)) for n in (460, 3, 574)]
    return Case(WriteFreshTensor(), samples, ({0: dim("n", 1, 574)}, None), atol=TF32)


@case
def index_put_mutates_input():
    return Case(
        WriteInput(), [(torch.rand(1, 574, 64), rows(460), torch.rand(1, 460 * 128))], atol=TF32
    )


@case
def index_put_mutates_input_torch_compile():
    sample = (torch.rand(1, 574, 64), rows(460), torch.rand(1, 460 * 128))
    return Case(WriteInput(), [sample], frontend="jit", atol=TF32)


@case
def index_put_traced_module():
    return Case(
        WriteFreshTensor(), [(rows(460), torch.rand(1, 574 * 128))], frontend="traced", atol=TF32
    )


@case
@in_pytorch("nonzero")
def index_put_data_dependent_rows():
    def sample(count):
        scores = torch.zeros(574).index_fill(0, rows(count).long(), 1.0)
        return torch.rand(1, 574, 64), scores, torch.rand(1, count * 128)

    shapes = (None, None, {1: 128 * dim("n", 2, 574)})
    return Case(WriteWhere(), [sample(460), sample(90)], shapes, atol=TF32)


@case
@in_pytorch("index index_put")
def index_put_old_torchscript_options():
    options = {
        "torch_executed_ops": ["aten::index", "aten::index_put_", "aten::where"],
        "enabled_precisions": {torch.float},
        "truncate_long_and_double": True,
        "debug": True,
    }
    sample = (rows(460), torch.rand(1, 574 * 128))
    return Case(WriteFreshTensor(), [sample], options=options, frontend="top", atol=TF32)


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(2, 4, 32, 8))

    def forward(self, position, key):
        self.keys[:, :, position] = key
        return self.keys.sum(2)


@case
def index_put_mutates_buffer_across_calls():
    return Case(Cache(), [(torch.tensor([i]), torch.randn(2, 4, 1, 8)) for i in (0, 1, 7)])

"""Full-size models with random weights, compiled as the serving guide says."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .workload import DEVICE

Shape = tuple[int, ...]
Call = tuple[tuple[torch.Tensor, ...], dict[str, torch.Tensor]]


@dataclass(frozen=True)
class Service:
    model: torch.nn.Module
    compile: Callable[[], Any]
    calls: list[Call]  # the usual size first, then the ends of its range


def _spec(dtype: torch.dtype, *shapes: Shape) -> Any:
    import torch_tensorrt

    names = ("min_shape", "opt_shape", "max_shape") if len(shapes) > 1 else ("shape",)
    return torch_tensorrt.Input(**dict(zip(names, shapes, strict=True)), dtype=dtype)


def _with_specs(model: torch.nn.Module, specs: list[Any], calls: list[Call]) -> Service:
    import torch_tensorrt

    return Service(model, lambda: torch_tensorrt.compile(model, inputs=specs), calls)


def _features(*shape: int) -> Call:
    return (torch.randn(shape, dtype=torch.float16),), {}


def _tokens(batch: int, length: int) -> Call:
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[1::2, length // 2 :] = 0
    return (torch.randint(5, 1000, (batch, length)), mask), {}


def _images(name: str, **options: Any) -> Service:
    import timm

    model = timm.create_model(name, **options).half().eval()
    spec = _spec(torch.float16, *((batch, 3, 224, 224) for batch in (1, 8, 32)))
    return _with_specs(model, [spec], [_features(batch, 3, 224, 224) for batch in (8, 1, 32)])


def _bert() -> Service:
    from transformers import AutoModel, BertConfig

    model = AutoModel.from_config(BertConfig()).half().eval()
    spec = _spec(torch.int64, (1, 8), (16, 128), (32, 256))
    return _with_specs(model, [spec, spec], [_tokens(16, 128), _tokens(1, 8), _tokens(32, 256)])


def _roberta() -> Service:
    from transformers import AutoModel, RobertaConfig

    model = AutoModel.from_config(RobertaConfig()).half().eval()
    return Service(model, lambda: torch.compile(model, backend="torch_tensorrt"), [_tokens(8, 128)])


def _whisper() -> Service:
    from transformers import WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    config = WhisperConfig(
        d_model=768, encoder_layers=12, encoder_attention_heads=12, encoder_ffn_dim=3072
    )
    model, shape = WhisperEncoder(config).half().eval(), (1, 80, 3000)
    return _with_specs(model, [_spec(torch.float16, shape)], [_features(*shape)])


def _llama() -> Service:
    import torch_tensorrt
    from transformers import AutoModelForCausalLM, GenerationConfig, LlamaConfig
    from transformers.integrations.executorch import convert_and_export_with_cache

    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    cache = {"batch_size": 1, "max_cache_len": 2048, "device": DEVICE}
    model.generation_config = GenerationConfig(
        use_cache=True, cache_implementation="static", cache_config=cache
    )

    def compile_step() -> Any:
        program = convert_and_export_with_cache(model)
        return torch_tensorrt.dynamo.compile(program, kwarg_inputs=program.example_inputs[1])

    step = {"input_ids": torch.tensor([[7]]), "cache_position": torch.tensor([0])}
    return Service(model, compile_step, [((), step)])


_MAKERS: dict[str, Callable[[], Service]] = {
    "BERT-base": _bert,
    "RoBERTa-base, torch.compile": _roberta,
    "ViT-B/16": lambda: _images("vit_base_patch16_224"),
    "ResNet-50": lambda: _images("resnet50", zero_init_last=False),
    "ConvNeXt-T": lambda: _images("convnext_tiny", ls_init_value=0.1),
    "Whisper-small's encoder": _whisper,
    "1B Llama, one step": _llama,
}
NAMES = tuple(_MAKERS)


def service(name: str) -> Service:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return _MAKERS[name]()

"""Full-size models with random weights, compiled as the serving guide says."""

from __future__ import annotations

import argparse
import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

import trt_patches

from .workload import DEVICE

Shape = tuple[int, ...]
Call = tuple[tuple[torch.Tensor, ...], dict[str, torch.Tensor]]


@dataclass(frozen=True)
class Service:
    model: torch.nn.Module
    inputs: list[Any]  # as `torch_tensorrt.compile` takes them
    timed: dict[str, Call]  # the workloads, by their sizes
    ends: list[Call] = field(default_factory=list)  # of its range, and the usual size
    is_lazy: bool = False  # whether it is served through torch.compile

    @property
    def calls(self) -> list[Call]:
        return [*self.timed.values(), *self.ends]

    def compile(self, **options: Any) -> Any:
        import torch_tensorrt

        if self.is_lazy:
            return torch.compile(self.model, backend="torch_tensorrt", options=options or None)
        return torch_tensorrt.compile(self.model, inputs=self.inputs, **options)

    def tune(self) -> trt_patches.Tuning:
        return trt_patches.tune(self.model, self.inputs, samples=list(self.timed.values()))

    def in_pytorch(self) -> torch.nn.Module:
        """As it is fastest there."""
        layout: dict[str, Any] = {"memory_format": torch.channels_last}
        return self.model.to(**layout)

    def exact(self, call: Call) -> torch.Tensor:
        args = (x.float() if x.is_floating_point() else x for x in call[0])
        return first(copy.deepcopy(self.model).float()(*args))


class _DecodeStep(Service):
    def _program(self) -> Any:
        from transformers.integrations.executorch import convert_and_export_with_cache

        return convert_and_export_with_cache(self.model)

    def compile(self, **options: Any) -> Any:
        import torch_tensorrt

        program = self._program()
        return torch_tensorrt.dynamo.compile(
            program, kwarg_inputs=program.example_inputs[1], **options
        )

    def tune(self) -> trt_patches.Tuning:
        return trt_patches.tune(self._program())

    def in_pytorch(self) -> torch.nn.Module:
        from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

        step: torch.nn.Module = TorchExportableModuleWithStaticCache(self.model)
        for buffer in step.buffers():
            torch._dynamo.mark_static_address(buffer)
        return step

    def exact(self, call: Call) -> torch.Tensor:
        return first(copy.deepcopy(self.model).float()(call[1]["input_ids"]))


def first(output: Any) -> torch.Tensor:
    tensor: torch.Tensor = output if isinstance(output, torch.Tensor) else output[0]
    return tensor


def _spec(dtype: torch.dtype, *shapes: Shape) -> Any:
    import torch_tensorrt

    names = ("min_shape", "opt_shape", "max_shape") if len(shapes) > 1 else ("shape",)
    return torch_tensorrt.Input(**dict(zip(names, shapes, strict=True)), dtype=dtype)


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
    timed = {str(batch): _features(batch, 3, 224, 224) for batch in (1, 32)}
    return Service(model, [spec], timed, [_features(8, 3, 224, 224)])


def _bert() -> Service:
    from transformers import AutoModel, BertConfig

    model = AutoModel.from_config(BertConfig()).half().eval()
    spec = _spec(torch.int64, (1, 8), (16, 128), (32, 256))
    timed = {"1x32": _tokens(1, 32), "16x128": _tokens(16, 128)}
    return Service(model, [spec, spec], timed, [_tokens(1, 8), _tokens(32, 256)])


def _roberta() -> Service:
    from transformers import AutoModel, RobertaConfig

    model = AutoModel.from_config(RobertaConfig()).half().eval()
    call = _tokens(8, 128)
    return Service(model, list(call[0]), {"8x128": call}, is_lazy=True)


def _whisper() -> Service:
    from transformers import WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    config = WhisperConfig(
        d_model=768, encoder_layers=12, encoder_attention_heads=12, encoder_ffn_dim=3072
    )
    model, shape = WhisperEncoder(config).half().eval(), (1, 80, 3000)
    return Service(model, [_spec(torch.float16, shape)], {"1": _features(*shape)})


def llama() -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def _llama() -> Service:
    from transformers import GenerationConfig

    model = llama()
    cache = {"batch_size": 1, "max_cache_len": 2048, "device": DEVICE}
    model.generation_config = GenerationConfig(
        use_cache=True, cache_implementation="static", cache_config=cache
    )
    step = {"input_ids": torch.tensor([[7]]), "cache_position": torch.tensor([0])}
    return _DecodeStep(model, [], {"1": ((), step)})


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
RANGED = "BERT-base", "ViT-B/16", "ResNet-50", "ConvNeXt-T"  # compiled for a range of sizes


def chosen(parser: argparse.ArgumentParser, text: str) -> list[str]:
    """The models with that text in their name. It ends the command if none can be run."""
    names = [name for name in NAMES if text.lower() in name.lower()]
    if not names:
        parser.error(f"no model has {text!r} in its name: {', '.join(NAMES)}")
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a GPU")
    return names


def service(name: str) -> Service:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return _MAKERS[name]()

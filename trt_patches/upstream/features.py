"""What differs between releases and cannot be read off their source."""

from __future__ import annotations

from .versions import at_least, tensorrt_at_least

# The first release of Torch-TensorRT that does each.
_TORCH_TENSORRT = {
    "complex inputs and outputs": "2.12",
    "runtime settings": "2.13",
    "automatic choice of runtime": "2.13",
    "floats as engine inputs": "2.15",
    "sizes as engine outputs": "2.15",
    "select at a dynamic position": "2.15",
    "unfold of a view": "2.15",
    "its own fallback for attention": "2.15",
    "operators in saved settings": "2.15",
}
# The same for TensorRT, in the numbering of standard TensorRT.
_TENSORRT = {
    "fusion of gated activations": "11.0",
    "transposed storage of products": "11.0",
    "int8 as plain integers": "11.2",
    "kernels for one row kept apart": "11.2",
    "causal masks that are not square": "11.2",
    "strided transposed volumes": "11.2",
    "float32 in a bfloat16 epilogue": "11.2",
    "exact fp16 division": "11.2",
    "folding of constant keys": "11.2",
    "no fusion of one small head": "11.2",
    "wrong fusion of attention with one head": "11.3",
}


def does(feature: str) -> bool:
    if feature in _TENSORRT:
        return tensorrt_at_least(_TENSORRT[feature])
    return at_least(_TORCH_TENSORRT[feature])

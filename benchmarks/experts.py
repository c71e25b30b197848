"""The forms of one layer of a mixture of experts: python -m benchmarks.experts [LAYER ...]

Each form is compiled once for 1 to 2048 tokens, and timed at both ends and at 32.
"""

from __future__ import annotations

import argparse
import functools
import math
from typing import Any

import torch
import transformers

from trt_patches.environment import environment, summary
from trt_patches.patching.edits import Edits

from .timing import wall

# The experts, those that a token picks, the model's width and an expert's.
LAYERS = {
    "small": (8, 2, 1024, 1024),
    "medium": (32, 4, 1024, 1024),
    "many": (64, 8, 2048, 1024),
    "wide": (8, 2, 4096, 3584),
    "Mixtral": (8, 2, 4096, 14336),
}
# The type, and the limit that is lifted. The others are set to 0.
FORMS = {
    "grouped kernel": (torch.bfloat16, None),
    "PyTorch's loop": (torch.float16, None),
    "padded": (torch.float16, "MAX_VOLUME"),
    "blocks": (torch.float16, "_MOST_GATHERED_BYTES"),
    "every expert": (torch.float16, "_MOST_WEIGHT_BYTES"),
}
TOKENS = 1, 32, 2048


def _layer(name: str, dtype: torch.dtype) -> Any:
    experts, picked, width, inner = LAYERS[name]
    config = transformers.MixtralConfig(
        num_local_experts=experts,
        num_experts_per_tok=picked,
        hidden_size=width,
        intermediate_size=inner,
        experts_implementation="grouped_mm",
    )
    with torch.device("cuda"):
        layer = transformers.models.mixtral.modeling_mixtral.MixtralSparseMoeBlock(config)
    for weight in layer.parameters():
        weight.normal_(0, width**-0.5)
    return layer.to(dtype).eval()


def _figures(name: str, form: str) -> str:
    """The fastest of 30 calls counts, since other work on the GPU can only add to the time."""
    import torch_tensorrt

    from trt_patches.patches.lowering.experts import products
    from trt_patches.pipeline.outline import dynamic_engines, outline
    from trt_patches.upstream.specialization import SPECIALIZED, kernels

    dtype, lifted = FORMS[form]
    layer, (least, some, most) = _layer(name, dtype), ((1, n, LAYERS[name][2]) for n in TOKENS)
    spec = torch_tensorrt.Input(min_shape=least, opt_shape=most, max_shape=most, dtype=dtype)
    with Edits() as edits:
        edits.set(products, "_MOST_MULTIPLICATIONS", math.inf)
        for limit in filter(None, (limit for _, limit in FORMS.values())):
            edits.set(products, limit, math.inf if limit == lifted else 0)
        compiled = torch_tensorrt.compile(layer, inputs=[spec])
    found = [f"engines: {outline([compiled]).engines}"]
    with kernels(dynamic_engines(compiled), SPECIALIZED):
        for shape in least, some, most:
            x = torch.randn(shape, dtype=dtype, device="cuda")
            calls = (functools.partial(run, x) for run in (compiled, layer))
            ours, eager = (min(wall(call) for _ in range(30)) for call in calls)
            error = (compiled(x) - layer(x)).float().norm(dim=-1) / layer(x).float().norm(dim=-1)
            found.append(f"{ours:6.0f} us (eager {eager:.0f}, error {error.median():.0e})")
    return "  ".join(found)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.experts", description=__doc__)
    parser.add_argument("layers", nargs="*", metavar="LAYER", help=", ".join(LAYERS))
    names = parser.parse_args().layers or LAYERS
    if unknown := set(names) - LAYERS.keys():
        parser.error(f"there is no layer {unknown.pop()!r}")
    print(summary(environment()))
    for name in names:
        for form in list(FORMS)[: None if name in ("small", "medium") else -1]:
            print(f"{name:8}{form:16}{_figures(name, form)}", flush=True)


if __name__ == "__main__":
    main()

"""What a service does with a compiled model (serve_), and where a patch must not be worse than
stock (own_).
"""

import copy

import torch
import torch.nn.functional as F
from support.harness import DEVICE, upstream
from torch import nn

import trt_patches

from . import scenes
from .judge import expect
from .kit import Case, Wrong, case, in_pytorch
from .scenes import compiled, ints


class Cache(nn.Module):
    def __init__(self, keys):
        super().__init__()
        self.register_buffer("keys", keys)

    def forward(self, position, key):
        self.keys.index_copy_(2, position, key)
        return self.keys.sum(-1) * 2


@case
def own_traced_module_at_the_default_ir():
    """Rows of a computed tensor go into zeros, in a traced module, with no `ir` chosen."""

    class Rows(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.LayerNorm(16)

        def forward(self, rows, x):
            canvas = torch.zeros(x.shape, device=x.device)
            canvas[:, rows.long()] = self.norm(x)[:, rows.long()]
            return canvas

    sample = torch.randperm(40)[:25].int(), torch.randn(1, 40, 16)
    return Case(
        Rows(),
        [sample],
        frontend="traced",
        options={"ir": "default", "truncate_long_and_double": True},
    )


@case
def own_layer_norm_wide_half():
    return Case(lambda x: F.layer_norm(x, (65536,)), [((torch.randn(4, 65536) * 1e4).half(),)])


@case
def own_cache_buffer_not_contiguous():
    samples = [(torch.tensor([position]), torch.ones(1, 4, 1, 16)) for position in range(3)]
    return Case(Cache(torch.zeros(1, 8, 4, 16).transpose(1, 2)), samples)


@case
@in_pytorch("everything", only_if=not upstream.does("int8 as plain integers"))
def own_scatter_int8():
    sample = torch.zeros(3, 5, dtype=torch.int8), torch.tensor([[1], [4], [0]])
    return Case(lambda x, i: x.scatter(1, i, 3), [sample])


@case
def own_repeat_of_eight_axes():
    return Case(
        lambda x: x.repeat(2, 2, 2, 2, 2, 2, 2, 2) + 1, [(torch.randn(2, 2, 2, 2, 2, 2, 2, 2),)]
    )


@case
@in_pytorch("cond cumsum native_layer_norm", only_if=not upstream.at_least("2.15"))
def own_patched_operators_in_a_branch():
    def model(x):
        return (
            torch.cond(
                x.sum() > 0, lambda t: t.cumsum(1), lambda t: F.layer_norm(t, (8,)), (x.tanh(),)
            )
            + 1
        )

    return Case(model, [(torch.randn(4, 8) + shift,) for shift in (2, -2)])


@case
@in_pytorch("index index_put")  # TensorRT indexes in 32 bits
def own_index_beyond_int32():
    """The tensor has just over 2**31 elements."""
    x = (torch.arange(66000, device=DEVICE) % 1000).half()[:, None].repeat(1, 32768)
    rows, columns, values = ints(5, 33001, 65999), ints(1, 2, 3), x.new_full((3,), -8)

    def model(x, i, j, v):
        return x[i, j] * 2, x.index_put((i, j), v, accumulate=True)[i, j]

    expect(
        compiled(model, x, rows, columns, values)(x, rows, columns, values),
        model(x, rows, columns, values),
        0,
    )


@case
def own_compiled_in_inference_mode_and_called_outside():
    model, key = Cache(torch.zeros(2, 4, 8, 16)).to(DEVICE), torch.ones(2, 4, 1, 16, device=DEVICE)
    eager = copy.deepcopy(model)
    with torch.inference_mode():
        step = compiled(model, ints(0), key)
    for position in range(3):
        expect(step(ints(position), key), eager(ints(position), key))


@case
def own_one_tensor_as_two_inputs():
    """Eager's answer, or an error that names the shared memory."""

    def model(a, b):
        a.add_(1)
        return b * 2

    x = torch.zeros(4, device=DEVICE)
    step = compiled(model, x, x.clone())
    try:
        got = step(x, x)
    except Exception as error:
        if "memory" not in str(error):
            raise
    else:
        expect(got, torch.full_like(x, 2))


@case
def own_patches_are_independent():
    """Switching one patch off never loses a write that stock keeps."""

    def model(cache, position, key):
        cache.index_copy_(2, position, key)
        return cache.sum(-1) * 2

    def written(**choice):
        trt_patches.apply(**choice)
        inputs = (
            torch.zeros(1, 4, 8, 16, device=DEVICE),
            ints(3),
            torch.ones(1, 4, 1, 16, device=DEVICE),
        )
        compiled(model, *inputs)(*inputs)
        return bool(inputs[0].any())

    def stock_keeps_it():
        try:
            return written(only=[])
        except ValueError:
            if upstream.at_least("2.12"):  # only 2.11 cannot convert this write
                raise
            return False

    try:
        if not written():
            raise Wrong("the write is lost")
        if stock_keeps_it() and not (written(skip="write_back") and written(only="scatter")):
            raise Wrong("a write that stock keeps is lost")
    finally:
        trt_patches.apply()


@case
def serve_bert_with_input_ranges():
    scenes.serve_ranges(scenes.pretrained_like("BertModel"))


@case
def serve_generate_with_a_static_cache():
    scenes.serve_generate(
        "LlamaForCausalLM", [(2, 11), (2, 8), (2, 20)], cache_implementation="static"
    )


@case
def serve_generate_past_4096_tokens():
    scenes.serve_generate("LlamaForCausalLM", [(1, 8), (1, 13), (1, 4090)])


@case
def serve_torch_compile_at_any_size():
    model = nn.Sequential(
        nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16)
    ).to(DEVICE)
    served = scenes.jitted(model, dynamic=True)
    with torch.no_grad():
        for rows in (3, 4096, 4097, 20000, 5):
            x = torch.randn(rows, 16, device=DEVICE)
            expect(served(x), model(x), scenes.TF32)


@case
def serve_forward_that_takes_any_arguments():
    """As a PEFT model's does."""

    class Passes(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.LayerNorm(8)

        def forward(self, *args, **kwargs):
            return self.inner(*args, **kwargs)

    return Case(Passes(), [(torch.randn(3, 8),)], frontend="top")


@case
def serve_from_four_threads():
    def model(x):
        return (x + 1).cumsum(1) * 2

    scenes.serve_threads(compiled(model, torch.zeros(64, 256, device=DEVICE)), model, (64, 256))

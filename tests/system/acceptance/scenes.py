"""Helpers for cases that make their own calls on the GPU."""

import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import torch
from support.harness import DEVICE, GPU, TARGET, torch_tensorrt

from .judge import as_module, expect, export, left_in_pytorch

TF32 = 1e-2  # for float32 products of unit size


def compiled(model, *inputs, **options):
    program = export(as_module(model, len(inputs)), copy.deepcopy(inputs), None)
    return torch_tensorrt.dynamo.compile(
        program, list(inputs), min_block_size=1, **TARGET, **options
    )


def jitted(function, **settings):
    torch._dynamo.reset()
    return torch.compile(
        function,
        backend="torch_tensorrt",
        options={"pass_through_build_failures": True, **TARGET},
        **settings,
    )


def ints(*values):
    return torch.tensor(values, device=DEVICE)


def padded(batch, length, left=False):
    """Token ids and a mask, with the first row half padding."""
    ids = torch.randint(3, 500, (batch, length), device=DEVICE)
    mask = torch.ones_like(ids)
    if batch > 1 and length > 1:
        mask[0, slice(length // 2) if left else slice(length // 2, None)] = 0
    return ids, mask


def pretrained_like(class_name, dtype=torch.float32, **config):
    import transformers

    cls = getattr(transformers, class_name)
    small = {
        "vocab_size": 500,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
    }
    return (
        cls._from_config(cls.config_class(**small | config), dtype=dtype)
        .to(DEVICE)
        .eval()
        .requires_grad_(False)
    )


def serve_ranges(model, **options):
    """The top-level entry point with a range for batch and length, as its tutorials show."""

    def spec():
        return torch_tensorrt.Input(
            min_shape=(1, 1), opt_shape=(8, 32), max_shape=(16, 128), dtype=torch.int64
        )

    served = torch_tensorrt.compile(
        copy.deepcopy(model), inputs=[spec(), spec()], **TARGET, **options
    )
    assert left_in_pytorch([served]) != ["everything"], "no engine was built"
    for size in ((8, 32), (1, 1), (1, 17), (5, 1), (3, 9), (16, 128)):
        ids, mask = padded(*size)
        expect(served(ids, mask)[0][mask.bool()], model(ids, mask)[0][mask.bool()], 3 * TF32)


def serve_generate(class_name, prompts, **settings):
    """`generate` over a compiled forward gives eager's logits for as long as both pick the same
    tokens.
    """
    eager = pretrained_like(
        class_name,
        torch.half,
        num_key_value_heads=2,
        initializer_range=0.1,
        pad_token_id=0,
        eos_token_id=None,
    )
    model = copy.deepcopy(eager)
    model.forward = jitted(model.forward)
    settings = dict(settings, max_new_tokens=12, do_sample=False, disable_compile=True)
    for size in prompts:
        ids, mask = padded(*size, left=True)
        got, want = (
            m.generate(
                input_ids=ids,
                attention_mask=mask,
                return_dict_in_generate=True,
                output_logits=True,
                **settings,
            )
            for m in (model, eager)
        )
        steps = 1 + int((got.sequences == want.sequences)[:, size[1] :].all(0).cumprod(0).sum())
        expect(got.logits[:steps], want.logits[:steps], 0.05)


def serve_threads(served, model, shape, stream=lambda: None):
    def work(seed):
        with torch.no_grad(), torch.cuda.stream(stream()) if GPU else nullcontext():
            for step in range(200):
                x = torch.full(shape, float(seed * 200 + step), device=DEVICE)
                expect(served(x), model(x))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))

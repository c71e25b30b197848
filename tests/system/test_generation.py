"""The recipes of examples/ are saved and loaded, and give eager's greedy tokens in float32.

With a GPU a fresh process loads them. With none, only this process has the engines' evaluators.
"""

import pytest
import torch
import transformers as hf
from support import saving
from support.harness import DEVICE, GPU, TARGET, is_applied, python, torch_tensorrt, upstream
from transformers.integrations.executorch import convert_and_export_with_cache

from examples import greedy
from examples.decoder import compile_decoder
from examples.encoder_decoder import compile_pair

pytestmark = pytest.mark.once
COUNT = 5
OPTIONS = {"disable_tf32": True} | TARGET
WORKER = """
import sys, torch, trt_patches, torch_tensorrt
from examples import greedy
name, paths, args, want = torch.load(sys.argv[1])
modules = [torch.export.load(path).module() for path in paths]
for _ in range(2):
    assert torch.equal(torch.cat([*getattr(greedy, name)(*modules, *args)], 1), want)
"""


def shipped(folder, modules, generate, args, want):
    engines = [module.meta["trt_patches"]["engines"] for module in modules]
    assert max(engines) == 1
    assert torch.equal(torch.cat([*generate(*modules, *args)], 1), want)
    if not upstream.hook("features").torch_tensorrt_runtime:
        return
    paths = [str(folder / f"{number}.pt2") for number in range(len(modules))]
    for module, path in zip(modules, paths, strict=True):
        saving.save(module, path)
    if GPU:
        torch.save((generate.__name__, paths, args, want), folder / "job.pt")
        python("-c", WORKER, folder / "job.pt")
    else:
        assert torch.equal(torch.cat([*generate(*map(saving.load, paths), *args)], 1), want)


def eagers(model, first, **sources):
    """With no cache at all."""
    ids, name = first, "decoder_input_ids" if sources else "input_ids"
    for _ in range(COUNT):
        logits = model(**sources, **{name: ids}, use_cache=False).logits
        ids = torch.cat([ids, logits[:, -1:].argmax(2)], 1)
    return ids[:, -COUNT:]


def small_llama():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 900}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, **heads))


def small_t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    return hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=900, **sizes, initializer_factor=3.0)
    )


def small_whisper():
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 20}
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "init_std": 0.3}
    return hf.WhisperForConditionalGeneration(hf.WhisperConfig(**sizes, **heads))


def pretrained(kind, name):
    return pytest.param(lambda: kind.from_pretrained(name), id=name, marks=pytest.mark.slow)


def ready(make):
    return make().to(DEVICE, torch.float32).eval()


@pytest.mark.parametrize(
    "make", [small_llama, pretrained(hf.AutoModelForCausalLM, "openai-community/gpt2")]
)
def test_a_decoder_whose_rows_have_their_own_lengths(make, tmp_path):
    model, prompts = ready(make), [[464, 329, 286, 488, 318, 257], [40, 588]]
    want = torch.cat([eagers(model, torch.tensor([row], device=DEVICE)) for row in prompts])
    decoder = compile_decoder(model, batch=2, longest_prompt=24, length=32, **OPTIONS)
    shipped(tmp_path, [decoder], greedy.continuations, (prompts, COUNT), want)
    with pytest.raises(ValueError, match="needs 33 positions, and the cache has 32"):
        next(greedy.continuations(decoder, prompts, 28))


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(small_t5, marks=pytest.mark.slow),
        pretrained(hf.T5ForConditionalGeneration, "google-t5/t5-small"),
    ],
)
def test_an_encoder_and_its_decoder(make, tmp_path):
    model, ids = ready(make), torch.randint(2, 900, (2, 9), device=DEVICE)
    mask = (torch.arange(9, device=DEVICE) < ids.new_tensor([[9], [4]])).long()
    want = eagers(model, ids.new_zeros(2, 1), input_ids=ids, attention_mask=mask)
    pair = compile_pair(model, [ids[:, :6], mask[:, :6]], length=16, longest_source=32, **OPTIONS)
    shipped(tmp_path, pair, greedy.answers, ([ids, mask], [0], COUNT), want)


@pytest.mark.parametrize(
    "make", [small_whisper, pretrained(hf.WhisperForConditionalGeneration, "openai/whisper-tiny")]
)
def test_speech(make, tmp_path):
    model, start = ready(make), [50258, 50259, 50359, 50363]
    features = torch.randn(1, 80, 2 * model.config.max_source_positions, device=DEVICE)
    want = eagers(model, torch.tensor([start], device=DEVICE), input_features=features)
    pair = compile_pair(model, [features], length=16, **OPTIONS)
    shipped(tmp_path, pair, greedy.answers, ([features], start, COUNT), want)


@pytest.mark.sample(1)
@pytest.mark.parametrize("strict", [False, True])
def test_the_export_helper_with_a_range_of_lengths(strict):
    model, length = ready(small_llama), torch.export.Dim("length", min=1, max=24)
    cache = {"batch_size": 1, "max_cache_len": 32, "device": DEVICE}
    model.generation_config = hf.GenerationConfig(
        use_cache=True, cache_implementation="static", cache_config=cache
    )
    ids, positions = torch.randint(900, (1, 7), device=DEVICE), torch.arange(7, device=DEVICE)
    ranges = {"input_ids": {1: length}, "cache_position": {0: length}}
    program = convert_and_export_with_cache(model, ids, positions, ranges, strict)
    step = torch_tensorrt.dynamo.compile(program, kwarg_inputs=program.example_inputs[1], **OPTIONS)
    assert "grouped_attention" in step.meta["trt_patches"]["changed_by"] or not is_applied(
        "grouped_attention"
    )
    step(input_ids=ids[:, :6], cache_position=positions[:6])
    last = step(input_ids=ids[:, 6:], cache_position=positions[6:])
    torch.testing.assert_close(last, model(ids).logits[:, 6:], atol=1e-3, rtol=0)
    if not GPU:  # there it is an assertion on the device, as in eager, and ends the process
        with pytest.raises(IndexError, match="out of bounds"):
            step(input_ids=ids[:, 6:], cache_position=positions[:1] + 32)

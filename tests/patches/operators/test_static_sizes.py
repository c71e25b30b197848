import pytest
import torch
import torch.nn.functional as F
from support import plans
from support.harness import DEVICE, TARGET, check, dim, loose, rand
from transformers import LlamaConfig, LlamaForCausalLM

from examples import decoder, greedy


@pytest.mark.parametrize(
    "use", [lambda x: F.max_pool2d(x, 1, 2), lambda x: x[:, :1].squeeze(1)], ids=["pool", "squeeze"]
)
def test_a_size_written_as_minus_one(use):
    def model(ids, x):
        return use(x.view(*ids.shape, -1, 2).permute(0, 2, 1, 3))

    samples = [(rand(*sizes), rand(*sizes, 6)) for sizes in ((2, 7), (5, 9))]
    check(model, samples, [{0: dim("b"), 1: loose(4)}] * 2)


def test_under_torch_compile():
    """Which converts under a fake mode, where the new shape still needs a real constant."""

    def model(x):
        return F.max_pool2d(x.view(x.shape[0], -1, 2, 2), 2)

    check(model, [(rand(n, 12),) for n in (2, 5, 7)], frontend="torch.compile")


def test_a_batched_decoder_launches_no_more_blocks_than_its_tensors_need():
    sizes = {"hidden_size": 256, "intermediate_size": 64, "vocab_size": 64}
    config = LlamaConfig(num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=2, **sizes)
    model = LlamaForCausalLM(config).to(DEVICE).eval()
    compiled = decoder.compile_decoder(model, 2, 512, 640, **TARGET)
    largest = 2 * 4 * 512 * 640  # the attention scores
    assert plans.most_blocks(compiled) <= largest // 128
    prompts = torch.randint(64, (2, 9), device=DEVICE)
    [token] = greedy.continuations(compiled, prompts.tolist(), 1)
    assert torch.equal(token[:, 0], model(prompts).logits[:, -1].argmax(1))


def test_a_dynamic_size_is_still_inferred():
    samples = [(rand(length, 32),) for length in (5, 9)]
    compiled = check(lambda x: x.view(-1, 8).softmax(-1), samples, [{0: dim("length", 2, 16)}])
    assert "static_sizes" not in compiled.meta["trt_patches"]["changed_by"]

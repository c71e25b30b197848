import contextlib

import pytest
import torch
import transformers.integrations.moe
from support.harness import (
    DEVICE,
    GPU,
    TARGET,
    as_module,
    check,
    compile_model,
    dim,
    export,
    on_device,
    rand,
    seen,
    self_checking,
    torch_tensorrt,
    upstream,
)

from trt_patches.fx.nodes import tensors_of
from trt_patches.patching.edits import Edits

EXPERTS = "trt_patches.patches.lowering.experts.products"
LIMITS = {
    "WEIGHT": "_MOST_WEIGHT_BYTES",
    "TOKENS": "MAX_VOLUME",
    "GATHERED": "_MOST_GATHERED_BYTES",
}


def test_routing_beyond_the_top_k_layers_limit():
    def route(scores):
        ids, order = scores.topk(2).indices.reshape(-1).sort(stable=True)
        return ids, order, torch.histc(ids.float(), 5, 0, 4), torch.histc(ids.float(), 3, 1, 3)

    samples = [(rand(tokens, 5),) for tokens in (9, 1, 3000)]
    check(route, samples, [{0: dim("tokens", 1, 3000)}], atol=0)


def mixtral_layer(dtype):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_local_experts": 4}
    config = transformers.MixtralConfig(**sizes, experts_implementation="grouped_mm")
    block = transformers.models.mixtral.modeling_mixtral.MixtralSparseMoeBlock(config)
    for weight in block.parameters():
        weight.normal_(0, 0.3)
    block.gate.weight.copy_(torch.eye(4, 32))
    block = block.to(DEVICE, dtype).eval()
    shapes = {"min_shape": (1, 1, 32), "opt_shape": (1, 10, 32), "max_shape": (1, 27, 32)}
    return block, shapes


@pytest.mark.parametrize(
    ("dtype", "exceeded", "engines"),
    [
        (torch.float16, [], 1),
        (torch.bfloat16, ["WEIGHT"], 2),
        (torch.float16, ["WEIGHT", "GATHERED"], 1),
        (torch.float16, ["WEIGHT", "TOKENS"], 1),
        (torch.float16, ["WEIGHT", "TOKENS", "GATHERED"], 2),
    ],
    ids=["small", "large in bf16", "huge in fp16", "many tokens in fp16", "both"],
)
def test_mixtral_has_at_most_one_break_in_a_layer(dtype, exceeded, engines, monkeypatch):
    if not GPU:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    if dtype == torch.bfloat16 and torch.cuda.get_device_capability()[0] not in (9, 10):
        engines = 1  # PyTorch has no grouped kernel there
    for limit in exceeded:
        monkeypatch.setattr(f"{EXPERTS}.{LIMITS[limit]}", 0)
    block, shapes = mixtral_layer(dtype)
    inputs = [torch_tensorrt.Input(**shapes, dtype=dtype)]
    with self_checking():
        compiled = torch_tensorrt.compile(block, inputs=inputs, min_block_size=1, **TARGET)
    assert compiled.meta["trt_patches"]["engines"] == engines
    assert not compiled.meta["trt_patches"]["self_check"]["skipped"]
    for shape in shapes.values():
        x = rand(*shape)
        x[..., :4] = x[..., :4].argsort()  # so that no two experts are nearly tied
        x = x.to(DEVICE, dtype)
        limit = 4 * torch.finfo(dtype).eps * block(x).abs().max().item()
        torch.testing.assert_close(compiled(x), block(x), rtol=0, atol=limit)


def test_the_user_can_choose_pytorchs_loop(monkeypatch):
    monkeypatch.setattr(f"{EXPERTS}._MOST_WEIGHT_BYTES", 0)
    block, shapes = mixtral_layer(torch.float16)
    names = "aten._grouped_mm", "transformers.grouped_mm_fallback"
    compiled = torch_tensorrt.compile(
        block,
        inputs=[torch_tensorrt.Input(**shapes, dtype=torch.float16)],
        torch_executed_ops={f"torch.ops.{name}.default" for name in names},
        min_block_size=1,
        **TARGET,
    )
    assert compiled.meta["trt_patches"]["engines"] == 2


@pytest.mark.gpu
def test_a_layer_around_the_grouped_kernel_is_one_cuda_graph(monkeypatch):
    """Its second engine needs the number of tokens, which none of its tensors has."""
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("PyTorch has no grouped kernel for this GPU")
    monkeypatch.setattr(f"{EXPERTS}._MOST_WEIGHT_BYTES", 0)
    block, shapes = mixtral_layer(torch.bfloat16)
    inputs = [torch_tensorrt.Input(**shapes, dtype=torch.bfloat16)]
    compiled = torch_tensorrt.compile(block, inputs=inputs)
    x = rand(*shapes["opt_shape"]).to(DEVICE, torch.bfloat16)
    first, *_, replayed = (compiled(x) for _ in range(5))
    assert compiled._compiled_call_impl._captured
    torch.testing.assert_close(replayed, first)


@pytest.mark.parametrize("is_whole", [False, True], ids=["by default", "in one engine"])
def test_large_experts_with_static_sizes(is_whole, monkeypatch):
    for limit in LIMITS.values():
        monkeypatch.setattr(f"{EXPERTS}.{limit}", 0)
    rows, weights = (rand(*shape).round().bfloat16() for shape in ((6, 8), (3, 8, 8)))
    sample = on_device((rows, weights, torch.tensor([1, 1, 6], dtype=torch.int32)))

    def model(rows, weights, ends):
        return torch._grouped_mm(rows * 2, weights.mT, ends) + 1

    compiled = compile_model(model, sample, require_full_compilation=is_whole)
    assert torch.equal(compiled(*sample), model(*sample))
    assert compiled.meta["trt_patches"]["engines"] == (1 if is_whole else 2)
    if is_whole:
        convert = torch_tensorrt.dynamo.convert_exported_program_to_serialized_trt_engine
        seen.clear()
        unreturned = pytest.raises((AttributeError, RuntimeError), match="'bytes'")
        with contextlib.nullcontext() if GPU else unreturned:
            convert(export(as_module(model), sample), arg_inputs=list(sample), **TARGET)
        assert seen.of_kind("MATRIX_MULTIPLY")  # With no GPU it is built, but cannot be returned.


def test_experts_that_are_picked_one_at_a_time():
    def route(scores):
        picks = scores.max(-1, keepdim=True).indices, (-scores[:, :3]).argmax(1, keepdim=True)
        return tuple(torch.cat(picks, -1).flatten().sort(stable=True))

    samples = [(rand(tokens, 5),) for tokens in (9, 1, 3000)]
    check(route, samples, [{0: dim("tokens", 1, 3000)}], atol=0)


class FromATable(torch.nn.Module):
    def __init__(self, low, grows):
        super().__init__()
        self.grows = grows
        self.register_buffer("table", torch.randint(low, 7, (200, 2)))

    def forward(self, scores):
        best = scores.argmax(1)
        ids = self.table[best * 40].flatten()
        if self.grows:
            self.table.add_(1)
        skipped = best.masked_fill(best == 4, 0)
        return tuple(torch.cat([ids, skipped]).sort(stable=True))


@pytest.mark.parametrize(("low", "grows"), [(0, False), (-9, False), (0, True)])
def test_experts_that_a_table_picks_or_a_mask_replaces(low, grows):
    left = ["sort"] * (low < 0 or grows)
    samples = [(rand(tokens, 5),) for tokens in (9, 1, 3000)]
    check(FromATable(low, grows), samples, [{0: dim("tokens", 1, 3000)}], atol=0, pytorch=left)


def test_ids_that_a_cast_has_wrapped_are_sorted_as_they_are():
    def model(scores):
        return scores.topk(2).indices.flatten().to(torch.int8).sort().values

    left = [] if upstream.does("int8 as plain integers") else ["_to_copy", "sort"]
    check(model, [(rand(20, 200),)], pytorch=left)


def all_picks(scores):
    return scores.topk(2).indices.flatten()


def first_pick_twice(scores):
    return scores.topk(2).indices[:, :1].expand(-1, 2).flatten()


@pytest.mark.parametrize(
    ("pick", "bins", "height"),
    [(all_picks, 4, 6), (first_pick_twice, 4, 12), (all_picks, 2, 12)],
    ids=["top-k", "repeated picks", "shared bins"],
)
def test_an_expert_gets_a_row_for_each_token_only_if_none_can_pick_it_twice(
    pick, bins, height, monkeypatch
):
    def model(scores, x, weights):
        ids, order = pick(scores).sort(stable=True)
        ends = torch.histc(ids.float(), bins, 0, 3).cumsum(0, dtype=torch.int32)
        return torch.ops.transformers.grouped_mm_fallback(x[order // 2], weights, ends)

    def watch(inner, part, *args, **kwargs):
        shapes.extend(x.shape for x in tensors_of(list(part.graph.nodes)))
        return inner(part, *args, **kwargs)

    monkeypatch.setattr(f"{EXPERTS}._MOST_WEIGHT_BYTES", 0)
    x, weights, shapes = rand(6, 8).round(), rand(bins, 8, 16).round(), []
    same = torch.tensor([4.0, 3, 2, 1]).expand(6, 4).contiguous()
    samples = [(scores, x, weights) for scores in (rand(6, 4), same, -same)]
    with Edits() as edits:
        edits.intercept(upstream.hook("convert_module"), watch)
        check(model, samples, atol=0, disable_tf32=False)
    assert (bins, height, 16) in shapes


@pytest.mark.parametrize("exceeded", ["GATHERED", "TOKENS"], ids=["padded", "in blocks"])
def test_every_row_is_multiplied_however_the_rows_are_routed(exceeded, monkeypatch):
    for limit in ("WEIGHT", exceeded):
        monkeypatch.setattr(f"{EXPERTS}.{LIMITS[limit]}", 0)
    routes = [3, 3, 3, 3], [0, 0, 0, 1], [1, 0, 1, 1], [40, 0, 0, 0], [11, 11, 11, 4], [0, 0, 0, 0]
    weights, samples = rand(4, 8, 8).round(), []
    for counts, unrouted in zip(routes, (0, 0, 1, 0, 3, 5), strict=True):
        rows = rand(sum(counts) + unrouted, 8).round()
        rows[0] = torch.inf  # It also fills up the blocks of other experts.
        samples.append((rows, weights, torch.tensor(counts).cumsum(0).int()))
    dynamic = [{0: dim("rows", 1, 40)}, None, None]
    check(torch.ops.transformers.grouped_mm_fallback, samples, dynamic, atol=0, disable_tf32=False)

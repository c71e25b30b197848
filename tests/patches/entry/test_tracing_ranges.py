"""A model that runs in eager over its declared ranges compiles, and is right over all of them."""

import copy
import io
import itertools
import logging
import math
from types import SimpleNamespace

import numpy as np
import pytest
import tensorrt as trt
import torch
import torch.nn.functional as F
import transformers
from support.harness import DEVICE, OPTIONS, TARGET, as_module, rand, torch_tensorrt
from torch import nn
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import statically_known_true

import trt_patches
from trt_patches import upstream
from trt_patches.conversion.register import register
from trt_patches.patches.entry.tracing.agreement import agrees
from trt_patches.patching.edits import Edits
from trt_patches.pipeline import decompose_first

TRACING = "trt_patches.patches.entry.tracing"


def ranged(low, usual, high, dtype=torch.float32):
    return torch_tensorrt.Input(min_shape=low, opt_shape=usual, max_shape=high, dtype=dtype)


def over_lengths(model, low, usual, high):
    """Compiles for [2, length], and tries every length."""
    model = as_module(model)
    compiled = torch_tensorrt.compile(
        model, inputs=[ranged((2, low), (2, usual), (2, high))], **OPTIONS
    )
    for length in range(low, high + 1):
        x = rand(2, length).to(DEVICE)
        torch.testing.assert_close(compiled(x), model(x))
    return compiled


def parts_of(compiled):
    return [tuple(part.values()) for part in compiled.meta["trt_patches"].get("parts", ())]


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x[:, : x.shape[1] // 2] * 2,
        lambda x: x[:, : torch.sym_min(2048, x.shape[1])].cumsum(1),
        lambda x: [half * 2 for half in x.chunk(2, 1)],
        lambda x: x * 2 if x.shape[1] ** 0.5 < 5 else x,
    ],
    ids=["half", "minimum", "chunks", "root"],
)
def test_guards_that_hold_everywhere_leave_one_module(model):
    compiled = over_lengths(model, 5, 8, 19)
    assert isinstance(compiled, GraphModule)
    assert not parts_of(compiled)


def test_the_length_of_a_tensor_stays_dynamic():
    def model(x):
        scaled = torch.cond(x.sum() > 0, lambda y: y * len(y.t()), torch.sin, (x / len(x.T),))
        return scaled + torch.arange(len(x.T), device=x.device) * len([x, x])

    assert not parts_of(over_lengths(model, 2, 4, 9))
    assert "len" not in globals()


@pytest.mark.parametrize(
    "pool",
    [
        lambda x: F.max_pool1d(x, 2, 2, 1, ceil_mode=True),
        lambda x: F.max_pool1d(x, (3,), 2, dilation=2),
        lambda x: F.avg_pool1d(x, 3, 3, ceil_mode=True),
    ],
)
def test_pooling_leaves_one_module(pool):
    def model(x):
        return (y := pool(x)) / y.shape[1]

    assert not parts_of(over_lengths(model, 5, 8, 13))


def test_an_operator_that_fixes_a_size_is_not_taken_for_a_choice_of_kernel(monkeypatch):
    monkeypatch.setattr(f"{TRACING}.stand_ins._BY_NAME", {})
    compiled = over_lengths(lambda x: (y := F.max_pool1d(x, 2)) / y.shape[1], 5, 6, 7)
    assert len(parts_of(compiled)) == 3


def test_a_range_that_lowering_narrows_is_made_up_for():
    def narrowing(x):
        bool(x.shape[1] > 4)
        return NotImplemented

    with Edits() as edits:
        decompose_first(edits, {torch.ops.aten.tan.default: narrowing})
        assert len(parts_of(over_lengths(torch.tan, 3, 6, 8))) == 2


def tangent_over_lengths(validator):
    def tangent(call, x):
        return x.unary("TAN")

    with Edits() as edits:
        register(edits, torch.ops.aten.tan.default, tangent, takes=validator)
        return parts_of(over_lengths(torch.tan, 3, 6, 12))


def test_a_range_that_a_validator_narrows_is_made_up_for():
    parts = tangent_over_lengths(lambda node: bool(node.meta["val"].shape[1] > 4))
    assert [where for _, where in parts] == ["engines", "engines"]


def test_a_size_that_a_validator_fixes_is_made_up_for():
    with pytest.warns(trt_patches.PatchWarning, match="run in PyTorch"):
        parts = tangent_over_lengths(lambda node: int(node.meta["val"].numel()) > 0)
    assert parts[-1] == ("all others", "PyTorch")


def test_one_size_on_different_axes():
    model = as_module(lambda x, mask: x.masked_fill(mask[:, None], 0) + mask[:, None])
    specs = [ranged((1, 3, 2), (2, 3, 5), (4, 3, 9)), ranged((1, 2), (2, 5), (4, 9), torch.bool)]
    compiled = torch_tensorrt.compile(model, inputs=specs, **OPTIONS)
    for batch, length in ((1, 9), (3, 2)):
        inputs = rand(batch, 3, length).to(DEVICE), rand(batch, length, dtype=torch.bool).to(DEVICE)
        torch.testing.assert_close(compiled(*inputs), model(*inputs))
    assert not parts_of(compiled)


@pytest.mark.parametrize("most", [2, 4])
def test_a_usual_size_of_one(most, caplog):
    profiles = []

    def note(inner, module, inputs, *args, **kwargs):
        profiles.append(inputs[0].shape)
        return inner(module, inputs, *args, **kwargs)

    with Edits() as edits, caplog.at_level(logging.WARNING):
        edits.intercept(upstream.hook("convert_module"), note, outermost=True)
        compiled = over_lengths(lambda x: x.softmax(1), 1, 1, most)
    assert [(profile["min_shape"], profile["opt_shape"]) for profile in profiles] == [((2, 1),) * 2]
    assert isinstance(compiled, GraphModule)
    assert "min will be 2" not in caplog.text


def test_each_path_gets_its_engines():
    compiled = over_lengths(model := lambda x: x * 2 if x.shape[1] > 5 else x + 1, 2, 4, 9)
    assert [(sizes.partition(" ")[2], where) for sizes, where in parts_of(compiled)] == [
        ("from 2 to 5", "engines"),
        ("from 6 to 9", "engines"),
    ]
    with pytest.raises(ValueError, match="is 10, but must be from 2 to 9"):
        compiled(rand(2, 10).to(DEVICE))
    report = trt_patches.verify(as_module(model), compiled, [ranged((2, 2), (2, 4), (2, 9))])
    assert (report.ok, report.engines, len(report.samples)) == (True, 2, 4)


@pytest.mark.parametrize(
    ("model", "count"),
    [
        (lambda x: x * (2 if x.shape[1] % 2 else 3), 2),
        (lambda x: x[:, :4] * 2, 2),
        (lambda x: x * 2 if x.shape[1] == 1 else x + 1, 2),
        (lambda x: (x * 2).squeeze(1), 2),
        (lambda x: x.cumsum(1) if x.shape[1] > 1 and x.dim() == 5 else x * 2, 0),
        (lambda x: x.clamp(max=0) * 2 if x.shape[1] == 1 else x * 0, 2),
        (lambda x: x / ((x.shape[1] - 1) or 1), 2),
        (lambda x: x * int(x.shape[1] > 1) + 1, 2),
        (lambda x: x * len(range(min(x.shape[1], 2))), 2),
    ],
    ids="parity clamped branch squeezed same_path same_sample truth int range".split(),
)
@pytest.mark.sample(4)
def test_paths_of_other_kinds(model, count):
    assert len(parts_of(over_lengths(model, 1, 6, 9))) == count


def test_sizes_beyond_a_few_parts_run_in_pytorch():
    with pytest.warns(trt_patches.PatchWarning, match="other sizes than these run in PyTorch"):
        compiled = over_lengths(lambda x: sum(x[:, n] * n for n in range(x.shape[1])), 2, 5, 12)
    assert [where for _, where in parts_of(compiled)] == ["engines", "PyTorch"]


def test_sizes_in_pytorch_refuse_weights_that_the_engines_lack():
    class Looping(nn.Linear):
        def forward(self, x):
            return sum(super(Looping, self).forward(row) for row in x)

    model, x = Looping(4, 4, device=DEVICE), rand(5, 4).to(DEVICE)
    with pytest.warns(trt_patches.PatchWarning, match="run in PyTorch"):
        compiled = torch_tensorrt.compile(
            model, inputs=[ranged((2, 4), (3, 4), (30, 4))], **OPTIONS
        )
    trt_patches.verify(model, compiled, [(x,)]).raise_if_failed()
    twin, want = copy.deepcopy(compiled), model(x)
    model.load_state_dict(Looping(4, 4).state_dict())
    with pytest.raises(trt_patches.PatchError, match="'bias' has changed"):
        compiled(x)
    torch.testing.assert_close(twin(x), want)


def test_a_loop_over_many_chunks_gets_one_part():
    def model(x):
        return sum(x[:, 2 * n] * n for n in range(x.shape[1] // 2))

    with pytest.warns(trt_patches.PatchWarning, match="other sizes than these run in PyTorch"):
        compiled = over_lengths(model, 4, 8, 30)
    assert [where for _, where in parts_of(compiled)] == ["engines", "PyTorch"]


def test_a_path_for_the_usual_size_alone_leaves_the_others_an_engine():
    compiled = over_lengths(lambda x: x.sin() if x.shape[1] == 8 else x.cos(), 2, 8, 20)
    assert [where for _, where in parts_of(compiled)] == ["engines", "engines"]


def test_sizes_that_the_model_refuses_are_refused():
    model = as_module(lambda x: x[::2].lerp(x[1::2], 0.5))
    compiled = torch_tensorrt.compile(model, inputs=[ranged((6,), (8,), (12,))], **OPTIONS)
    x = rand(10).to(DEVICE)
    torch.testing.assert_close(compiled(x), model(x))
    with pytest.raises(ValueError, match=r"is 7, and the model itself raised.*from 6 to 12, where"):
        compiled(x[:7])


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.total = self.total * 2 + x.sum() * (len(range(x.shape[0] // 3)) + 1)
        return x + self.total


def test_all_parts_share_one_state():
    model, eager = as_module(Counts()), as_module(Counts())
    with pytest.warns(trt_patches.PatchWarning, match="run in PyTorch"):
        compiled = torch_tensorrt.compile(model, inputs=[ranged((3,), (4,), (20,))], **OPTIONS)
    for length in (*range(3, 21), 4):
        x = torch.ones(length, device=DEVICE)
        torch.testing.assert_close(compiled(x), eager(x))
    assert model.total == 0


class Recurrent(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.register_buffer("state", torch.zeros(2))
        self.step = step

    def forward(self, x):
        return self.step(x, self.state)


def prefill_or_decode(x, state):
    if x.shape[1] == 1:
        return x + state[:, None] * 2
    state.copy_(x.sum(1))
    return x + 0


def writes_at_one_length(x, state):
    y = sum(x[:, n] + state * 2 for n in range(x.shape[1]))
    if x.shape[1] == 11:
        state += 1
    return y


def same_as_eager(step, lengths, most):
    eager, specs = as_module(Recurrent(step)), [ranged((2, 1), (2, 4), (2, most))]
    compiled = torch_tensorrt.compile(as_module(eager), inputs=specs, **OPTIONS)
    for x in (rand(2, length).to(DEVICE) for length in lengths):
        torch.testing.assert_close(compiled(x), eager(x))


def test_a_part_that_only_reads_sees_what_another_wrote():
    same_as_eager(prefill_or_decode, (4, 1, 2, 1), most=6)


def test_a_write_that_only_pytorch_makes_retires_the_engines():
    with pytest.warns(trt_patches.PatchWarning) as said:
        same_as_eager(writes_at_one_length, (4, 7, 11, 4), most=12)
    assert "has written to 'state'" in str(said[-1].message)


@pytest.mark.usefixtures("gpu_attention")
def test_steps_that_do_nothing_at_a_size_of_one_make_no_other_path():
    def model(x):
        places = torch.arange(x.shape[1], device=x.device)[None]
        places = places if x.shape[0] == 1 else places.expand(x.shape[0], -1)
        heads = (x + places)[:, None, :, None].repeat(1, 1, 1, 8).sin()
        return F.scaled_dot_product_attention(heads, heads, heads, is_causal=bool(x.shape[1] > 1))

    specs = [ranged((1, 1), (2, 3), (3, 5))]
    compiled = torch_tensorrt.compile(as_module(model), inputs=specs, **OPTIONS)
    assert isinstance(compiled, GraphModule)
    for x in (rand(*size).to(DEVICE) for size in ((1, 1), (1, 5), (3, 1))):
        torch.testing.assert_close(compiled(x), model(x), rtol=0, atol=2e-3)


def test_two_questions_that_matter_only_together():
    model = as_module(lambda x: x * (2 if x.shape[0] == 1 and x.shape[1] == 1 else 3))
    compiled = torch_tensorrt.compile(model, inputs=[ranged((1, 1), (2, 2), (3, 3))], **OPTIONS)
    for x in (rand(*size).to(DEVICE) for size in ((1, 1), (1, 3), (3, 1), (2, 2))):
        torch.testing.assert_close(compiled(x), model(x))


def test_an_empty_input_that_takes_another_path_is_refused():
    model = as_module(lambda past, x: torch.cat([past, x]) * (2 if past.shape[0] else 3))
    x = rand(2).to(DEVICE)
    compiled = torch_tensorrt.compile(model, inputs=[ranged((0,), (3,), (8,)), x], **OPTIONS)
    torch.testing.assert_close(compiled(x[:1], x), model(x[:1], x))
    with pytest.raises(ValueError, match="must be from 1 to 8"):
        compiled(x[:0], x)


def test_a_second_path_is_found_among_sizes_that_are_mostly_refused():
    def model(x):
        assert x.shape[0] % 8 == 0
        return x * 2 if x.shape[0] <= 32 else x * 3

    specs = [ranged((8,), (16,), (60,))]
    compiled = torch_tensorrt.compile(as_module(model), inputs=specs, **OPTIONS)
    for x in (rand(length).to(DEVICE) for length in (8, 48)):
        torch.testing.assert_close(compiled(x), model(x))


def test_the_least_sizes_are_tried_before_the_rest_counts_as_refused():
    def model(x):
        assert x.shape[0] == 1 or x.shape[0] > 6
        return x * 2

    compiled = torch_tensorrt.compile(
        as_module(model), inputs=[ranged((1,), (8,), (9,))], **OPTIONS
    )
    assert compiled(torch.ones(1, device=DEVICE)) == 2
    with pytest.raises(AssertionError):
        compiled(torch.ones(3, device=DEVICE))


def test_the_order_of_a_dict_does_not_choose_the_part():
    class Longer(nn.Module):
        def forward(self, pair):
            return pair["a"].sum() * (2 if len(pair["a"]) > 4 else 3) + pair["b"].sum()

    specs = [{"a": ranged((2,), (6,), (9,)), "b": ranged((2,), (3,), (8,))}]
    compiled = torch_tensorrt.compile(Longer(), inputs=specs, **OPTIONS)
    pair = {"b": torch.ones(3, device=DEVICE), "a": torch.ones(6, device=DEVICE)}
    assert compiled(pair) == 15
    with pytest.raises(ValueError, match="from 2 to 8"):
        compiled(pair | {"b": torch.ones(9, device=DEVICE)})


def test_tracing_alone_refuses_several_paths():
    model = as_module(lambda x: x * 2 if x.shape[0] > 5 else x + 1)
    with pytest.raises(ValueError, match="several paths"):
        torch_tensorrt.dynamo.trace(model, [ranged((2,), (4,), (9,))])


def test_a_model_that_cannot_be_exported_gets_its_line_and_a_way_out():
    def model(x):
        return x * 2 if x.sum() > 0 else x

    line = r'test_tracing_ranges.py:\d+\n  return x \* 2 if.*\n.*torch.compile\(model, backend="'
    with pytest.raises(RuntimeError, match=line):
        torch_tensorrt.compile(as_module(model), inputs=[rand(3).to(DEVICE)], **OPTIONS)


@pytest.mark.once
@pytest.mark.parametrize("kind", ["gpt2", "t5"])
@pytest.mark.sample(1)
def test_a_language_model_returns_its_cache(kind):
    sizes = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes, d_ff=32, num_decoder_layers=1)
    auto = (
        transformers.AutoModelForCausalLM if kind == "gpt2" else transformers.AutoModelForSeq2SeqLM
    )
    model = auto.from_config(config).to(DEVICE).eval()
    names = ["input_ids", "attention_mask", *["decoder_input_ids"] * (kind == "t5")]
    specs = dict.fromkeys(names, ranged((1, 2), (2, 6), (4, 12), torch.int64))
    compiled = torch_tensorrt.compile(model, arg_inputs=(), kwarg_inputs=specs, **TARGET)
    ids = torch.randint(50, (3, 9), device=DEVICE)
    given = dict.fromkeys(names, ids) | {"attention_mask": torch.ones_like(ids)}
    got, want = compiled(**given), model(**given)
    assert type(got.past_key_values) is type(want.past_key_values)
    step = {"input_ids": ids[:, :1]} if kind == "gpt2" else {"input_ids": ids, names[2]: ids[:, :1]}
    after = [model(**step, past_key_values=each.past_key_values).logits for each in (got, want)]
    torch.testing.assert_close((got.logits, after[0]), (want.logits, after[1]), rtol=0, atol=0.02)


def by_parity(x):
    return x * 2 if x.shape[0] % 2 == 0 else x + 1


def exported_loosely(model, how):
    sizes = [({0: torch.export.Dim.DYNAMIC(max=32)},)]
    example = (rand(10, 4).to(DEVICE),)
    program = torch.export.export(
        as_module(model), example, dynamic_shapes=sizes, strict=how == "strict"
    )
    if how == "loaded":
        torch.export.save(program, file := io.BytesIO())
        program = torch.export.load(io.BytesIO(file.getvalue()))
    return torch_tensorrt.dynamo.compile(program, example, **OPTIONS)


def top_third(x):
    return x.topk(int(x.shape[0] * 0.3), 0)[0]


@pytest.mark.parametrize(
    ("model", "how"),
    [(by_parity, "strict"), *itertools.product([by_parity, top_third], ["plain", "loaded"])],
)
@pytest.mark.sample(3)
def test_a_users_own_export_refuses_sizes_on_another_path(model, how):
    compiled = exported_loosely(model, how)
    torch.testing.assert_close(compiled(x := rand(12, 4).to(DEVICE)), model(x))
    with pytest.raises(ValueError, match="exported only for sizes where"):
        compiled(rand(21, 4).to(DEVICE))


@pytest.mark.parametrize("how", ["plain", "loaded"])
def test_a_users_own_export_keeps_sizes_that_only_pytorch_doubts(how):
    def model(x):
        return x[1:].reshape(-1, 2) + x[:-1].view(-1, 2), torch.cat(x.chunk(2)[::-1])

    compiled = exported_loosely(model, how)
    for rows in (2, 7, 32):
        x = rand(rows, 4).to(DEVICE)
        torch.testing.assert_close(compiled(x), model(x))


@pytest.mark.parametrize("part", [slice(2), slice(-2, None), slice(2, None), slice(None, 2, 2)])
@pytest.mark.sample(2)
def test_a_slice_that_a_length_of_one_cuts_short(part):
    over_lengths(lambda x: torch.cat([x[:, part].reshape(2, -1) * 2, x], 1), 1, 4, 5)


@pytest.mark.parametrize("part", [slice(1), slice(-1, None), slice(1, None), slice(None, None, 2)])
@pytest.mark.sample(2)
def test_a_slice_that_is_recorded_rightly_leaves_one_module(part):
    assert not parts_of(over_lengths(lambda x: torch.cat([x[:, part] * 2, x], 1), 1, 4, 5))


def test_a_part_whose_trace_has_fixed_its_size_at_two():
    def model(x):
        first, second = x[0].sigmoid().chunk(2, -1)
        return torch.cat([-second, first], -1) * x

    assert all(runs_in == "engines" for _, runs_in in parts_of(over_lengths(model, 2, 4, 6)))


def in_chunks(x, always_pads=True, scale=1):
    length, padding = x.shape[1], -x.shape[1] % 4
    y = F.pad(x, (0, padding)) if always_pads or padding > 0 else x
    y = y.reshape(2, -1, 4).cumsum(2).reshape(2, -1)
    return x + (y[:, :length].contiguous() * scale if padding > 0 else y * 1)


@pytest.mark.parametrize("usual", [8, 10])
@pytest.mark.parametrize("always_pads", [True, False])
@pytest.mark.sample(2)
def test_a_path_that_only_skips_idle_steps_needs_no_part(usual, always_pads, monkeypatch):
    profiles = []
    stock = trt.IOptimizationProfile.set_shape
    monkeypatch.setattr(
        trt.IOptimizationProfile, "set_shape", lambda *a: profiles.append(a[2:]) or stock(*a)
    )
    assert not parts_of(over_lengths(lambda x: in_chunks(x, always_pads), 5, usual, 17))
    assert [shape[1] for shape in profiles[0]] == [5, usual, 17]


def test_merged_paths_are_compared_at_their_least_size():
    lengths = []

    def note(inner, exporter, program, sizes):
        lengths.extend(sizes.values())
        return inner(exporter, program, sizes)

    with Edits() as edits:
        edits.intercept(agrees, note)
        assert not parts_of(over_lengths(lambda x: in_chunks(x, False), 5, 9, 64))
    assert max(lengths) <= 8


def test_a_path_with_another_number_keeps_its_part():
    assert len(parts_of(over_lengths(lambda x: in_chunks(x, scale=2), 5, 8, 17))) == 2


def test_sizes_that_only_export_refuses_run_in_pytorch():
    def model(x):
        if x.shape[1] > 8:
            assert isinstance(x.shape[1], int)
        return x * 2

    with pytest.warns(trt_patches.PatchWarning, match="run in PyTorch"):
        assert parts_of(over_lengths(model, 2, 4, 12))[-1] == ("all others", "PyTorch")


def cut_from_the_end(x):
    rest = x.shape[1] % 4
    return (x[:, :-rest] if rest else x).sum(1)


def written_unless_padded(x):
    padding, y = -x.shape[1] % 4, x * 2
    padded = F.pad(y, (0, padding)) if padding > 0 else y
    return F.relu(padded, inplace=True).sum(1) + y.sum(1)


@pytest.mark.parametrize("model", [cut_from_the_end, written_unless_padded])
def test_steps_that_only_look_idle_keep_their_part(model):
    assert len(parts_of(over_lengths(model, 5, 10, 13))) == 2


def test_outputs_that_differ_only_outside_the_graph_keep_their_parts():
    def model(x):
        padding = -x.shape[1] % 4
        is_padded = bool(padding > 0)
        return SimpleNamespace(y=(F.pad(x, (0, padding)) if is_padded else x) * 2, pads=is_padded)

    inputs = [ranged((2, 5), (2, 10), (2, 13))]
    compiled = torch_tensorrt.compile(as_module(model), inputs=inputs, **OPTIONS)
    assert [compiled(rand(2, n).to(DEVICE)).pads for n in (8, 9)] == [False, True]


def test_a_slice_that_is_cut_short_in_a_subgraph():
    def model(x):
        with torch.autocast(x.device.type, enabled=False):
            y = x[:, :2]
        return y / y.shape[1]

    over_lengths(model, 1, 4, 5)


def test_two_axes_that_cut_a_slice_short_need_no_more_than_four_parts():
    inputs = [ranged((2, 1, 1), (2, 4, 4), (2, 5, 5))]
    model = as_module(lambda x: x[:, :2, :2] * 2)
    compiled = torch_tensorrt.compile(model, inputs=inputs, **OPTIONS)
    assert [runs_in for _, runs_in in parts_of(compiled)] == ["engines"] * 4


def test_a_part_that_lacks_the_usual_size_is_built_for_one_of_its_own():
    def model(x):
        rest = x.shape[1] % 4
        return (x[:, :-rest] if rest else x).reshape(2, -1, 4).sum(2)

    assert [runs_in for _, runs_in in parts_of(over_lengths(model, 5, 10, 17))] == ["engines"] * 2


@pytest.mark.parametrize("batch", [2, 3])
def test_ranges_that_are_too_large_to_try_stay_in_one_engine(batch):
    def model(x):
        return F.avg_pool2d(x, 16).flatten(2)[..., 1:] * 2

    inputs = [ranged((1, 1, 64, 64), (2, 1, 96, 128), (batch, 1, 4096, 4096))]
    compiled = torch_tensorrt.compile(as_module(model), inputs=inputs, **OPTIONS)
    assert isinstance(compiled, GraphModule)
    x = rand(1, 1, 80, 4000).to(DEVICE)
    torch.testing.assert_close(compiled(x), model(x))


def test_an_attention_scale_that_is_computed_from_a_size_is_not_frozen():
    def model(x):
        y = x[:, None, :, None].expand(-1, -1, -1, 8)
        return F.scaled_dot_product_attention(y, y, y, scale=1 / x.shape[1])

    with pytest.warns(trt_patches.PatchWarning, match="too many paths"):
        over_lengths(model, 2, 6, 12)


def reads_a_half(x):
    return x * int(x.shape[1] // 2)


def test_a_computed_size_that_lowering_fixes_is_made_up_for():
    with Edits() as edits:
        decompose_first(edits, {torch.ops.aten.tan.default: reads_a_half})
        compiled = torch_tensorrt.compile(
            as_module(torch.tan), inputs=[ranged((2, 4), (2, 6), (2, 7))], **OPTIONS
        )
    for x in (rand(2, length).to(DEVICE) for length in range(4, 8)):
        torch.testing.assert_close(compiled(x), reads_a_half(x))


def test_a_users_own_export_refuses_sizes_that_lowering_has_ruled_out():
    with Edits() as edits:
        decompose_first(edits, {torch.ops.aten.tan.default: lambda x: reads_a_half(x.T).T})
        compiled = exported_loosely(torch.tan, "plain")
    torch.testing.assert_close(compiled(x := rand(11, 4).to(DEVICE)), x * 5)
    with pytest.raises(ValueError, match="exported only for sizes where"):
        compiled(rand(12, 4).to(DEVICE))


@pytest.mark.parametrize(
    ("padding", "is_whole"),
    [
        (lambda n: -n % 4, True),
        (lambda n: (4 - n % 4) % 4, True),
        (lambda n: (5 - n) % 4, False),
        (lambda n: (8 - n % 8) % 4 + 1, False),
        (lambda n: (4 - n % 3) % 4, False),
    ],
)
def test_a_length_that_is_padded_to_a_multiple_is_known_to_be_one(padding, is_whole):
    known = []

    def model(x):
        total = F.pad(x, (0, padding(x.shape[1]))).shape[1]
        known.append(statically_known_true(total % 4 == 0))
        return x + total

    over_lengths(model, 5, 6, 13)
    assert known[0] == is_whole


def like(x):
    return {"dtype": x.dtype, "device": x.device}


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x + torch.linspace(-1, 3, x.shape[1], **like(x)),
        lambda x: x + torch.linspace(2, x.shape[1] + 1, steps=x.shape[1], **like(x)).long(),
        lambda x: F.avg_pool1d(x, x.shape[1]) + F.max_pool2d(x[None], x.shape)[0],
        lambda x: F.avg_pool2d(x[None], kernel_size=(1, x.shape[1])) * 2,
        lambda x: x[:, :1] / x.new_tensor([x.shape[1], 3]),
        lambda x: x[:, :1] * torch.as_tensor(x.shape, device=x.device),
        lambda x: x / math.sqrt(x.shape[1]),
    ],
    ids=["linspace", "whole numbers", "pools", "one axis", "new_tensor", "as_tensor", "sqrt"],
)
@pytest.mark.sample(4)
def test_functions_that_read_a_size_as_a_number_leave_one_module(model):
    assert not parts_of(over_lengths(model, 1, 6, 12))


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x / np.sqrt(x.shape[1]),
        lambda x: F.avg_pool1d(x, x.shape[1], 1, 1),
        lambda x: F.max_pool2d(x.expand(3, -1, -1).transpose(0, 1), (1, x.shape[1]), 2),
    ],
    ids=["numpy", "padding", "stride"],
)
def test_a_model_that_needs_plain_numbers_gets_an_engine_for_its_usual_size(model):
    with pytest.warns(trt_patches.PatchWarning, match="fixes a size"):
        compiled = over_lengths(model, 2, 6, 12)
    assert [runs_in for _, runs_in in parts_of(compiled)] == ["engines", "PyTorch"]


def test_a_usual_size_of_one_gets_the_engine_of_a_model_that_needs_plain_numbers():
    with pytest.warns(trt_patches.PatchWarning, match="fixes a size"):
        compiled = over_lengths(lambda x: x / np.sqrt(x.shape[1]), 1, 1, 4)
    assert parts_of(compiled)[0][0].endswith("from 1 to 1")


@pytest.mark.parametrize(("longest_whole", "count"), [(1, 0), (4, 2)])
def test_attention_that_is_causal_from_some_length_on(longest_whole, count):
    def model(x):
        y = x[:, None, :, None].expand(-1, -1, -1, 8)
        return F.scaled_dot_product_attention(y, y, y, is_causal=x.shape[1] > longest_whole)

    assert len(parts_of(over_lengths(model, 1, 6, 8))) == count

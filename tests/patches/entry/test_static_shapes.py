"""The option `static_shapes` adds static engines, and takes nothing from the ranges."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from support.harness import DEVICE, OPTIONS, as_module, in_pytorch, rand, torch_tensorrt
from support.saving import load, save
from torch import nn

import trt_patches
from trt_patches.errors import PatchError
from trt_patches.patching.edits import Edits
from trt_patches.pipeline import decompose_first
from trt_patches.pipeline.outline import dynamic_engines

ROWS = torch_tensorrt.Input(min_shape=(1, 4), opt_shape=(3, 4), max_shape=(9, 4))


class Summing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x, scale):
        self.total += x.sum(0)
        return x * scale + self.total


def compiled_with(static_shapes, model=None, **options):
    inputs = {"arg_inputs": [], "kwarg_inputs": {"scale": torch_tensorrt.Input((4,)), "x": ROWS}}
    model = as_module(model or Summing())
    return torch_tensorrt.compile(model, **inputs, static_shapes=static_shapes, **OPTIONS | options)


def parts_called(module, lengths):
    eager, called = as_module(Summing()), []
    for number, part in enumerate(getattr(module, "parts", ())):
        part.register_forward_pre_hook(lambda *_, number=number: called.append(number))
    for length in lengths:
        inputs = {"x": rand(length, 4).to(DEVICE), "scale": rand(4).to(DEVICE)}
        torch.testing.assert_close(module(**inputs), eager(**inputs))
    return called


def test_listed_calls_get_their_own_engines_and_share_the_state():
    compiled = compiled_with([[(9, 4), (4,)], [(1, 4), (4,)], [[9, 4], [4]]])
    assert parts_called(compiled, [3, 9, 1, 8, 9]) == [0, 1, 2, 0, 1]
    assert [bool(dynamic_engines(part)) for part in compiled.parts] == [True, False, False]
    with pytest.raises(ValueError, match="must be from 1 to 9"):
        compiled(rand(10, 4).to(DEVICE), rand(4).to(DEVICE))


def test_a_saved_file_picks_them_too_and_serves_the_whole_range_without_the_patches():
    save(compiled_with([[(9, 4), (4,)]]), file := io.BytesIO())
    assert parts_called(load(io.BytesIO(file.getvalue())), [3, 9, 1]) == [0, 1, 0]
    with trt_patches.disabled():
        assert not parts_called(load(io.BytesIO(file.getvalue())), [3, 9, 1])


def test_a_deep_copy_has_its_own_state_and_a_pickle_is_refused():
    compiled = compiled_with([[(9, 4), (4,)]])
    for module in (copy.deepcopy(compiled), compiled):
        assert parts_called(module, [3, 9, 1]) == [0, 1, 0]
    with pytest.raises(PatchError, match=r"several parts.*torch_tensorrt\.save"):
        pickle.dumps(compiled_with([[(9, 4), (4,)]]))


def test_a_deep_copy_checks_the_values_that_were_compiled():
    model, x = as_module(lambda x, doubles: x * 2 if doubles else x), rand(5, 4).to(DEVICE)
    compiled = torch_tensorrt.compile(model, inputs=[ROWS, True], static_shapes=[(5, 4)], **OPTIONS)
    torch.testing.assert_close((copied := copy.deepcopy(compiled))(x, True), x * 2)
    with pytest.raises(ValueError, match="was compiled as True"):
        copied(x, False)


def test_a_shape_that_the_model_refuses_is_named():
    model = as_module(lambda x: x.view(-1, 8) * 2)
    rows = torch_tensorrt.Input(min_shape=(2, 4), opt_shape=(4, 4), max_shape=(8, 4))
    with pytest.raises(ValueError, match=r"static_shapes has \[\[5, 4\]\], at which.*invalid"):
        torch_tensorrt.compile(model, inputs=[rows], static_shapes=[(5, 4)], **OPTIONS)


def test_beside_several_paths_and_with_the_bare_shape_of_one_input():
    model = as_module(lambda x: x.sin() if x.shape[0] > 4 else x * 2)
    shapes = [(2, 4), torch.Size([7, 4])]
    compiled = torch_tensorrt.compile(
        copy.deepcopy(model), inputs=[ROWS], static_shapes=shapes, **OPTIONS
    )
    assert len(compiled.parts) == 4
    for length in range(1, 10):
        torch.testing.assert_close(compiled(x := rand(length, 4).to(DEVICE)), model(x))


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([[(10, 4), (4,)]], {}, r"has \[10, 4\] for an input that is declared from \[1, 4\]"),
        ([[(2, 4), (5,)]], {}, r"has \[5\]"),
        ([[(2, 4, 1), (4,)]], {}, r"has \[2, 4, 1\]"),
        ([(2, 4)], {}, "a shape for every one of the 2 tensor inputs"),
        (8, {}, "must list calls"),
        (
            [{"shapes": [(2, 4), (4,)], "torch_executed_ops": ["torch.ops.aten.mul.Tensor"]}],
            {"require_full_compilation": True},
            "require_full_compilation forbids",
        ),
        ([{"shape": [(2, 4), (4,)]}], {}, r"must have 'shapes'.*\['shape'\]"),
        ([{"shapes": [(2, 4), (4,)], "min_block_size": 1}], {}, "one has.*min_block_size"),
        (
            [[(2, 4), (4,)], {"shapes": [(2, 4), (4,)], "torch_executed_ops": []}],
            {},
            "with other options",
        ),
        ([[(2, 4), (4,)]], {"strict": True}, "non-strict"),
    ],
)
def test_bad_shapes_are_named_before_anything_is_exported(shapes, options, message):
    class Unexportable(Summing):
        def forward(self, x, scale):
            raise AssertionError

    with pytest.raises(ValueError, match=message):
        compiled_with(shapes, Unexportable(), **options)


def test_the_module_does_not_keep_the_model():
    model, x = as_module(nn.Tanh()), rand(9, 4).to(DEVICE)
    compiled = torch_tensorrt.compile(model, inputs=[ROWS], static_shapes=[[x.shape]], **OPTIONS)
    kept = weakref.ref(model)
    del model
    gc.collect()
    assert kept() is None
    torch.testing.assert_close(compiled(x), x.tanh())


@pytest.mark.parametrize("own", [[], None])
def test_a_listed_call_has_its_own_operators_in_pytorch(own):
    mul, add = "torch.ops.aten.mul.Tensor", "torch.ops.aten.add.Tensor"
    listed = [
        {"shapes": [(9, 4), (4,)], "torch_executed_ops": own},
        {"shapes": [(1, 4), (4,)], "torch_executed_ops": {mul, add}},
        {"shapes": [(5, 4), (4,)]},
    ]
    compiled = compiled_with(listed, torch_executed_ops={mul})
    assert in_pytorch(compiled) == [1, 0, 3, 1]
    save(compiled, file := io.BytesIO())
    for module in (load(io.BytesIO(file.getvalue())), compiled):
        assert parts_called(module, [3, 9, 1, 5, 9]) == [0, 1, 2, 3, 1]


def test_a_path_with_just_the_listed_sizes_takes_the_operators_in_any_spelling():
    model = as_module(lambda x: (x * 2).sin() if x.shape[0] == 1 else (x * 3).sin())
    listed = {"shapes": (1, 4), "torch_executed_ops": "aten::sin"}
    with pytest.warns(match="old option or spelling"):
        compiled = torch_tensorrt.compile(model, inputs=[ROWS], static_shapes=listed, **OPTIONS)
    assert in_pytorch(compiled) == [0, 1]
    torch.testing.assert_close(compiled(x := rand(1, 4).to(DEVICE)), model(x))


def test_a_part_that_lowering_narrows_to_the_listed_sizes_takes_their_operators():
    def fix_the_length(x):
        int(x.shape[0])
        return NotImplemented

    model, x = as_module(lambda x: x.tan().sin()), rand(3, 4).to(DEVICE) / 4
    listed = [{"shapes": (3, 4), "torch_executed_ops": ["torch.ops.aten.sin.default"]}]
    with Edits() as edits:
        decompose_first(edits, {torch.ops.aten.tan.default: fix_the_length})
        with pytest.warns(trt_patches.PatchWarning, match="run in PyTorch"):
            compiled = torch_tensorrt.compile(model, inputs=[ROWS], static_shapes=listed, **OPTIONS)
    assert in_pytorch(compiled)[0] == 1
    torch.testing.assert_close(compiled(x), model(x))

import dataclasses

import pytest
import torch
import transformers
from support.harness import DEVICE, OPTIONS, TARGET, as_module, rand, seen, torch_tensorrt, upstream
from torch import nn


def ranged(low, usual, high, dtype=torch.float32):
    return torch_tensorrt.Input(min_shape=low, opt_shape=usual, max_shape=high, dtype=dtype)


def test_a_forward_that_takes_any_arguments():
    class Passes(nn.Module):
        def forward(self, *args, **kwargs):
            return args[0] * args[1] + kwargs["shift"]

    spec, fixed = ranged((1, 4), (3, 4), (8, 4)), torch_tensorrt.Input((4,))
    compiled = torch_tensorrt.compile(
        Passes(), arg_inputs=[fixed, spec], kwarg_inputs={"shift": spec}, **OPTIONS
    )
    w, x = rand(4).round().to(DEVICE), rand(7, 4).round().to(DEVICE)
    assert torch.equal(compiled(w, x, shift=x), w * x + x)
    assert seen.layers


def test_python_values_that_steer_the_model():
    class Steered(nn.Module):
        def forward(self, x, times, extra):
            for _ in range(times):
                x = x + extra["shift"]
            return x.relu() if extra["clip"] else x

    x = rand(3, 4).round().to(DEVICE)
    extra = {"shift": x[0] + 1, "clip": True}
    compiled = torch_tensorrt.compile(Steered(), inputs=[x, 2, extra], **OPTIONS)
    assert torch.equal(compiled(x, 2, extra), Steered()(x, 2, extra))
    with pytest.raises(ValueError, match=r"input\[2\]\['clip'\] was compiled as True"):
        compiled(x, 2, extra | {"clip": False})


def test_an_encoder_over_its_whole_range():
    sizes = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 64}
    config = transformers.BertConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    model = transformers.BertModel(config).to(DEVICE).eval()
    specs = [ranged((1, 1), (4, 16), (8, 40), torch.int64) for _ in range(2)]
    compiled = torch_tensorrt.compile(model, inputs=specs, **TARGET)
    for shape in ((1, 1), (3, 9), (8, 40)):
        ids = torch.randint(3, 99, shape, device=DEVICE)
        mask = (torch.arange(shape[1], device=DEVICE) < 7).long().expand(shape)
        torch.testing.assert_close(compiled(ids, mask)[0], model(ids, mask)[0], rtol=0, atol=0.03)
    assert seen.layers


def test_upstreams_helper_still_gives_ranges_by_name():
    dims = upstream.hook("argument_dims")(nn.ReLU(), [ranged((1,), (3,), (8,))])
    assert list(dims) == ["input"]


def agrees(model, specs, *shapes):
    model = as_module(model)
    compiled = torch_tensorrt.compile(model, inputs=specs, **OPTIONS)
    for sample in shapes:
        inputs = [rand(*shape).to(DEVICE) for shape in sample]
        torch.testing.assert_close(compiled(*inputs), model(*inputs), rtol=0.01, atol=0.02)
    return compiled


@pytest.mark.parametrize("most", [9, 12], ids=["one range", "two ranges"])
def test_sizes_are_tied_only_where_the_model_ties_them(most):
    def model(query, memory):
        mixed = (query @ memory.mT).softmax(-1) @ memory
        return mixed / memory.shape[1] + query / query.shape[1]

    specs = [ranged((1, 1, 4), (3, 5, 4), (4, end, 4)) for end in (9, most)]
    compiled = agrees(model, specs, [(2, 3, 4), (2, 8, 4)], [(1, 9, 4), (1, 1, 4)])
    with pytest.raises(ValueError, match="axis 0 must be 2, to go with"):
        compiled(rand(2, 3, 4).to(DEVICE), rand(3, 3, 4).to(DEVICE))


@pytest.mark.parametrize("usual", [6, 9])
def test_a_model_that_asks_whether_a_picture_is_square_takes_other_pictures(usual):
    def model(x):
        return x.sin() if x.shape[0] == x.shape[1] else x.cos()

    specs = [ranged((3, 3), (usual, usual), (9, 9))]
    compiled = agrees(model, specs, [(5, 5)], [(3, 9)], [(7, 4)])
    assert [part["runs_in"] for part in compiled.meta["trt_patches"]["parts"]] == ["engines"] * 2


@pytest.mark.parametrize("error", [ValueError, NotImplementedError, Exception])
def test_a_model_that_takes_only_squares_is_one_module(error):
    def model(x):
        if x.shape[0] != x.shape[1]:
            raise error("it is not square")
        return x.sin()

    compiled = agrees(model, [ranged((3, 3), (6, 6), (9, 9))], [(5, 5)])
    assert isinstance(compiled, torch.fx.GraphModule)


def test_images_of_any_size():
    norm = nn.Sequential(nn.GroupNorm(2, 4), nn.Flatten(2))
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3, 2, 1), nn.MaxPool2d(3, 2, 1), nn.Conv2d(4, 4, 1, 2), norm
    )
    spec = ranged((1, 3, 32, 32), (2, 3, 48, 64), (4, 3, 80, 80))
    agrees(model, [spec], [(1, 3, 32, 32)], [(3, 3, 33, 47)], [(2, 3, 78, 35)])


def test_a_skip_connection_around_a_resize():
    def model(x):
        back = nn.functional.interpolate(nn.functional.avg_pool2d(x, 2), scale_factor=2)
        return torch.cat([back + x, back], 1)

    spec = ranged((1, 3, 8, 8), (2, 3, 16, 24), (4, 3, 32, 32))
    agrees(model, [spec], [(1, 3, 8, 8)], [(3, 3, 30, 14)])


def test_heads_that_are_repeated():
    def model(x):
        return x[:, :, None].expand(-1, -1, 2, -1, -1).reshape(x.shape[0], 4, -1, 8) * 2

    agrees(
        model, [ranged((1, 2, 1, 8), (2, 2, 6, 8), (4, 2, 40, 8))], [(1, 2, 1, 8)], [(3, 2, 7, 8)]
    )


class Reranks(nn.Module):
    def forward(self, ids, mask=None, types=None):
        return ids + (0 if mask is None else mask * 10) + types * 100


def test_positional_arguments_have_the_order_of_forward():
    ids, mask, types = (rand(4).to(DEVICE) for _ in range(3))
    given = {"ids": ids, "types": types, "mask": mask}
    compiled = torch_tensorrt.compile(Reranks(), arg_inputs=(), kwarg_inputs=given, **OPTIONS)
    want = Reranks()(ids, mask, types)
    torch.testing.assert_close((compiled(ids, mask, types), compiled(**given)), (want, want))


def test_an_argument_after_one_that_was_left_out_needs_its_keyword():
    ids, types = (rand(4).to(DEVICE) for _ in range(2))
    compiled = torch_tensorrt.compile(
        Reranks(), inputs=[ids], kwarg_inputs={"types": types}, **OPTIONS
    )
    torch.testing.assert_close(compiled(ids, types=types), ids + types * 100)
    with pytest.raises(TypeError, match="'types' and those after it by keyword"):
        compiled(ids, types)


@pytest.mark.parametrize("usual", [2, 3], ids=["fixed at the usual size", "free"])
def test_index_add_ties_its_source_to_its_target(usual):
    def model(total, x):
        shifted = x.clone()
        shifted[1:] = x[:-1]
        return total.index_add(1, torch.tensor([3, 0], device=x.device), shifted)

    specs = [ranged((1, n), (usual, n), (8, n)) for n in (4, 2)]
    compiled = agrees(model, specs, *([(batch, 4), (batch, 2)] for batch in (1, 2, 5)))
    with pytest.raises((ValueError, RuntimeError), match=r"axis 0 must be 4|must match self"):
        compiled(rand(4, 4).to(DEVICE), rand(5, 2).to(DEVICE))


@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    second: torch.Tensor


torch.export.register_dataclass(Pair)


def test_a_registered_dataclass_as_an_input():
    model = as_module(lambda pair: pair.first * 2 + pair.second)
    spec = torch_tensorrt.Input(min_shape=(1,), opt_shape=(3,), max_shape=(8,))
    compiled = torch_tensorrt.compile(model, inputs=[Pair(spec, spec)], **OPTIONS)
    pair = Pair(*rand(2, 5).to(DEVICE))
    torch.testing.assert_close(compiled(pair), model(pair))


@pytest.mark.parametrize("strict", [False, True])
def test_one_example_for_two_inputs_of_the_users_own_export(strict):
    model, (x, y) = as_module(lambda a, b: a * 2 - b), rand(2, 4).to(DEVICE)
    program = torch.export.export(model, (x, x), strict=strict)
    compiled = torch_tensorrt.dynamo.compile(program, inputs=[x, y], **OPTIONS)
    torch.testing.assert_close(compiled(x, y), x * 2 - y)

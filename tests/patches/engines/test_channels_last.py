import pytest
import torch
import torch.nn.functional as F
from support import plans
from support.blocks import Block
from support.harness import GPU, as_module, check, compile_model, dim, on_device, rand
from support.saving import reloaded
from torch import nn

from trt_patches.fx.nodes import nodes_of
from trt_patches.patching.edits import Edits
from trt_patches.upstream import hook

aten = torch.ops.aten
IN_PYTORCH = {"torch_executed_ops": {"torch.ops.aten.convolution.default"}}
SIZES = ({0: dim("batch", 1, 8), 2: dim("height", 4, 16)},)
WIDTH = 8  # of the image too, so that a wrong axis gives wrong values and not an error


def conv(size=3, **options):
    return nn.Conv2d(WIDTH, WIDTH, size, padding=size // 2, **options)


def varied(layer):
    for tensor in (*layer.parameters(), *layer.buffers()):
        if tensor.is_floating_point():
            nn.init.uniform_(tensor, 0.5, 1.5)
    return layer


def residual(x, stem, a, b):
    x = stem(x).relu()
    return (b(a(x).relu()) + x).relu()


def excited(x, stem, squeeze, project):
    x = F.silu(stem(x))
    return project(x * squeeze(x.mean((2, 3), keepdim=True)).sigmoid()).tanh()


def mixed(x, stem, depthwise, norm, linear):
    x = stem(x).tanh()
    return x + linear(norm(depthwise(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2)


def by_column(x, layer):
    """The branches on `y` meet at 0, since a rounding can change its sign."""
    y = layer(x.tanh())
    y = torch.where(y > 0, y * x[0, 0, 0], y)
    return torch.where(x > 0, y, x[0, :, :1, :1]).float() + x.mean() * x.shape[0]


BLOCKS = {
    "residual": Block(residual, conv(), conv(1), conv(bias=False)),
    "excited": Block(excited, conv(), conv(1), conv(1)),
    "mixed": Block(mixed, conv(), conv(groups=WIDTH), nn.LayerNorm(WIDTH), nn.Linear(8, 8)),
    "operands with fewer axes": Block(by_column, conv()),
    "one after another": nn.Sequential(conv(), conv(1), nn.ConvTranspose2d(8, 8, 2, 2), nn.Tanh()),
    "by channel": nn.Sequential(
        *(conv(groups=WIDTH), varied(nn.BatchNorm2d(WIDTH)), varied(nn.PReLU(WIDTH))),
        *(conv(), nn.LeakyReLU(), varied(nn.BatchNorm2d(WIDTH)), nn.MaxPool2d(3, 1, 1)),
    ),
    "applied twice": Block(lambda x, layer: layer(layer(x).tanh()).relu(), conv()),
    "two readers": Block(lambda x, a, b, c: c(b(y := a(x)).tanh() + y).relu(), *[conv()] * 3),
    "also returned": Block(lambda x, a, b: (y := a(x).relu(), b(y).relu()), conv(), conv()),
}


def samples(dtype=torch.float16):
    return [(rand(n, WIDTH, height, WIDTH, dtype=dtype),) for n, height in ((2, 8), (1, 5), (8, 8))]


def has_acted(compiled):
    return "channels_last" in compiled.meta["trt_patches"]["changed_by"]


@pytest.mark.sample(9)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", BLOCKS)
def test_results_are_right_and_contiguous(name, dtype):
    model, calls = as_module(BLOCKS[name]).to(dtype), samples(dtype)
    compiled = check(model, calls, SIZES, pytorch=["convolution"], **IN_PYTORCH)
    assert has_acted(compiled)
    results = torch.utils._pytree.tree_leaves(compiled(*on_device(calls[0])))
    assert all(result.is_contiguous() for result in results)


def test_between_two_convolutions_is_one_kernel_and_no_transposition():
    model = as_module(BLOCKS["residual"]).half()
    compiled = compile_model(model, samples()[0], SIZES, **IN_PYTORCH)
    convolutions = [node for node in nodes_of(compiled) if node.target is aten.convolution.default]
    assert [node.args[2] for node in convolutions] == [None] * 3
    assert len(list(compiled.parameters())) == 3
    if not GPU:
        for engine in (compiled._run_on_acc_1, compiled._run_on_acc_3):
            assert [name.partition("_0x")[0] for name in plans.kernels(engine)] == ["__myl_AddRelu"]


@pytest.mark.parametrize(
    ("model", "dtype", "options"),
    [
        (BLOCKS["residual"], torch.float32, {}),
        (nn.Sequential(nn.Tanh(), conv()), torch.float16, {}),
        (Block(lambda x, a: a(x).view(-1).relu(), conv()), torch.float16, {"min_block_size": 3}),
        (Block(lambda x: F.conv2d(x, x[..., :3, :3]).relu()), torch.float16, {}),
    ],
    ids=["float32", "returned", "viewed in PyTorch", "computed weights"],
)
def test_other_convolutions_stay_as_they_are(model, dtype, options):
    model = Block(lambda x, inner: inner(x.sin().cos().sin()), as_module(model)).to(dtype)
    assert not has_acted(check(model, samples(dtype)[:1], pytorch=None, **IN_PYTORCH, **options))


@pytest.mark.parametrize("name", ["add.Tensor", "permute.default"])
def test_no_engine_gets_an_operator_that_the_user_excludes(name):
    excluded = {f"torch.ops.aten.{name}", *IN_PYTORCH["torch_executed_ops"]}
    model = nn.Sequential(nn.Tanh(), conv(), nn.ReLU()).half()
    check(model, samples()[:1], pytorch=["convolution"], torch_executed_ops=excluded)


def test_a_part_that_is_not_built_still_gives_contiguous_images():
    model, sample = as_module(nn.Sequential(nn.Tanh(), conv(), nn.ReLU())).half(), samples()[0]
    compiled = compile_model(model, sample, dryrun=True, **IN_PYTORCH)
    [x] = on_device(sample)
    assert has_acted(compiled)
    torch.testing.assert_close(compiled(x).view(-1), model(x).view(-1), atol=2e-3, rtol=0)


def test_products_that_meet_once_their_permutations_cancel_do_not_race():
    def joined(x, stem, a, b):
        y = stem(x)
        first, second = (layer(y.permute(0, 2, 3, 1) * n) for n, layer in enumerate((a, b), 2))
        return (y + first.permute(0, 3, 1, 2)) * second.permute(0, 3, 1, 2)

    def watch(inner, part, *args, **kwargs):
        operators.extend(node.target for node in part.graph.nodes)
        return inner(part, *args, **kwargs)

    model, operators = Block(joined, conv(), nn.Linear(8, 8), nn.Linear(8, 8)).half(), []
    with Edits() as edits:
        edits.intercept(hook("convert_module"), watch)
        check(model, samples(), SIZES, pytorch=["convolution"], **IN_PYTORCH)
    assert aten.isnan.default in operators


@pytest.mark.skipif(not hook("features").torch_tensorrt_runtime, reason="needs the C++ runtime")
@pytest.mark.parametrize("retrace", [True, False])
def test_a_saved_program_is_right(retrace):
    model = as_module(BLOCKS["residual"]).half()
    loaded = reloaded(compile_model(model, samples()[0], SIZES, **IN_PYTORCH), retrace=retrace)
    for [x] in map(on_device, samples()):
        torch.testing.assert_close(loaded(x), model(x), atol=4e-3, rtol=0)

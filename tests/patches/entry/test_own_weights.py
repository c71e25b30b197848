import contextlib
import copy

import pytest
import torch
from support import saving
from support.harness import DEVICE, OPTIONS, rand, torch_tensorrt
from torch import nn

import trt_patches
from trt_patches.patches.entry import own_weights
from trt_patches.patching.edits import Edits

IN_PYTORCH = OPTIONS | {"torch_executed_ops": {"torch.ops.aten.mul.Tensor"}}


class Scaled(nn.Module):
    """Only PyTorch reads its weights, since the evaluator's engines keep no copy of theirs."""

    def __init__(self):
        super().__init__()
        self.weight, self.constant = nn.Parameter(rand(4).to(DEVICE)), rand(4).to(DEVICE)
        self.register_buffer("scale", rand(4).to(DEVICE))

    def forward(self, x):
        x = (x.sin() * self.weight).cos() if len(x) < 5 else x.tanh() * self.weight
        return (x * self.scale * self.constant).sin() * self.weight


def compiled_and_answer(model):
    x = rand(3, 4).to(DEVICE)
    return torch_tensorrt.compile(model, inputs=[x], **IN_PYTORCH), x, model(x)


CHANGES = {
    "checkpoint": lambda model: model.load_state_dict(Scaled().state_dict()),
    "data": lambda model: model.weight.data.mul_(2),
    "constant": lambda model: model.constant.add_(1),
    "type": lambda model: model.half(),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_later_change_to_the_model_does_not_reach_the_module(change, mode):
    with mode():
        compiled, x, want = compiled_and_answer(model := Scaled())
        CHANGES[change](model)
        for _ in range(4):
            torch.testing.assert_close(compiled(x), want)


def test_the_saved_module_has_the_old_weights():
    compiled, x, want = compiled_and_answer(model := Scaled())
    CHANGES["checkpoint"](model)
    torch.testing.assert_close(saving.reloaded(compiled)(x), want)


def test_the_parts_of_a_range_share_one_copy():
    spec = torch_tensorrt.Input(min_shape=(2, 4), opt_shape=(3, 4), max_shape=(9, 4))
    compiled = torch_tensorrt.compile(model := Scaled(), inputs=[spec], **IN_PYTORCH)
    held = {weight.data_ptr() for weight in compiled.parameters()}
    assert len(compiled.parts) == 2
    assert len(held) == 1
    assert model.weight.data_ptr() not in held
    answers = [(x, model(x)) for x in (rand(n, 4).to(DEVICE) for n in (2, 8))]
    CHANGES["checkpoint"](model)
    for x, want in answers:
        torch.testing.assert_close(compiled(x), want)


def test_without_room_for_a_copy_a_change_raises():
    with Edits() as edits:
        edits.intercept(own_weights._have_room, lambda inner, weights: False)
        compiled, x, want = compiled_and_answer(model := Scaled())
    assert model.weight.data_ptr() in {weight.data_ptr() for weight in compiled.parameters()}
    trt_patches.verify(model, compiled, [(x,)]).raise_if_failed()
    twin = copy.deepcopy(compiled)
    for _ in range(4):
        torch.testing.assert_close(compiled(x), want)
    CHANGES["checkpoint"](model)
    with pytest.raises(trt_patches.PatchError, match="'weight' has changed"):
        compiled(x)
    torch.testing.assert_close(twin(x), want)
    torch.testing.assert_close(saving.reloaded(twin)(x), want)


def test_a_torch_compile_module_follows_the_model():
    torch._dynamo.reset()
    compiled = torch.compile(model := Scaled(), backend="torch_tensorrt", options=IN_PYTORCH)
    compiled(x := rand(3, 4).to(DEVICE))
    CHANGES["checkpoint"](model)
    torch.testing.assert_close(compiled(x), model(x))


class Tagged(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    "form", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr, lambda x: x.as_subclass(Tagged)]
)
def test_weights_that_are_no_plain_tensors(form):
    class Mixing(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("matrix", form(torch.eye(3, device=DEVICE) * 2))

        def forward(self, x):
            return torch.mm(self.matrix, x.sin()).cos()

    x, options = rand(3, 4).to(DEVICE), {"torch_executed_ops": {"torch.ops.aten.mm.default"}}
    compiled = torch_tensorrt.compile(model := Mixing(), inputs=[x], **OPTIONS, **options)
    model.matrix.mul_(2)
    for _ in range(3):
        torch.testing.assert_close(torch.Tensor(compiled(x)), (x.sin() * 2).cos())


def test_the_room_for_views_is_that_of_their_storage():
    flat = torch.zeros(1000)
    views = [flat[:4], nn.Parameter(flat[4:8])]
    assert own_weights._bytes_of_copies([*views, torch.eye(3).to_sparse()]) == 4000 + 36

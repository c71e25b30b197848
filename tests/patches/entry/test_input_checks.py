import copy
import dataclasses
import pickle

import pytest
import torch
from support.harness import (
    DEVICE,
    GPU,
    OPTIONS,
    as_module,
    compile_model,
    dim,
    export,
    torch_tensorrt,
)
from torch import nn


class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(1, 2, 8, 4))

    def forward(self, position, key, extra, unused=None):
        self.cache.index_copy_(2, position, key)
        return self.cache.sum().logcumsumexp(0) + extra["scale"].sum()


def inputs(n=2, scales=4):
    with torch.device(DEVICE):
        return {
            "position": torch.arange(n),
            "key": torch.ones(1, 2, n, 4),
            "extra": {"scale": torch.ones(scales)},
            "unused": torch.ones(3),
        }


@pytest.fixture(scope="module")
def step():
    n, half = dim("n", 1, 4), dim("half", 2, 5)
    sample = tuple(inputs().values())
    program = export(as_module(Step()), sample, [{0: n}, {2: n}, {"scale": {0: 2 * half}}, None])
    return torch_tensorrt.dynamo.compile(program, inputs=list(sample), **OPTIONS)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (inputs(5), r"'position' has shape \[5\]: axis 0 must be from 1 to 4.*\[1\.\.4\]"),
        (inputs(0), "from 1 to 4"),
        ({"key": inputs(3)["key"]}, "'key'.*axis 2 must be 2, to go with axis 0 of 'position'"),
        ({"key": inputs()["key"][..., :3]}, "axis 3 must be 4"),
        ({"key": inputs()["key"][0]}, r"'key' has shape \[2, 2, 4\]"),
        (
            {"key": inputs()["key"].half()},
            r"'key' is torch.float16.*float32 of shape \[1, 2, 1\.\.4, 4\]",
        ),
        ({"key": inputs()["key"].to("cpu" if GPU else "meta")}, "'key' is on (cpu|meta)"),
        (inputs(scales=12), "'extra_scale'.*to 10"),
        ({"extra": inputs()["extra"] | {"shift": 1}}, r"'extra' has the keys \['scale', 'shift'\]"),
        (inputs(scales=5), r"of the form 2\*"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(step, change, said):
    step.cache.zero_()
    for call in (lambda given: step(**given), lambda given: step(*given.values())):
        with pytest.raises(ValueError, match=said):
            call(inputs() | change)
    assert not step.cache.any()
    assert step(**inputs(3, 6)) == 3 * 8 + 6


def test_what_steered_the_trace_must_not_change():
    def model(parts, like, factor, mask):
        return sum(parts) * like.shape[0] * factor * (1 if mask is None else mask)

    x = torch.ones(3, device=DEVICE)
    compiled = compile_model(model, ([x, x], x, 2, None))
    assert compiled([x, x], x, 2, None).tolist() == [12] * 3
    assert compiled((x, x), x, 2, None).tolist() == [12] * 3
    for said, given in {
        "a length of 3. It was compiled for 2": ([x, x, x], x, 2, None),
        "axis 0 must be 3": ([x, x], x[:2], 2, None),
        "is None": ([x, x], None, 2, None),
        "compiled as 2, but is 3": ([x, x], x, 3, None),
        "compiled as None, but is tensor": ([x, x], x, 2, x),
    }.items():
        with pytest.raises(ValueError, match=said):
            compiled(*given)


def test_a_size_with_no_bound_ends_where_its_profile_does():
    x = torch.ones(3, device=DEVICE)
    compiled = compile_model(torch.sin, (x,), [{0: torch.export.Dim.DYNAMIC}])
    assert compiled(x[:1]) == x[0].sin()
    with pytest.raises(ValueError, match=r"from 1 to (4096|65536)"):
        compiled(x.repeat(2**16))


def test_the_top_level_entry_point():
    spec = torch_tensorrt.Input(min_shape=(1, 4), opt_shape=(2, 4), max_shape=(8, 4))
    compiled = torch_tensorrt.compile(as_module(nn.Linear(4, 4)), inputs=[spec], **OPTIONS)
    with pytest.raises(ValueError, match=r"'input'.*from 1 to 8"):
        compiled(torch.ones(9, 4, device=DEVICE))


@dataclasses.dataclass
class Answer:
    value: torch.Tensor


@pytest.mark.parametrize("first", [copy.copy, copy.deepcopy])
@pytest.mark.parametrize("second", [copy.copy, copy.deepcopy])
def test_a_copy_of_a_copy_checks_its_inputs_and_returns_objects(first, second):
    x = torch.ones(3, device=DEVICE)
    model = as_module(lambda x: Answer(x.neg()))
    compiled = second(first(torch_tensorrt.compile(model, inputs=[x], **OPTIONS)))
    assert torch.equal(compiled(x).value, -x)
    with pytest.raises(ValueError, match="axis 0 must be 3"):
        compiled(x[:2])


def unpickled(module):
    data = pickle.dumps(module)
    assert b"trt_patches." not in data
    return pickle.loads(data)


@pytest.mark.parametrize(
    "change",
    [
        inputs(5),
        {"key": inputs(3)["key"]},
        {"unused": torch.ones(4)},
        inputs(scales=12),
        inputs(scales=5),
    ],
)
def test_a_pickle_refuses_other_sizes_before_it_writes(step, change):
    step.cache.zero_()
    code, loaded = step.code, unpickled(unpickled(copy.deepcopy(step)))
    with pytest.raises(RuntimeError, match=r"only for position of shape \[1\.\.4\] with key"):
        loaded(**inputs() | change)
    assert not loaded.cache.any()
    assert loaded(**inputs(3, 6)) == 3 * 8 + 6
    assert step.code == code


def test_a_pickle_refuses_the_sizes_that_the_model_refuses():
    def model(x):
        if x.shape[0] % 3 == 1:
            raise ValueError("one is left over")
        return x.neg()

    spec = torch_tensorrt.Input(min_shape=(2,), opt_shape=(6,), max_shape=(15,))
    loaded = unpickled(torch_tensorrt.compile(as_module(model), inputs=[spec], **OPTIONS))
    x = torch.ones(8, device=DEVICE)
    assert torch.equal(loaded(x), -x)
    with pytest.raises(RuntimeError, match="was compiled only for"):
        loaded(x[:7])


def test_a_pickle_refuses_further_items():
    def model(batch, weights):
        return sum(batch["parts"]) * sum(weights)

    x = torch.ones(3, device=DEVICE)
    batch, weights = {"parts": [x, x * 2]}, (x * 3,)
    loaded = unpickled(unpickled(compile_model(model, (batch, weights), frontend="top")))
    assert torch.equal(loaded(batch, weights), x * 9)
    for said, given in {
        "'parts'] was compiled with a length of 2": ({"parts": [x, x, x]}, weights),
        "length of 1": (batch | {"more": x}, weights),
        "with a length of 1": (batch, (x, x)),
    }.items():
        with pytest.raises(RuntimeError, match=said):
            loaded(*given)


def test_a_pickle_refuses_other_constants():
    x = torch.ones(3, device=DEVICE)
    compiled = compile_model(lambda x, factor, mask: x * factor, (x, 2, None), frontend="top")
    loaded = unpickled(compiled)
    assert torch.equal(loaded(x, 2, None), x * 2)
    for said, given in {"compiled as 2": (x, 3, None), "compiled as None": (x, 2, x)}.items():
        with pytest.raises(RuntimeError, match=said):
            loaded(*given)

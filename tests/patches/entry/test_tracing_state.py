"""What `forward` assigns is kept, or does not matter, or is refused."""

import copy
import io
import itertools
import random
import sys
import threading
from collections import OrderedDict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.harness import DEVICE, OPTIONS, rand, torch_tensorrt
from torch import nn

import trt_patches

LENGTHS = torch_tensorrt.Input(min_shape=(1, 4), opt_shape=(5, 4), max_shape=(9, 4))


class Stateful(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.last, self.count, self.history = step, None, 0, []
        self.cache = SimpleNamespace(total=0.0)
        self.weight = nn.Parameter(rand(4) * 3)
        self.register_buffer("kept", rand(4))
        self.register_buffer("other", rand(4))
        self.register_buffer("table", torch.arange(6.0))
        self.register_buffer("lazy", None)

    def forward(self, x):
        return self.step(self, x)


def model_of(step):
    return nn.Sequential(Stateful(step)).to(DEVICE).eval()


def assert_like_eager(model, call):
    eager = copy.deepcopy(model)
    with torch.no_grad():
        for length in (5, 1, 9, 2, 9):
            x = rand(length, 4).to(DEVICE)
            torch.testing.assert_close(call(x), eager(x))


def running_mean(self, x):
    self.last = x.mean(0) if self.last is None else (self.last + x.mean(0)) / 2
    return x + self.last


def offset(self, x):
    self.count += len(x)
    return x + self.count


def late(self, x):
    self.count += 1
    return x * (2 if self.count < 50 else 3)


def every_tenth(self, x):
    self.count += 1
    return x * (2 if self.count % 10 else 3)


def wider_type(self, x):
    self.kept = self.kept.double() + x.sum(0)
    return x + self.kept.float()


def in_a_list(self, x):
    self.history.append(x.sum(0))
    return x + self.history[0]


def in_an_object(self, x):
    self.cache.total = self.cache.total + x.sum()
    return x + self.cache.total


def growing(self, x):
    self.table = torch.cat([self.table, x[:, 0]])
    return x + self.table.sum()


def first_seen(self, x):
    self.lazy = x.sum(0) if self.lazy is None else self.lazy
    return x - self.lazy


def across_paths(self, x):
    if len(x) > 1:
        self.last = x.sum(0)
        return x * 2
    return x * 3 if self.last is None else x + self.last


def scaled_by_the_first_data(self, x):
    if not self.count:
        self.count = 1
        self.weight.div_(x.std())
    return x * self.weight


def scaled_now_and_then(self, x):
    if self.count % 100 == 0:
        self.weight.div_(2)
    self.count += 1
    return x * self.weight


def scaled_after_the_first_answer(self, x):
    y = x * self.weight
    if not self.count:
        self.count = 1
        self.weight.div_(2)
    return y


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (scaled_by_the_first_data, "count"),
        (scaled_now_and_then, "count"),
        (scaled_after_the_first_answer, "count"),
        (running_mean, "last"),
        (offset, "count"),
        (late, "count"),
        (every_tenth, "count"),
        (wider_type, "kept"),
        (in_a_list, "history"),
        (in_an_object, "cache.total"),
        (growing, "table"),
        (first_seen, "lazy"),
        (across_paths, "last"),
    ],
)
def test_state_that_export_drops_is_refused(step, name):
    model, before = model_of(step), model_of(step)
    before.load_state_dict(model.state_dict())
    with pytest.raises(ValueError, match=rf"earlier calls \(self.0.{name}.*torch.compile"):
        torch_tensorrt.compile(model, inputs=[LENGTHS], **OPTIONS)
    assert_like_eager(before, model)


def drawn_for_training(self, x):
    return x if random.random() < 0.5 and self.training else x * 2


def never_read(self, x):
    self.last, self.count = x.softmax(1), self.count + 1
    self.history.append(self.last)
    return self.last * 2


def cached(self, x):
    if self.last is None:
        self.last = self.weight.exp()
    self.kept = self.kept.to(x.device)
    return x * self.last + self.kept


def cached_in_an_object(self, x):
    if self.cache.total == 0:
        self.cache.total, self.cache.table = 1, self.weight.exp()
    return x * self.cache.table


def same_in_two(self, x):
    self.kept = self.other = self.kept + self.other + x.sum(0)
    return x + self.kept


def longer_table(self, x):
    if len(x) > len(self.table):
        self.table = torch.arange(len(x), dtype=x.dtype, device=x.device)
    return x + self.table[: x.shape[0], None]


def grown_and_cut(self, x):
    self.table = torch.cat([self.table, x[0]])
    self.table = self.table[-6:]
    return x + self.table.sum()


def swapped(self, x):
    previous, self.kept = self.kept, self.table[:4]
    self.table = torch.cat([previous[:2], x.sum(0)])
    return previous, x + self.kept


def through_data(self, x):
    self.kept.data.add_(x.sum(0))
    return x + self.kept


def new_data(self, x):
    earlier = self.kept[:2]
    self.kept.data = self.kept + x.sum(0)
    return x + self.kept + earlier.sum(), earlier


def bounded_weight(self, x):
    self.weight.data = self.weight.data.clamp(-1, 1) * 0.9
    return x * self.weight


def straight_through(self, x):
    y = x * 4
    y.data = y.round()
    return y + 1


@pytest.mark.parametrize(
    "step",
    [
        drawn_for_training,
        never_read,
        cached,
        cached_in_an_object,
        same_in_two,
        longer_table,
        grown_and_cut,
        swapped,
        through_data,
        new_data,
        bounded_weight,
        straight_through,
    ],
)
def test_other_assignments_give_eagers_answers(step):
    model = model_of(step)
    before = copy.deepcopy(model)
    assert_like_eager(before, torch_tensorrt.compile(model, inputs=[LENGTHS], **OPTIONS))


def scaled_once(self, x):
    if not self.count:
        self.count = 1
        self.weight.div_(2)
    return x * self.weight


def scaled_once_with_two_paths(self, x):
    return scaled_once(self, x) + (1 if len(x) > 4 else 2)


@pytest.mark.parametrize("step", [scaled_once, scaled_once_with_two_paths])
def test_a_model_that_prepares_its_weights_in_its_first_call(step):
    model = model_of(step)
    weight = model[0].weight.clone()
    compiled = torch_tensorrt.compile(model, inputs=[LENGTHS], **OPTIONS)
    assert_like_eager(model, compiled)
    assert model[0].count == 0
    assert torch.equal(model[0].weight, weight)


def scaled_by_the_first_length(self, x):
    if not self.count:
        self.count = 1
        self.weight.div_(x.shape[0])
    return x * self.weight


def keeping_the_first_spread(self, x):
    spread = x.std()
    if self.last is None:
        self.last = spread
        self.weight.div_(2)
    return x * self.weight / self.last + spread


@pytest.mark.parametrize(
    "step", [scaled_by_the_first_data, scaled_by_the_first_length, keeping_the_first_spread]
)
@pytest.mark.parametrize("is_in_a_block", [False, True])
def test_a_first_call_that_keeps_what_all_trials_have_in_common_is_refused(step, is_in_a_block):
    lengths = torch_tensorrt.Input(min_shape=(2, 4), opt_shape=(2, 4), max_shape=(9, 4))
    spec = lengths if step is scaled_by_the_first_length else torch_tensorrt.Input((5, 4))
    model = model_of(torch.no_grad()(step) if is_in_a_block else step)
    with torch.set_grad_enabled(is_in_a_block), pytest.raises(ValueError, match="earlier calls"):
        torch_tensorrt.compile(model, inputs=[spec], **OPTIONS)


def test_a_model_that_cannot_be_copied_is_compiled_with_a_warning():
    model = model_of(never_read)
    before = copy.deepcopy(model)
    model.lock = threading.Lock()
    with pytest.warns(trt_patches.PatchWarning, match="self.0.count.*lock"):
        assert_like_eager(before, torch_tensorrt.compile(model, inputs=[LENGTHS], **OPTIONS))


class WithState(nn.Module):
    def __init__(self, returns):
        super().__init__()
        self.returns = returns

    def forward(self, x, state):
        state["total"] = state["total"] + x
        x.data = x * 2
        return state if self.returns else state["total"] * 2


def test_an_assignment_to_an_argument_is_refused_unless_that_is_returned():
    x, total = rand(2, 4).to(DEVICE)
    inputs = [x.clone(), {"total": total.clone()}]
    with pytest.raises(ValueError, match="item 'total' of its argument 1"):
        torch_tensorrt.compile(WithState(False), inputs=inputs, **OPTIONS)
    compiled = torch_tensorrt.compile(WithState(True), inputs=inputs, **OPTIONS)
    torch.testing.assert_close(compiled(y := x.clone(), {"total": total}), {"total": total + x})
    torch.testing.assert_close(y, x * 2)


def test_a_table_that_is_only_cast_stays_a_constant():
    def step(self, x):
        self.table = self.table.to(torch.float16)
        return x * self.table[:4]

    model = model_of(step)
    compiled = torch_tensorrt.compile(model, inputs=[LENGTHS], **OPTIONS)
    assert_like_eager(model, compiled)
    assert "copy_" not in compiled.code


def test_a_buffer_with_two_names_is_not_taken_for_one_state():
    model = model_of(same_in_two)
    model[0].other = model[0].kept
    with pytest.raises(ValueError, match="earlier calls"):
        torch_tensorrt.compile(model, inputs=[LENGTHS], **OPTIONS)


def test_parts_have_their_state_under_the_models_names():
    def step(self, x):
        self.kept = self.kept + x.sum(0)
        return x + self.kept if len(x) > 4 else x * self.kept

    model = model_of(step)
    compiled = torch_tensorrt.compile(copy.deepcopy(model), inputs=[LENGTHS], **OPTIONS)
    assert len(compiled.parts) == 2
    assert_like_eager(model, compiled)
    compiled.get_buffer("0.kept").copy_(model[0].kept)
    assert_like_eager(model, compiled)


def test_a_parameter_that_several_parts_would_write_is_refused():
    def step(self, x):
        return bounded_weight(self, x) if len(x) > 4 else x + self.weight

    with pytest.raises(ValueError, match=r"changes the parameter '0\.weight'"):
        torch_tensorrt.compile(model_of(step), inputs=[LENGTHS], **OPTIONS)


class Tally:
    __slots__ = ("count",)
    calls = 0

    def __init__(self):
        self.count = 0

    def __call__(self):
        self.count += 1
        return self.count


TOTAL, FIRST, FEATURES = 0, None, {}


def in_a_set(self, x):
    self.seen.add(len(self.seen))
    return x + len(self.seen)


def in_an_array(self, x):
    self.array[0] += 1
    return x + float(self.array[0])


def in_a_callable(self, x):
    return x + self.tally()


def in_an_ordered_dict(self, x):
    self.recent[len(self.recent)] = 1
    return x + len(self.recent)


def in_an_iterator(self, x):
    return x + next(self.steps)


def in_a_generator(self, x):
    return x + self.noise.random()


def in_pythons_generator(self, x):
    return x + random.random()


def in_numpys_generator(self, x):
    return x + np.random.rand()


def in_the_mode(self, x):
    self.training = not self.training
    return x * 2 if self.training else x * 3


def count_globally():
    global TOTAL
    TOTAL += 1
    return TOTAL


def in_a_global(self, x):
    return x * (2 if count_globally() < 500 else 3)


def first_in_a_global(self, x):
    global FIRST
    FIRST = x.sum(0) if FIRST is None else FIRST
    return x - FIRST


def in_a_class(self, x):
    Tally.calls += 1
    return x + Tally.calls


def in_a_default(self, x, calls=[]):  # noqa: B006
    calls.append(1)
    return x + len(calls)


def closure():
    last = 0

    @torch.no_grad()
    def in_a_closure(self, x):
        nonlocal last
        last = last + x.sum(0)
        return x + last

    return in_a_closure


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (in_a_set, "self.0.seen"),
        (in_an_array, "self.0.array"),
        (in_a_callable, "self.0.tally.count"),
        (in_an_ordered_dict, "self.0.recent"),
        (in_an_iterator, "self.0.steps"),
        (in_a_generator, "self.0.noise"),
        (in_pythons_generator, "random"),
        (in_numpys_generator, "random"),
        (in_the_mode, "self.0.training"),
        (in_a_global, "TOTAL"),
        (first_in_a_global, "FIRST"),
        (in_a_class, "Tally.calls"),
        (in_a_default, "in_a_default"),
        (closure(), "last"),
    ],
)
def test_state_in_other_places_is_refused(step, name):
    model = model_of(step)
    vars(model[0]).update(seen=set(), array=np.zeros(2), tally=Tally(), recent=OrderedDict())
    vars(model[0]).update(steps=iter(range(10**6)), noise=np.random.default_rng(0))
    before = TOTAL
    with pytest.raises(ValueError, match=rf"earlier calls \(.*{name}"):
        torch_tensorrt.compile(model, inputs=[rand(5, 4).to(DEVICE)], **OPTIONS)
    assert FIRST is None
    assert before + 1 >= TOTAL  # only the export has counted


def test_a_hook_that_only_stores_results_leaves_none_behind(monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "FEATURES", {"earlier": 1})
    model = model_of(cached)
    before = copy.deepcopy(model)
    model[0].register_forward_hook(lambda module, args, output: FEATURES.update(last=output))
    assert_like_eager(before, torch_tensorrt.compile(model, inputs=[LENGTHS], **OPTIONS))
    assert FEATURES == {"earlier": 1}


def exported(model, **options):
    x = rand(5, 4).to(DEVICE)
    length = {0: torch.export.Dim("length", min=1, max=9)}
    return torch.export.export(model, (x,), dynamic_shapes=[length], **options)


def accumulated(self, x):
    self.kept = self.kept + x.sum(0)
    return x + self.kept


def in_place(self, x):
    self.weight.detach().mul_(0.5)
    self.count += 1
    return x * self.weight + self.kept.add_(x.sum(0))


@pytest.mark.parametrize(
    ("step", "strict"),
    [(accumulated, False), (new_data, False), (straight_through, False), (in_place, True)],
)
def test_the_users_own_export_keeps_assignments(step, strict):
    model = model_of(step)
    before = copy.deepcopy(model)
    with torch.no_grad():
        program = exported(model, strict=strict)
    torch.testing.assert_close(model.state_dict(), before.state_dict())
    assert_like_eager(before, torch_tensorrt.dynamo.compile(program, inputs=[LENGTHS], **OPTIONS))


@pytest.mark.parametrize(
    ("step", "strict"), [(running_mean, False), (running_mean, True), (accumulated, True)]
)
def test_the_users_own_export_succeeds_but_is_not_compiled_if_it_drops_state(step, strict):
    program, file = exported(model_of(step), strict=strict), io.BytesIO()
    torch.export.save(program, file)
    for each in (program, program.run_decompositions(), torch.export.load(file)):
        with pytest.raises(ValueError, match=r"earlier calls \(self.0.(last|kept)"):
            torch_tensorrt.dynamo.compile(each, inputs=[LENGTHS], **OPTIONS)
    with pytest.raises(ValueError, match="earlier calls"):
        torch_tensorrt.dynamo.convert_exported_program_to_serialized_trt_engine(
            program, inputs=[LENGTHS], **OPTIONS
        )


def test_a_strict_export_by_torch_tensorrt_is_refused_if_it_drops_state():
    x = rand(5, 4).to(DEVICE)
    with pytest.raises(ValueError, match="pass strict=False"):
        torch_tensorrt.compile(model_of(accumulated), inputs=[x], strict=True, **OPTIONS)
    with pytest.raises(ValueError, match="pass strict=False"):
        torch_tensorrt.MutableTorchTensorRTModule(model_of(accumulated), **OPTIONS)(x)


def written_for_long_inputs(self, x):
    return x + (self.kept.add_(x.sum(0)) if len(x) > 4 else self.kept)


@pytest.mark.parametrize("step", [accumulated, in_place, written_for_long_inputs])
def test_a_layer_that_is_used_twice_has_one_state(step):
    model = model_of(step)
    model.append(model[0])
    compiled = torch_tensorrt.compile(copy.deepcopy(model), inputs=[LENGTHS], **OPTIONS)
    assert_like_eager(model, compiled)
    compiled.get_buffer("0.kept").copy_(model[0].kept)
    if step is not in_place:  # its weight has changed too
        assert_like_eager(model, compiled)


def test_a_failed_export_leaves_no_hook_on_buffers():
    def step(self, x):
        return x if x.sum() > 0 else -x

    with pytest.raises(Exception, match="cannot export this model"):
        torch_tensorrt.compile(model_of(step), inputs=[LENGTHS], **OPTIONS)
    assert not torch.nn.modules.module._global_buffer_registration_hooks


def test_a_model_that_sets_itself_up_compiles_after_one_call():
    def step(self, x):
        if not self.count:
            self.count = 1
            self.weight.detach().div_(x.std())
        return x * self.weight

    model = model_of(step)
    with pytest.raises(ValueError, match="call it once"):
        torch_tensorrt.compile(model, inputs=[LENGTHS], **OPTIONS)
    model(rand(2, 4).to(DEVICE))
    assert_like_eager(model, torch_tensorrt.compile(model, inputs=[LENGTHS], **OPTIONS))


class Features(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.features = nn.Linear(4, 4), []
        self.layer.register_forward_hook(lambda module, args, y: self.features.append(y))

    def forward(self, x):
        self.layer(x)
        features, self.features = self.features, []
        return torch.cat(features, 1)


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_leaves_nothing_in_a_model_that_its_hooks_write_to(strict):
    exported(model := Features().to(DEVICE), strict=strict)
    assert model(rand(2, 4).to(DEVICE)).shape == (2, 4)


def test_a_model_whose_state_settles_is_called_only_a_few_times():
    def count(module, args):
        next(counter)

    model, counter = model_of(cached), itertools.count()
    model.register_forward_pre_hook(count)
    exported(model)
    assert next(counter) <= 7


def test_the_outermost_module_may_assign_a_wider_type():
    def step(self, x):
        self.steps = self.steps + (x > 0).sum()
        return x + self.steps

    model = Stateful(step)
    model.register_buffer("steps", torch.zeros((), dtype=torch.int32))
    before = copy.deepcopy(model.to(DEVICE))
    assert_like_eager(before, exported(model).module())


class Settings(dict):
    __getattr__ = dict.__getitem__


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_takes_what_cannot_be_copied_or_is_scripted(strict):
    model = model_of(lambda self, x: x * self.weight)
    model[0].settings, model[0].spare = Settings(), torch.jit.script(nn.Linear(4, 4))
    x = rand(2, 4).to(DEVICE)
    torch.testing.assert_close(exported(model, strict=strict).module()(x), model(x))

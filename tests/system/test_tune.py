"""With no GPU, nothing can be timed: the search then gets timings that the test dictates."""

import json
import os
import time
import types

import pytest
import torch
from support.harness import (
    DEVICE,
    GPU,
    OPTIONS,
    as_module,
    in_pytorch,
    on_device,
    rand,
    torch_tensorrt,
)
from torch import nn

import trt_patches
from trt_patches.diagnose.samples import Sample
from trt_patches.tuning import choices, measuring, search
from trt_patches.tuning.measuring import CONVOLUTIONS, KINDS, PRODUCTS, Timing


def layers():
    return as_module(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.LayerNorm(16), nn.Linear(16, 4)))


@pytest.fixture
def slow_products(monkeypatch):
    """Products take 100 µs in an engine and 20 in PyTorch, whose launches take `launches[0]`."""
    launches = [200]

    def measure(module, samples):
        is_eager = not hasattr(module, "meta")
        products = 20 if is_eager or module.meta["trt_patches"]["pytorch_nodes"] else 100
        kernels = dict.fromkeys(KINDS, 0) | {PRODUCTS: products}
        return Timing((products + launches[0] * is_eager + 10 * (not is_eager),), (kernels,))

    monkeypatch.setattr(search, "measure", measure)
    if not GPU:
        monkeypatch.setattr(search, "_has_a_gpu", lambda: True)
    return launches


def test_the_options_give_the_faster_module_again(slow_products, capsys):
    model = layers()
    spec = torch_tensorrt.Input(min_shape=(1, 8), opt_shape=(4, 8), max_shape=(9, 8))
    module, report, options = trt_patches.tune(model, [spec], budget=600, **OPTIONS)
    assert report.choice == "products in PyTorch"
    assert report.verification
    assert not report.eager_wins
    assert "trying products in PyTorch" in capsys.readouterr().err
    assert ["products", "20", "100", "20"] in [line.split() for line in str(report).splitlines()]
    again = torch_tensorrt.compile(model, inputs=[spec], **json.loads(json.dumps(options)))
    records = [each.meta["trt_patches"]["pytorch_nodes"] for each in (module, again)]
    assert len(records[0]) == len(records[1]) == 2
    x = torch.randn(7, 8, device=DEVICE)
    torch.testing.assert_close(again(x), model(x), atol=1e-2, rtol=0)


def test_a_spent_budget_keeps_the_plain_module_and_eager_may_win(slow_products):
    slow_products[0] = 0
    _, report, options = trt_patches.tune(layers(), on_device([rand(4, 8)]), budget=1e-3, **OPTIONS)
    assert options == OPTIONS
    assert "the budget would not last" in str(report)
    assert "Eager PyTorch is faster" in str(report)


def test_a_faster_module_that_is_wrong_is_not_kept(slow_products, monkeypatch):
    def verify(model, module, samples):
        is_placed = module.meta["trt_patches"]["pytorch_nodes"]
        return trt_patches.verify(
            model, (lambda x: module(x) + 1) if is_placed else module, samples
        )

    monkeypatch.setattr(search, "verify", verify)
    _, report, _ = trt_patches.tune(layers(), on_device([rand(4, 8)]), budget=600, **OPTIONS)
    assert report.choice is None
    assert "but it is wrong" in report.trials[0][1]


@pytest.mark.parametrize(
    ("args", "budget", "message"),
    [
        ((torch.sin, [1]), None, "takes a module"),
        ((nn.ReLU(),), None, "needs the model's inputs"),
        ((nn.ReLU(), [1]), "60", "positive number of seconds"),
    ],
)
def test_bad_arguments(args, budget, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trt_patches.tune(*args, budget=budget)


@pytest.mark.parametrize(
    ("kernel", "kind"),
    [
        ("_gemm_mha_v2_0xccfd", "attention"),
        ("cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16", "attention"),
        ("sm90_xmma_fprop_implicit_gemm_f16f16_f16f32_f32_nhwckrsc_nhwc", "convolutions"),
        ("nvjet_sm90_hsh_64x8_64x16_2x4_h_bz_bias_TNT", "products"),
        ("__myl_AddReshTranReshMove_0x12ad", "all else"),
    ],
)
def test_kernels_are_sorted_by_their_names(kernel, kind):
    assert measuring.kind_of(kernel) == kind


@pytest.mark.gpu
def test_with_real_timings():
    model, inputs = layers(), on_device([rand(4, 8)])
    module, report, _ = trt_patches.tune(model, inputs, **OPTIONS)
    torch.testing.assert_close(module(*inputs), model(*inputs), atol=1e-2, rtol=0)
    assert report.eager.kernels[0][PRODUCTS] > 0
    assert report.tuned.relative_to(report.plain) <= 1


def test_each_timed_call_starts_from_the_same_state(monkeypatch):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("position", torch.zeros((), dtype=torch.int64))

        def forward(self, x):
            seen.append((int(self.position), float(x)))
            self.position += 1
            return x.add_(1)

    if not GPU:
        monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
        monkeypatch.setattr(measuring, "profile", lambda activities: torch.profiler.profile())
    seen = []
    measuring.measure(as_module(Counting()), [Sample(on_device([torch.zeros(())]), {})])
    assert set(seen) == {(0, 0.0)}


def test_the_timed_sizes_get_static_engines_if_those_are_faster(slow_products, monkeypatch):
    def measure(module, samples):
        wall = 50 if hasattr(module, "parts") else 100
        return Timing((wall,) * len(samples), (dict.fromkeys(KINDS, 0),) * len(samples))

    monkeypatch.setattr(search, "measure", measure)
    spec = torch_tensorrt.Input(min_shape=(1, 8), opt_shape=(4, 8), max_shape=(9, 8))
    samples = [on_device([rand(n, 8)]) for n in (1, 9)]
    module, report, options = trt_patches.tune(
        layers(), [spec], samples=samples, budget=600, **OPTIONS
    )
    assert report.choice == "static engines for these sizes"
    assert options["static_shapes"] == [[[1, 8]], [[9, 8]]]
    assert len(module.parts) == 3


@pytest.mark.parametrize(
    ("products", "budget", "tried"),
    [
        (50, 4, ["products in PyTorch", "max_aux_streams=4"]),
        (15, None, ["static engines for these sizes", "products in PyTorch"]),
    ],
)
def test_the_most_promising_change_gets_the_budget(
    products, budget, tried, slow_products, monkeypatch
):
    """Each build takes a second, and so a trial with two static engines takes three."""

    def measure(module, samples):
        is_eager = not hasattr(module, "meta")
        now[0] += len(getattr(module, "parts", [module])) * (not is_eager)
        kernels = dict.fromkeys(KINDS, 0) | {PRODUCTS: 10 if is_eager else products}
        return Timing((100,) * len(samples), (kernels,) * len(samples))

    now = [0]
    monkeypatch.setattr(search, "measure", measure)
    monkeypatch.setattr(search, "time", types.SimpleNamespace(monotonic=lambda: now[0]))
    spec = torch_tensorrt.Input(min_shape=(1, 8), opt_shape=(4, 8), max_shape=(9, 8))
    samples = [on_device([rand(n, 8)]) for n in (1, 9)]
    _, report, _ = trt_patches.tune(layers(), [spec], samples=samples, budget=budget, **OPTIONS)
    assert [label for label, outcome in report.trials if "not tried" not in outcome] == tried


@pytest.mark.parametrize("own", [None, "0"])
def test_the_profiler_detaches_unless_the_user_says_otherwise(own, monkeypatch):
    def profile(activities):
        seen.append(os.environ.get("TEARDOWN_CUPTI"))
        return torch.profiler.profile()

    monkeypatch.setattr(os, "environ", {"TEARDOWN_CUPTI": own} if own else {})
    monkeypatch.setattr(measuring, "profile", profile)
    if not GPU:
        monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    seen = []
    measuring.measure(as_module(nn.ReLU()), [Sample(on_device([rand(2)]), {})])
    assert seen == [own or "1"] * 2
    assert os.environ.get("TEARDOWN_CUPTI") == own


def test_one_size_that_would_gain_much_puts_layers_in_pytorch_first():
    def timing(*convolutions):
        kernels = [dict.fromkeys(KINDS, 0) | {CONVOLUTIONS: took} for took in convolutions]
        return Timing((100,) * len(kernels), tuple(kernels))

    assert choices.favours_pytorch(timing(20, 45), timing(30, 25))
    assert not choices.favours_pytorch(timing(20, 35), timing(30, 25))


def test_a_kernel_that_another_process_held_up_counts_with_its_own_time():
    profiles = [
        [("gemm", 2030), ("gemm", 50), ("general_conv", 90)],
        [("gemm", 30), ("gemm", 2050), ("special_conv", 21)],
        [("gemm", 2031), ("gemm", 52), ("special_conv", 20)],
    ]
    assert measuring.by_kind(profiles) == dict.fromkeys(KINDS, 0) | {PRODUCTS: 80, CONVOLUTIONS: 20}


@pytest.mark.parametrize("empty", [0, 1])
def test_a_profile_that_recorded_nothing_does_not_count(empty):
    profiles = [[("gemm", 30)]]
    profiles.insert(empty, [])
    assert measuring.by_kind(profiles)[PRODUCTS] == 30


@pytest.mark.gpu
def test_kernels_are_found_after_a_profile_of_the_users_own():
    model, inputs = as_module(layers()), on_device([rand(4, 8)])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]):
        model(*inputs)
    assert measuring.measure(model, [Sample(inputs, {})]).kernels[0][PRODUCTS] > 0


@pytest.mark.parametrize(("products", "is_static"), [(50, False), (20, True)])
def test_a_size_that_would_lose_keeps_its_layers_in_a_static_engine(
    products, is_static, slow_products, monkeypatch
):
    """PyTorch's products are slower than the engine's for one row, and faster for nine."""

    def measure(module, samples):
        if not hasattr(module, "meta"):
            return Timing((500, 500), tuple(nothing | {PRODUCTS: took} for took in (12, 10)))
        wall = 100
        if hasattr(module, "parts"):
            wall -= 10 * (len(module.parts) == 3 and is_static) + 20 * (in_pytorch(module)[0] > 1)
        return Timing((wall, wall), tuple(nothing | {PRODUCTS: took} for took in (10, products)))

    nothing = dict.fromkeys(KINDS, 0)
    monkeypatch.setattr(search, "measure", measure)
    model, own = layers(), {"torch_executed_ops": ["torch.ops.aten.tanh.default"]}
    spec = torch_tensorrt.Input(min_shape=(1, 8), opt_shape=(4, 8), max_shape=(9, 8))
    samples = [on_device([rand(n, 8)]) for n in (1, 9)]
    module, report, options = trt_patches.tune(
        model, [spec], samples=samples, budget=600, **own, **OPTIONS
    )
    assert report.choice.endswith("products in PyTorch except at [[1, 8]]")
    assert options["static_shapes"] == [{"shapes": [[1, 8]]} | own, *[[[9, 8]]] * is_static]
    assert not any("failed" in outcome for _, outcome in report.trials)
    again = torch_tensorrt.compile(model, inputs=[spec], **json.loads(json.dumps(options)))
    assert in_pytorch(module) == in_pytorch(again) == [3, 1, *[3] * is_static]
    for length in (1, 4, 9):
        x = torch.randn(length, 8, device=DEVICE)
        torch.testing.assert_close(again(x), model(x), atol=1e-2, rtol=0)


@pytest.mark.gpu
def test_launches_are_as_fast_as_before_and_the_user_can_still_profile():
    def launch_time():
        torch.cuda.synchronize()
        start = time.perf_counter()
        graph.replay()
        return time.perf_counter() - start

    [x] = on_device([rand(8)])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(200):
            x.add_(1)
    measuring.measure(as_module(nn.ReLU()), [Sample([x], {})])
    after_tuning = min(launch_time() for _ in range(50))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        launch_time()
    assert sum(event.device_type.name == "CUDA" for event in profile.events()) == 200
    assert 2 * after_tuning < min(launch_time() for _ in range(50))


@pytest.fixture
def tuned_for_rows(slow_products, monkeypatch):
    """Products in PyTorch would gain except at one row, and save the given time in all."""

    def tuned(model, rows, saved=20, saved_if_static=0, call=lambda x: [x], specs=None):
        def measure(module, samples):
            parts, is_eager = getattr(module, "parts", [module]), not hasattr(module, "meta")
            products = [10 if is_eager or n == 1 else 20 for n in rows]
            wall = 500 if is_eager else 100 - saved_if_static * (len(parts) > 2)
            wall -= saved * bool(not is_eager and parts[0].meta["trt_patches"]["pytorch_nodes"])
            kernels = (dict.fromkeys(KINDS, 0) | {PRODUCTS: took} for took in products)
            return Timing((wall,) * len(rows), tuple(kernels))

        monkeypatch.setattr(search, "measure", measure)
        spec = torch_tensorrt.Input(min_shape=(1, 8), opt_shape=(4, 8), max_shape=(9, 8))
        samples = [(tuple(call(rand(n, 8).to(DEVICE))), {}) for n in rows]
        settings = {"optimization_level": 3, "max_aux_streams": 0, **OPTIONS}
        inputs = specs(spec) if specs else [spec]
        return trt_patches.tune(as_module(model), inputs, samples=samples, budget=600, **settings)

    return tuned


def test_a_model_that_cannot_have_static_engines_still_gets_layers_in_pytorch(tuned_for_rows):
    class Counting(nn.Linear):
        def forward(self, x):
            self.bias.add_(1)
            return super().forward(x).tanh()

    report = tuned_for_rows(Counting(8, 4).requires_grad_(False), [1, 9]).report
    assert report.choice == "products in PyTorch"


def test_a_small_gain_is_not_worth_another_copy_of_the_weights(tuned_for_rows):
    assert tuned_for_rows(layers(), [1, 9], saved=3).report.choice is None


def test_a_size_that_would_lose_is_listed_before_the_others(tuned_for_rows):
    options = tuned_for_rows(layers(), [9, 8, 7, 6, 1], saved_if_static=10).options
    spared = {"shapes": [[1, 8]], "torch_executed_ops": []}
    assert options["static_shapes"] == [spared, [[9, 8]], [[8, 8]], [[7, 8]]]


def test_shapes_are_listed_in_the_order_of_the_declared_dict(tuned_for_rows):
    class Shifting(nn.Linear):
        def forward(self, given):
            return super().forward(given["x"]).tanh() + given["shift"]

    options = tuned_for_rows(
        Shifting(8, 4),
        [1, 9],
        call=lambda x: [{"shift": x[0, :4].clone(), "x": x}],
        specs=lambda spec: [{"x": spec, "shift": torch_tensorrt.Input((4,))}],
    ).options
    assert options["static_shapes"][0]["shapes"] == [[1, 8], [4]]

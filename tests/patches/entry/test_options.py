"""Each row of the table on each entry point, as far as the settings that lowering gets."""

import collections
import copy
import logging
import warnings

import numpy as np
import pytest
import torch
from support.harness import (
    DEVICE,
    FRONTENDS,
    GPU,
    OPTIONS,
    check,
    compile_model,
    export,
    rand,
    seen,
    torch_tensorrt,
    upstream,
)

import trt_patches
from trt_patches import PatchWarning
from trt_patches.patches.entry.options.table import TABLE
from trt_patches.patching.edits import Edits
from trt_patches.upstream import entries
from trt_patches.upstream.compiled import half_type

aten = torch.ops.aten
X = rand(4, 4).to(DEVICE)


class Model(torch.nn.Module):
    def forward(self, x):
        return x @ x


PROGRAM = export(Model(), (X,))


def _inputs(options):
    return options if "input_signature" in options else {"inputs": [X], **options}


def _torch_compile(options):
    torch._dynamo.reset()
    torch.compile(Model(), backend="torch_tensorrt", options=options)(X)


dynamo = torch_tensorrt.dynamo
ENTRIES = {
    "compile": lambda o: torch_tensorrt.compile(Model(), **_inputs(o)),
    "dynamo.compile": lambda o: dynamo.compile(PROGRAM, **_inputs(o)),
    "serialized": lambda o: dynamo.convert_exported_program_to_serialized_trt_engine(
        PROGRAM, **_inputs(o)
    ),
    "convert_method": lambda o: torch_tensorrt.convert_method_to_trt_engine(Model(), **_inputs(o)),
    "dynamo.cross": lambda o: dynamo.cross_compile_for_windows(PROGRAM, **_inputs(o)),
    "cross": lambda o: torch_tensorrt.cross_compile_for_windows(Model(), "unused", **_inputs(o)),
    "mutable": lambda o: torch_tensorrt.MutableTorchTensorRTModule(Model(), **o)(X),
    "torch.compile": _torch_compile,
    "ir=torch_compile": lambda o: (
        torch._dynamo.reset(),
        torch_tensorrt.compile(Model(), ir="torch_compile", **o)(X),
    ),
}


class Lowering(BaseException):
    """Ends a compile once its settings are final."""


def settings_of(entry, **options):
    reached = {}

    def note(inner, /, *args, **kwargs):
        reached.update(kwargs)
        return inner(*args, **kwargs)

    def note_backend(inner, kwargs):
        reached.update(kwargs.get("options", kwargs))
        return inner(kwargs)

    def stop(inner, gm, settings):
        settings.reached_upstream = reached
        given = reached.get("arg_inputs") or reached.get("inputs")
        settings.inputs_given = bool(given) or entry in ("torch.compile", "ir=torch_compile")
        settings.logs_debug = logging.getLogger("torch_tensorrt").isEnabledFor(logging.DEBUG)
        raise Lowering(settings)

    before = copy.copy(options)
    logger = logging.getLogger("torch_tensorrt")
    with Edits(rank=1) as edits, pytest.raises(Lowering) as caught:  # noqa: PT012
        edits.callback(logger.setLevel, logger.level)
        edits.intercept(upstream.hook("post_lowering"), stop)
        edits.intercept(upstream.hook("backend_options"), note_backend)
        for name in entries.FUNCTIONS:
            edits.intercept(upstream.hook(name), note)
        features = upstream.hook("features")
        edits.set(
            torch_tensorrt._features,
            "ENABLED_FEATURES",
            features._replace(windows_cross_compile=True),
        )
        ENTRIES[entry](options)
    assert options == before
    return caught.value.args[0]


def executes_in_pytorch(settings, op):
    return op in settings.torch_executed_ops or f"torch.ops.{op}" in settings.torch_executed_ops


ROWS = {
    "truncate_long_and_double": (True, lambda s: s.truncate_double is True),
    "enabled_precisions": ({torch.float, torch.half}, lambda s: half_type(s) == torch.float16),
    "precision": ("bf16", lambda s: half_type(s) == torch.bfloat16),
    "use_explicit_typing": (
        False,
        lambda s: s.reached_upstream.get("use_explicit_typing") is not False,
    ),
    "make_refittable": (True, lambda s: s.immutable_weights is False),
    "refit": (True, lambda s: s.immutable_weights is False),
    "debug": (True, lambda s: s.logs_debug),
    "use_python_runtime": (
        True,
        lambda s: bool(s.reached_upstream.get("use_python_runtime")) != upstream.at_least("2.13"),
    ),
    "input_signature": (
        (X,),
        lambda s: s.reached_upstream.get("input_signature") is None and s.inputs_given,
    ),
    "torch_executed_ops": (
        ["aten::index_put_"],
        lambda s: executes_in_pytorch(s, aten.index_put.default),
    ),
}


def test_every_row_is_tested():
    assert list(ROWS) == [row.name for row in TABLE]


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("option", ROWS)
@pytest.mark.sample(20)
def test_row_on_entry_point(option, entry):
    value, holds = ROWS[option]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert holds(settings_of(entry, **{option: value}))
    ours = [w for w in caught if w.category is PatchWarning]
    still_an_option = option == "use_python_runtime" and not upstream.at_least("2.13")
    assert [(w.filename, option in str(w.message)) for w in ours] == [(__file__, True)] * (
        not still_an_option
    )


@pytest.mark.parametrize(
    "value",
    [
        torch.half,
        [torch.float16],
        ("fp32", "FP16"),
        "half",
        "float32, float16",
        {torch_tensorrt.dtype.f16},
        np.float16,
        "torch.float16",
    ],
    ids=str,
)
def test_precisions_as_people_write_them(value):
    with pytest.warns(
        PatchWarning, match="enable_autocast=True, autocast_low_precision_type=torch.float16"
    ):
        assert half_type(settings_of("dynamo.compile", enabled_precisions=value)) == torch.float16


@pytest.mark.parametrize(
    "value",
    ["aten::layer_norm", aten.native_layer_norm, {"aten.native_layer_norm.default"}],
    ids=str,
)
def test_executed_ops_as_people_write_them(value):
    with pytest.warns(PatchWarning, match="torch.ops.aten.native_layer_norm.default"):
        check(
            torch.nn.LayerNorm(4), [(X,)], pytorch=["native_layer_norm"], torch_executed_ops=value
        )


def test_modern_options_do_not_warn():
    settings = settings_of(
        "compile", truncate_double=True, torch_executed_ops={aten.mm.default}, strict=False
    )
    assert executes_in_pytorch(settings, aten.mm.default)


def test_quantized_precisions_say_what_to_do():
    with pytest.warns(PatchWarning, match="int8 .* ModelOpt"):
        settings_of("dynamo.compile", enabled_precisions={torch.int8})


@pytest.mark.parametrize(
    "options",
    [
        {"truncate_long_and_double": True, "truncate_double": False},
        {"make_refittable": True, "immutable_weights": True},
        {"make_refittable": True, "refit": False},
        {"enabled_precisions": {torch.half}, "enable_autocast": False},
        {"enabled_precisions": {torch.half}, "autocast_low_precision_type": torch.bfloat16},
        {"precision": "bf16", "enabled_precisions": {torch.half}},
        {"input_signature": (X,), "inputs": [X]},
    ],
    ids="+".join,
)
def test_conflicts_name_both(options):
    with pytest.raises(ValueError, match="conflicts") as caught:
        settings_of("compile", **options)
    assert all(name in str(caught.value) for name in options)


@pytest.mark.parametrize("options", [{"enabled_precisions": {"fp17"}}, {"refit": "maybe"}], ids=str)
def test_bad_values_are_named(options):
    with pytest.raises(ValueError, match=r"fp17|maybe"):
        settings_of("compile", **options)


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_misspelt_option(entry, monkeypatch):
    with pytest.warns(PatchWarning, match="min_blocksize .* nearest is min_block_size"):
        settings_of(entry, min_blocksize=1)
    monkeypatch.setenv("TRT_PATCHES_STRICT", "1")
    with pytest.raises(Exception, match="nearest is min_block_size"):
        settings_of(entry, min_blocksize=1)


def test_an_option_that_the_entry_point_ignores():
    with pytest.warns(PatchWarning, match="cpu_memory_budget is ignored by this entry point"):
        settings_of("serialized", cpu_memory_budget=2**30)


def test_a_reference_taken_before_patching_is_covered():
    with trt_patches.disabled():
        from torch_tensorrt import compile as early
    with pytest.warns(PatchWarning):
        early(Model(), inputs=[X], enabled_precisions={torch.half}, **OPTIONS)
    assert half_type(seen.settings[0]) == torch.float16


def test_input_signature_keeps_its_nesting():
    class Nested(torch.nn.Module):
        def forward(self, pair, z):
            return pair[0] - pair[1] * z

    spec = torch_tensorrt.Input((4, 4)) if GPU else X
    with pytest.warns(PatchWarning):
        compiled = torch_tensorrt.compile(Nested(), input_signature=((spec, spec), spec), **OPTIONS)
    torch.testing.assert_close(compiled((X, X + 1), X), X - (X + 1) * X)


@pytest.mark.parametrize("entry", ["dynamo.compile", "torch.compile"])
@pytest.mark.parametrize("option", ROWS)
def test_no_row_holds_by_itself(option, entry):
    value, holds = ROWS[option]
    kept_by_stock = {
        "use_python_runtime": not upstream.at_least("2.13"),
        "truncate_long_and_double": True,
        "debug": entry == "torch.compile",
    }
    trt_patches.apply(skip="options")
    try:
        held = holds(settings_of(entry, **{option: value}))
    except (AssertionError, ValueError):
        held = False
    assert bool(held) == kept_by_stock.get(option, False)


def test_refit_false_makes_the_mutable_module_immutable():
    with pytest.warns(PatchWarning):
        assert settings_of("mutable", refit=False).immutable_weights
    assert not settings_of("mutable").immutable_weights


def test_int8_beside_fp16_under_torch_compile():
    with pytest.warns(PatchWarning, match="int8 .* ModelOpt"):
        settings = settings_of("torch.compile", enabled_precisions={torch.int8, torch.half})
    assert half_type(settings) == torch.float16


@pytest.mark.parametrize("frontend", FRONTENDS)
@pytest.mark.parametrize(
    ("option", "said"),
    [
        ({"workspace_size": 4e9}, "workspace_size must be an int.*4000000000"),
        ({"workspace_size": -1}, "workspace_size must be from 0"),
        ({"optimization_level": 9}, "optimization_level must be from 0 to 5"),
        ({"max_aux_streams": "2"}, "max_aux_streams must be an int"),
        ({"disable_tf32": "false"}, "disable_tf32 must be True or False"),
    ],
)
def test_a_bad_value_is_refused_by_its_name(frontend, option, said):
    options = option | {"pass_through_build_failures": False}
    with pytest.raises(Exception, match=said):
        compile_model(torch.relu, (X,), frontend=frontend, **options)(X)
    assert not seen.layers


def test_an_example_may_be_a_strided_view():
    x = rand(4, 8).to(DEVICE)[:, ::2]
    compiled = torch_tensorrt.compile(torch.nn.Tanh(), inputs=[x], **OPTIONS)
    torch.testing.assert_close(compiled(x), x.tanh())


def test_examples_with_none_a_string_and_a_named_tuple():
    class Model(torch.nn.Module):
        def forward(self, pair, mask, mode="sum", bias=1):
            assert (mask, mode, bias) == (None, "product", None)
            return pair.left * pair.right

    pair = collections.namedtuple("Pair", "left right")(*rand(2, 3).to(DEVICE))
    named = {"mode": "product", "bias": None}
    compiled = torch_tensorrt.compile(
        Model(), arg_inputs=[pair, None], kwarg_inputs=named, **OPTIONS
    )
    assert torch.equal(compiled(pair, None, **named), pair.left * pair.right)


def test_an_ordered_dict_as_the_example_for_a_plain_one():
    class Model(torch.nn.Module):
        def forward(self, batch):
            return batch["x"] * 2

    x = rand(3).to(DEVICE)
    compiled = torch_tensorrt.compile(Model(), inputs=[collections.OrderedDict(x=x)], **OPTIONS)
    for kind in (dict, collections.OrderedDict):
        assert torch.equal(compiled(kind(x=x)), x * 2)

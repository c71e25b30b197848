"""What the driver does when a rewrite has a bug."""

import pytest
import torch
from support.harness import check, compile_model, dim, rand, seen

import trt_patches
from trt_patches.fx.emit import emit
from trt_patches.patching.edits import Edits
from trt_patches.pipeline import Match, Pass, Purpose, Rule, calls_of, rewrite, route

pytestmark = pytest.mark.once
aten = torch.ops.aten
SINES = calls_of({aten.sin})
SAMPLES = [(rand(3, 4),)]


def model(x):
    return (x + 1).sin() * 2


@pytest.fixture
def add():
    with Edits(-1, "planted") as edits:
        yield lambda step: rewrite(edits, route.SPEED_UP, step)


def operand(node):
    return Match(node.args[0])


def fails(*args):
    raise KeyError("planted")


def breaks_halfway(gm):
    [node] = SINES(gm.graph)
    with gm.graph.inserting_before(node):
        node.replace_all_uses_with(
            emit(node, aten.cos.default, emit(node, aten.neg.default, *node.args))
        )
    node.target = aten.tan.default
    fails()


def narrows_the_output(gm):
    output = gm.graph.output_node()
    [result] = output.all_input_nodes
    with gm.graph.inserting_before(output):
        output.replace_input_with(result, emit(result, aten.select.int, result, 0, 0))
    return True


def test_a_replacement_is_traced_in_over_dynamic_sizes(add):
    def by_halves(x):
        flat = (x / 2).transpose(0, 1).reshape(x.numel())
        return (2 * flat.sin() * flat.cos()).reshape(4, x.shape[0]).transpose(0, 1)

    add(Rule(SINES, operand, by_halves, Purpose.SPEED))
    compiled = check(model, [*SAMPLES, (rand(7, 4),)], [{0: dim()}], atol=1e-5)
    assert "planted" in compiled.meta["trt_patches"]["changed_by"]
    assert len(seen.of_kind("UNARY")) == 2


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (Rule(fails, operand, torch.sin, Purpose.SPEED), "KeyError"),
        (Rule(SINES, operand, fails, Purpose.SPEED), "at sin = aten.sin.*KeyError"),
        (Rule(SINES, operand, lambda x: x[:1], Purpose.SPEED), r"float32\[1, 4\]. in place of"),
        (Rule(SINES, operand, lambda x: x.half(), Purpose.SPEED), "float16"),
        (Pass(breaks_halfway, Purpose.SPEED), "KeyError"),
        (Pass(narrows_the_output, Purpose.SPEED), "in place of"),
    ],
)
def test_after_a_rewrite_for_speed_fails_the_graph_is_as_it_was(add, step, cause):
    add(step)
    with pytest.warns(trt_patches.PatchWarning, match=f"a bug in the planted patch.*{cause}"):
        compiled = check(model, SAMPLES)
    assert "planted" not in compiled.meta["trt_patches"]["changed_by"]


@pytest.mark.parametrize(
    "step",
    [
        Rule(SINES, fails, torch.sin, Purpose.GUARD),
        Pass(breaks_halfway, Purpose.GUARD, lambda node: node.target is aten.sin.default),
    ],
)
def test_after_a_guard_fails_its_nodes_run_in_pytorch(add, step):
    add(step)
    with pytest.warns(trt_patches.PatchWarning, match="those nodes run in PyTorch"):
        compiled = check(model, SAMPLES, pytorch=["sin"])
    [(_, reason)] = compiled.meta["trt_patches"]["pytorch_nodes"]
    assert "the planted patch failed" in reason


def test_strict_mode_raises(add, monkeypatch):
    add(Rule(SINES, operand, fails, Purpose.SPEED))
    monkeypatch.setenv("TRT_PATCHES_STRICT", "1")
    with pytest.raises(trt_patches.PatchError, match="a bug in the planted patch"):
        compile_model(model, SAMPLES[0])

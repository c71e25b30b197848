"""Generated programs: each operator, and short chains, at several sizes of one dynamic engine.

A program starts from a tensor whose axes may be dynamic. Each step is drawn for the shape that the
steps before it give, as a function of the running value and of the sizes of the input.
"""

import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, Phase, assume, given, seed, settings
from hypothesis import strategies as st
from hypothesis.errors import UnsatisfiedAssumption
from support.harness import DEVICE, as_module, assigned, check, export, on_device, seen
from torch.export import Dim

from trt_patches.errors import one_line
from trt_patches.fx.nodes import bounds, brief
from trt_patches.patches.lowering import size_ranges

DTYPES = [torch.float32, torch.int64, torch.float16, torch.bfloat16, torch.int32, torch.bool]
SMALL = st.integers(-7, 7)


def axis_of(x):
    return st.integers(-x.dim(), x.dim() - 1)


def bound(draw):
    """None, a number, or one that depends on a size of the input."""
    offset, sign = draw(SMALL), draw(st.sampled_from([None, 0, 0, 1, -1]))
    return "None" if sign is None else f"{sign} * n + {offset}" if sign else str(offset)


def window(draw, x):
    gap = ":, " * draw(st.integers(0, x.dim() - 1))
    return f"{gap}{bound(draw)}:{bound(draw)}:{draw(st.integers(1, 3))}"


def slice_(draw, x):
    return f"x[{window(draw, x)}]"


def assign(draw, x):
    key = window(draw, x) if draw(st.booleans()) else f"..., {draw(st.integers(-2, 1))}"
    value = draw(st.sampled_from(["1", f"x.flip(0)[{key}]"]))
    return f"assigned(x, K[{key}], {value})"


def cumsum(draw, x):
    dtype = draw(st.sampled_from([None, None, *DTYPES[:-1]]))
    return f"x.cumsum({draw(st.integers(-x.dim(), max(x.dim() - 1, 0)))}, dtype={dtype})"


def expand(draw, x):
    size = draw(st.sampled_from(["0", "1", "3", "n"]))
    if draw(st.booleans()):
        return f"x.expand({size}, *[-1] * x.dim())"
    return f"x[..., :1].expand(*x.shape[:-1], {size})"


def repeat(draw, x):
    counts = draw(
        st.lists(st.sampled_from(["1", "1", "2", "0", "n"]), min_size=x.dim(), max_size=x.dim() + 1)
    )
    return f"x.repeat([{', '.join(counts)}])"


def arange(draw, x):
    step = draw(st.sampled_from([1, 2, 5, -1, -3, 0.5, -0.25, 1.5]))
    ends = [
        draw(st.sampled_from(["-3", "0", "1 - n"])),
        draw(st.sampled_from(["n", "2 * n + 1", "9"])),
    ]
    dtype = draw(
        st.sampled_from(
            [None, *(d for d in DTYPES[:-1] if d.is_floating_point or step == int(step))]
        )
    )
    first, last = ends if step > 0 else ends[::-1]
    return f"torch.arange({first}, {last}, {step}, dtype={dtype}, device=DEVICE)"


def gather(draw, x):
    axis = draw(axis_of(x))
    return f"x.gather({axis}, (x > 0).long() * (x.shape[{axis}] - 1))"


def index_put(draw, x):
    axes = draw(st.sets(st.integers(0, x.dim() - 1), min_size=1))
    accumulate = draw(st.booleans())
    choices = ["[0, -1]", "[[-1], [0]]", "[-1]", "0", *["[0, -1, 0]"] * accumulate]
    indices = [
        f"index({draw(st.sampled_from(choices))})" if i in axes else "None"
        for i in range(max(axes) + 1)
    ]
    key = f"[{', '.join(indices)}]"
    value = draw(st.sampled_from([f"aten.index(x.flip(0), {key})", "x.new_ones(())"]))
    return f"aten.index_put(x, {key}, {value}, {accumulate})"


def masked(draw, x):
    first = draw(st.integers(0, x.dim() - 1))
    behind = draw(st.integers(0, x.dim() - 1 - first))
    mask = f"x[{'0, ' * first}...{', 0' * behind}] > {draw(st.sampled_from([0, 0, -99, 99]))}"
    if draw(st.booleans()):
        return f"x.masked_scatter(x[{'0, ' * first}...] > 0, x.flip(0))"
    return f"aten.index_put(x, [None] * {first} + [{mask}], x.new_ones(()), {draw(st.booleans())})"


def norm(draw, x):
    count = draw(st.integers(1, x.dim()))
    weight = draw(st.sampled_from(["None", f"x[{'0, ' * (x.dim() - count)}...]"]))
    kind = draw(st.sampled_from(["layer_norm", "rms_norm"]))
    return f"F.{kind}(x, x.shape[-{count}:], {weight}, eps=0.1)"


class Keys:
    def __getitem__(self, key):
        return key


SCOPE = {
    "torch": torch,
    "F": F,
    "aten": torch.ops.aten,
    "DEVICE": DEVICE,
    "K": Keys(),
    "assigned": assigned,
}
SCOPE["index"] = lambda values: torch.tensor(values, device=DEVICE)
EXACT_STEPS = [slice_, assign, cumsum, expand, repeat, arange, gather, index_put, masked]


def run(steps, x):
    n = x.shape[0] if x.dim() else 2
    for step in steps:
        x = eval(step, SCOPE, {"x": x, "n": n})
    return x


def works(steps, x):
    """On the CPU, where a bad index is only an exception."""
    SCOPE["DEVICE"], SCOPE["index"] = "cpu", torch.tensor
    try:
        return run(steps, x)
    except (IndexError, RuntimeError, ValueError):
        return None
    finally:
        SCOPE["DEVICE"], SCOPE["index"] = DEVICE, lambda values: torch.tensor(values, device=DEVICE)


def accepts(program, spans, x):
    for n, (low, high) in zip(x.shape, spans, strict=True):
        least = 1 if low == 2 < high else low  # 2 stands for 1 too, unless export fixed the size
        if not least <= n <= high:
            return False
    try:
        program(x.to(DEVICE))
    except (AssertionError, RuntimeError):
        return False
    return True


def example(draw, kinds):
    scalar_too = kinds == [cumsum]
    shape = draw(
        st.lists(st.sampled_from([4, 5, 8, 3, 2, 1, 0, 9]), min_size=not scalar_too, max_size=4)
    )
    varies = [size > 1 and draw(st.booleans()) for size in shape]
    dtype = draw(st.sampled_from([d for d in DTYPES if d.is_floating_point or norm not in kinds]))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    shapes = [
        shape,
        *(
            [max(1, n + change) if v else n for n, v in zip(shape, varies, strict=True)]
            for change in (1, 6, -1, -9)
        ),
    ]
    # Small whole numbers add up exactly in any order, so a chain cannot amplify a rounding.
    inputs = [
        torch.randint(-2, 3, s, generator=generator).to(dtype)
        for s in shapes[: 5 if any(varies) else 1]
    ]
    steps, x = [], inputs[0]
    for kind in kinds:
        assume(0 < x.dim() < 6 or scalar_too)
        steps.append(kind(draw, x))
        x = works(steps, inputs[0])
        assume(x is not None and x.numel() < 20_000)
    return steps, inputs, [{i: Dim.AUTO(max=16) for i, v in enumerate(varies) if v}]


def hold(steps, inputs, dynamic):
    def model(x):
        return run(steps, x), x.float() + 1

    try:
        exported = export(as_module(model), on_device(inputs[:1]), dynamic)
        program = exported.module()
        if "assigned" in str(steps):  # PyTorch takes a written slice that is empty to stay so
            size_ranges._compile(exported.run_decompositions, None)
    except Exception:
        assume(False)  # PyTorch's own limit
    spans = list(map(bounds, exported.graph.find_nodes(op="placeholder")[-1].meta["val"].shape))
    samples = [(x,) for x in inputs if works(steps, x) is not None and accepts(program, spans, x)]
    check(model, samples, dynamic, pytorch=None)
    assert seen.layers


@pytest.mark.once
@pytest.mark.timeout(7200)
@pytest.mark.parametrize(
    "kind", [*EXACT_STEPS, norm, *range(6)], ids=lambda k: getattr(k, "__name__", f"chain{k}")
)
def test_programs(kind, request):
    count, failures = request.config.getoption("--examples"), []
    chains = st.lists(st.sampled_from(EXACT_STEPS), min_size=2, max_size=4)

    @seed(f"{request.node.name} {count}")
    @settings(
        max_examples=count,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    @given(st.data())
    def holds(data):
        steps, inputs, dynamic = example(data.draw, [kind] if callable(kind) else data.draw(chains))
        try:
            hold(steps, inputs, dynamic)
        except UnsatisfiedAssumption:
            raise
        except Exception as error:  # a long run should report every kind of fault
            case = f"{steps} on {brief(inputs[0])}, dynamic {list(dynamic[0])}"
            failures.append(f"{case}: {one_line(error)}")
            print(failures[-1], file=sys.stderr, flush=True)

    holds()
    assert not failures, "\n".join(failures)

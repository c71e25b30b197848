"""Grows a program a line at a time. A line stays if its values are moderate at all three sizes."""

import collections
import contextlib
import random
import re
import types

import torch

from .forms import ACTIVATIONS, DRAWS, WIDTHS

ONE = (1, 1, 1)  # an axis is given by its usual, its least and its greatest length
SOURCE = """import torch
import torch.nn.functional as F

DTYPE, SIZES = torch.{dtype}, {sizes}  # the usual, least and greatest (b, s)


def weight(*shape, scale=1.0):
    return torch.nn.Parameter(torch.randn(shape) * scale, requires_grad=False)


class Model(torch.nn.Module):
    def __init__(self, dtype=DTYPE, wide=torch.float32):
        super().__init__()
        torch.manual_seed(0)
        self.dtype, self.wide = dtype, wide{weights}

    def forward(self, {names}):{body}


def inputs(b, s):
    return [x.to(DTYPE) if x.is_floating_point() else x for x in [{inputs}]]
"""


def is_static(axis):
    return len(set(axis)) == 1


class Program:
    def __init__(self, seed):
        torch.manual_seed(seed)
        self._random, pick = random.Random(seed), self.pick
        self.dtype = pick("float32", "float16", "bfloat16")
        moving = pick("", "", "b", "s", "bs", "bs")
        batches, lengths = (
            [(3, 1, 4), (2, 1, 8), (4, 2, 6)],
            [(12, 7, 33), (16, 9, 64), (24, 10, 40)],
        )
        b = self.b = pick(*batches) if "b" in moving else self._static(1, 2, 3, 8)
        s = self.s = pick(*lengths) if "s" in moving else self._static(5, 8, 16, 17, 64)
        shared = {
            "torch": torch,
            "F": torch.nn.functional,
            "weight": lambda *shape, scale=1: torch.randn(shape) * scale,
            "self": types.SimpleNamespace(dtype=torch.float32, wide=torch.float32),
        }
        self.scopes = [shared | {"b": m, "s": n} for m, n in zip(b, s, strict=True)]
        self.made, self.body = {}, []
        wide, few, side = (
            self._static(*WIDTHS[1:]),
            self._static(1, 3, 4, 8, 16),
            self._static(8, 16),
        )
        sequences = [b, s, wide], [b, s, wide], [b, wide, s]
        images = [b, few, s, side], [b, few, s, s]
        shape = pick(*sequences, *images, [s if moving == "s" else b, wide])
        self.values, length = [self.given("torch.randn({})", shape)], pick(*range(6, 17))
        for _ in range(400):
            if len(self.values) <= length:
                with contextlib.suppress(Exception):  # most forms do not fit most operands
                    self._grow()

    def pick(self, *options):
        return self._random.choice(options)

    def _static(self, *lengths):
        return (self.pick(*lengths),) * 3

    def axes(self, name):
        return list(zip(*(scope[name].shape for scope in self.scopes), strict=True))

    def define(self, prefix, expression):
        name = f"{prefix}{len(self.made)}"
        self.made[name] = expression
        for scope in self.scopes if prefix == "x" else self.scopes[:1]:
            exec(f"{name} = {expression}", scope)
        return name

    def given(self, maker, axes):
        """A new input."""
        assert all(is_static(axis) or axis in (self.b, self.s) for axis in axes)
        sizes = [str(a[0]) if is_static(a) else "b" if a == self.b else "s" for a in axes]
        return self.define("x", maker.format(f"[{', '.join(sizes)}]"))

    def weight(self, *shape, fan=1):
        sizes = "".join(f"{size}, " for size in shape)
        return self.define("self.w", f"weight({sizes}scale={fan**-0.5:.3g})")

    def _grow(self):
        operand = self.pick(self.values[-1], self.values[-1], self.pick(*self.values))
        fields, name = Fields(self, operand), f"v{len(self.values)}"
        *lines, last = fields.fill(self.pick(*self.pick(*DRAWS))).split(" ~ ")
        lines.append(f"{name} = {last}")
        for scope in self.scopes:
            exec("\n".join(lines), scope)
            value = scope[name]
            assert value.dtype == torch.float32
            assert value.dim() <= 5
            assert 0 < value.numel() < 400_000
            assert 0.02 < value.abs().max() < 60
            assert value.numel() < 4 or value.std() > 0.01
        assert all(is_static(a) or a == self.b or 1 < a[1] < a[0] < a[2] for a in self.axes(name))
        self.body += lines
        self.values.append(name)

    def source(self):
        """It returns every value that nothing reads."""
        body = "\n".join(self.body)
        words = collections.Counter(re.findall(r"(?:self\.)?\w+(?!\w|\.shape|\.device)", body))
        results = ", ".join(value for value in self.values[1:] if words[value] == 1)
        used = {name: text for name, text in self.made.items() if re.search(rf"\b{name}\b", body)}
        inputs = {name: text for name, text in used.items() if name.startswith("x")}
        weights = [f"{name} = {text}" for name, text in used.items() if name not in inputs]
        return SOURCE.format(
            dtype=self.dtype,
            sizes=list(zip(self.b, self.s, strict=True)),
            weights="\n        ".join(["", *weights]),
            body="\n        ".join(["", *self.body, f"return [{results}]"]),
            names=", ".join(inputs),
            inputs=", ".join(inputs.values()),
        )


class Fields:
    """The text for each name in braces, for one operand `x` and one of its axes `a`.

    A name in capitals is a weight. A field raises where it does not fit the operand.
    """

    def __init__(self, program, x):
        self.program, self.pick, self.x, self.axes = program, program.pick, x, program.axes(x)
        is_batch = [axis == program.b and not is_static(axis) for axis in self.axes]
        self.a = self.pick(*[i for i, rare in enumerate(is_batch) for _ in range(1 if rare else 8)])
        self.width, self.heads, self.written = self.pick(*WIDTHS), self.pick(1, 2, 4), None

    def fill(self, form):
        while found := re.search(r"{([^{}]+)}", form):
            form = form[: found.start()] + str(self._text(found[1])) + form[found.end() :]
        return form

    def _text(self, key):
        thinned = [self.pick(axis, axis, ONE) for axis in self.axes]  # a shape that broadcasts
        if "|" in key:
            return self.pick(*key.split("|"))
        if key.startswith("act:"):
            return self.pick(*ACTIVATIONS).replace("#", key.removeprefix("act:"))
        return (self._places() | self._operands(thinned) | self._layers())[key]()

    def _places(self):
        a, rank = self.a, len(self.axes)
        return {
            "x": lambda: self.x,
            "a": lambda: a,
            "a2": lambda: self.pick(*[i for i in range(rank) if i != a]),
            "n": lambda: self._fixed(-1),
            "d": lambda: rank - 2,
            "last": lambda: self._size(-1),
            "size": lambda: self._size(a),
            "unit": lambda: self.axes.index(ONE),
            "at": lambda: ":, " * a,
            "stars": lambda: "-1, " * a,
            "tail": lambda: f"[:{', None' * (rank - 1 - a)}]",
            "groups": lambda: self._divisor(self._fixed(1)),
            "factor": lambda: self._divisor(self._fixed(a)),
            "range": lambda: f"torch.arange({self._size(a)}, device={self.x}.device)",
        }

    def _operands(self, thinned):
        program, given = self.program, self.program.given
        return {
            "y": self._broadcast,
            "state": self._state,
            "same": lambda: self.pick(*[v for v in program.values if program.axes(v) == self.axes]),
            "mask": lambda: given("torch.rand({}) > 0.4", thinned),
            "new": lambda: given("torch.randn({})", thinned),
            "ids": lambda: given("torch.randint(50, {})", self.axes),
            "tokens": lambda: given("torch.randint(50, {})", self.axes[:-1]),
            "rows": lambda: given("torch.randint(50, {})", [(self.pick(1, 5, 8),) * 3]),
            "places": lambda: program.define("x", f"torch.randperm({min(self.axes[self.a])})[:2]"),
        }

    def _layers(self):
        weight, fixed, rank = self.program.weight, self._fixed, len(self.axes)
        split = {3: f".unflatten(-1, ({self.heads}, -1)).transpose(1, 2)", 4: ""}
        projections = "{same}", "F.linear({x}, {S})", "F.linear({x}, {S}, {L})"
        return {
            "W": lambda: weight(self.width, fixed(-1), fan=fixed(-1)),
            "B": lambda: weight(self.width),
            "S": lambda: weight(fixed(-1), fixed(-1), fan=fixed(-1)),
            "L": lambda: weight(fixed(-1)),
            "C": lambda: weight(fixed(1)),
            "E": lambda: weight(50, fixed(-1)),
            "O": weight,
            "Q": lambda: self.pick(*projections) + split[rank],
            "merge": lambda: {3: ".transpose(1, 2).flatten(2)", 4: ""}[rank],
            "keep": self._key_mask,
            "bias": lambda: "torch.where({keep}, 0.0, -1e4).to(self.dtype)",
            "mode": lambda: self.pick("", f", mode='{'bi' * (rank == 4)}linear'"),
            "conv": self._convolution,
        }

    def _fixed(self, axis):
        assert is_static(self.axes[axis])
        return self.axes[axis][0]

    def _size(self, axis):
        return self.axes[axis][0] if is_static(self.axes[axis]) else f"{self.x}.shape[{axis}]"

    def _divisor(self, n):
        return self.pick(*[k for k in (1, 2, 3, 4, 8, n) if n % k == 0])

    def _broadcast(self):
        def fits(axes):
            pairs = zip(axes[::-1], self.axes[::-1], strict=False)
            return len(axes) <= len(self.axes) and all(m in (n, ONE) for m, n in pairs)

        values = [v for v in self.program.values if v != self.x and fits(self.program.axes(v))]
        return self.pick(*values * 3, "{new}", "{{L|O}}")

    def _state(self):
        """A buffer or an input of its own, since whether a reshape aliases depends on the size."""
        if not self.written and all(map(is_static, self.axes)) and self.pick(0, 1):
            shape = [axis[0] for axis in self.axes]
            self.written = self.program.define("self.b", f"torch.nn.Buffer(torch.randn({shape}))")
        self.written = self.written or self.program.given("torch.randn({})", self.axes)
        return self.written

    def _key_mask(self):
        mask = self.program.given("torch.rand({}) > 0.3", [self.axes[0], self.axes[-2]])
        first = "(torch.arange({x}.shape[-2], device={x}.device) == 0)"
        return f"({mask} + {first})[:, None, None]"

    def _convolution(self):
        pick, channels, rank = self.pick, self._fixed(1), len(self.axes) - 2
        groups, k, transposed = (
            pick(1, self._divisor(channels)),
            pick(1, 2, 3, 3, 5),
            pick(0, 0, 0, 1),
        )
        out = pick(channels, groups * pick(1, 2, 4, 8))
        shape = (channels, out // groups) if transposed else (out, channels // groups)
        weight = self.program.weight(*shape, *[k] * rank, fan=channels // groups * k**rank)
        bias = pick("None", self.program.weight(out))
        stride, padding, dilation = pick(1, 1, 2), pick(0, k // 2, k // 2), pick(1, 1, 1, 2)
        name = f"F.conv{'_transpose' * transposed}{rank}d"
        return f"{name}({self.x}, {weight}, {bias}, {groups=}, {stride=}, {padding=}, {dilation=})"

"""Known miscompiles, read off an engine, where TensorRT-RTX keeps its program as text."""

import re


def _lines(compiled, kind):
    plans = [vars(m).get("serialized_engine") or vars(m).get("plan") for m in compiled.modules()]
    found = (re.findall(rb"  %s=\{[ -~]*" % kind.encode(), bytes(plan)) for plan in plans if plan)
    return [line.decode() for lines in found for line in lines]


def _field(line, name):
    return re.search(rf'\b{name}=("[^"]*"|\{{[^}}]*\}}|\S+)', line)[1].strip('"{}').split()


def drops_a_bias(compiled):
    """A product that has taken in its bias and activation, and nothing else."""
    return any(_field(line, "name") == ["__myl_Fc"] for line in _lines(compiled, "runtime_fusion"))


def misreads_a_transpose(compiled):
    """A view by rows of a tensor that is stored by columns."""

    def is_by_columns(line):
        return _field(line, "strides")[-1:] not in ([], ["1"])

    moved = [_field(line, "name") for line in _lines(compiled, "tensor") if is_by_columns(line)]
    views = (line for line in _lines(compiled, "sub_tensor") if _field(line, "base") in moved)
    return any(not is_by_columns(line) for line in views)

"""Known miscompiles, read off an engine, where TensorRT-RTX keeps its program as text."""

import re
from collections import Counter


def plans_of(compiled):
    """Of the evaluators that stand in for the engines. With a GPU the values tell instead."""
    return [vars(module)["plan"] for module in compiled.modules() if "plan" in vars(module)]


def _lines(compiled, kind):
    pattern = rb"  (?:%s)=\{[ -~]*" % kind.encode()
    return [line.decode() for plan in plans_of(compiled) for line in re.findall(pattern, plan)]


def _field(line, name):
    value = re.search(rf'\b{name}=("[^"]*"|\{{[^}}]*\}}|\S+)', line)[1]
    return [word.strip('"') for word in value.strip("{}").split()]


def drops_a_bias(compiled):
    """A product that has taken in its bias and activation, and nothing else."""
    return "__myl_Fc" in epilogues(compiled)


def misreads_a_transpose(compiled):
    """Of several products made as one and stored by columns, a view as if they were by rows."""

    def is_by_rows(line):
        return _field(line, "strides")[-1:] == ["1"]

    def is_stack(line):
        sizes = _field(line, "dims")
        return len(sizes) == 3 and sizes[0].isdigit() and sizes[0] != "1" and not is_by_rows(line)

    stacks = [_field(line, "name") for line in _lines(compiled, "tensor") if is_stack(line)]
    views = (line for line in _lines(compiled, "sub_tensor") if _field(line, "base") in stacks)
    return any(is_by_rows(v) and _field(v, "stride_order") == ["1", "2", "0"] for v in views)


def reads_only_the_first_item(compiled):
    """A kernel that finds its batch item by dividing an index that is less than the divisor."""
    bodies = re.findall(
        rb"void __myl_MoveReshTranReshMove.*?\n\}", b"".join(plans_of(compiled)), re.S
    )
    pattern = rb"(__v\d+) = [^;]* % (\d+);.*?(__v\d+) = \1 / (\d+);\s*\S+ \S+ = \3 % \2;"
    found = (match for body in bodies for match in re.findall(pattern, body, re.S))
    return any(1 < int(items) <= int(divisor) for _, items, _, divisor in found)


def strides_an_output(compiled):
    """An output that is not laid out by rows, though the runtimes take it to be."""
    for plan in plans_of(compiled):
        text = plan.decode("latin-1")
        names = set(re.findall(r'"([^"]*)"', re.search(r"  outputs=\{[ -~]*|$", text)[0]))
        for line in re.findall(r"  tensor=\{[ -~]*", text):
            if re.search(r'name="([^"]*)"', line)[1] in names and "stride_order=" in line:
                pairs = zip(_field(line, "dims"), _field(line, "stride_order"), strict=True)
                order = [int(place) for size, place in pairs if size != "1"]
                if order != sorted(order, reverse=True):
                    return True
    return False


def binds_an_operand_twice(compiled):
    """A convolution whose epilogue reads its own input. That is a fault only with dynamic sizes."""
    fused = (line for line in _lines(compiled, "runtime_fusion") if "backbone=conv" in line)
    return any(len(set(args)) < len(args) for args in (_field(x, "input_args") for x in fused))


def overreads_a_residual(compiled):
    """A convolution that adds a tensor to its result which is not of the result's shape."""
    sizes = {_field(t, "name")[0]: _field(t, "dims") for t in _lines(compiled, "tensor|sub_tensor")}
    adding = (line for line in _lines(compiled, "corrltn") if "accu=true" in line)
    return any(sizes[_field(x, "input")[4]] != sizes[_field(x, "output")[0]] for x in adding)


def kernels(compiled):
    """The names of the kernels that TensorRT generated, in the order of the program."""
    return [_field(line, "name")[0] for line in _lines(compiled, "function")]


def tiled_kernels(compiled):
    """The names of those that go through their tensors in tiles, as a transposition does."""
    lines = _lines(compiled, "function")
    return [_field(line, "name")[0] for line in lines if _field(line, "is_tiled") == ["true"]]


def joined_layers(compiled):
    """For each matrix product without an epilogue, how many layers TensorRT has joined in it."""
    return [_field(line, "name")[0].count("+") + 1 for line in _lines(compiled, "fully_connected")]


def epilogues(compiled):
    """The names of the kernels in which a product has taken in what follows it."""
    return [_field(line, "name")[0] for line in _lines(compiled, "runtime_fusion")]


def most_blocks(compiled):
    """The most thread blocks that one of those kernels launches."""
    grids = (re.search(r"grid = \{ (\d+)", line)[1] for line in _lines(compiled, "function"))
    return max(map(int, grids), default=0)


def convolutions(compiled):
    """The number of groups of each, and the shape of its weights."""
    sizes = {_field(t, "name")[0]: _field(t, "dims") for t in _lines(compiled, "tensor|sub_tensor")}
    return [
        (int(_field(line, "nbr_groups")[0]), tuple(map(int, sizes[_field(line, "input")[1]])))
        for line in _lines(compiled, "corrltn|conv")
    ]


def confuses_groups(compiled):
    """Convolutions that share a number of groups, and whose weights differ in shape.

    That is a fault only with dynamic sizes.
    """
    counts = Counter(groups for groups, _ in set(convolutions(compiled)) if groups > 1)
    return any(count > 1 for count in counts.values())


def loads_of_reductions(compiled):
    """How many places in the source of the reducing kernels read memory."""
    plans = b"".join(plans_of(compiled))
    bodies = re.findall(rb"::read_input<.*?\n\}", plans, re.DOTALL)
    return sum(len(re.findall(rb"\*\)__v\d+\)\[", body)) for body in bodies)


def reuses_a_register(compiled):
    """A reduction that takes a value of one of its terms for a value at the place of its result."""
    bodies = re.findall(rb"::write_output<.*?\n\}", b"".join(plans_of(compiled)), re.DOTALL)
    once = (
        block for body in bodies for block in re.findall(rb"if\(index < 1\).*?\n  \}", body, re.S)
    )
    return any(b"[(index - threadIdx.x)" in block for block in once)


def names_a_nan(compiled):
    """Whether a generated kernel has NaN as a constant."""
    return any(re.search(rb'__v\d+ = [\w(]*nanf\(""\)', plan) for plan in plans_of(compiled))


def attention_sums(compiled):
    """The types in which its fused attention kernels add up."""
    return set(re.findall(r"hmma_(\w+)_traits", b"".join(plans_of(compiled)).decode("latin-1")))


SIGNS = drops_a_bias, misreads_a_transpose, reads_only_the_first_item, strides_an_output

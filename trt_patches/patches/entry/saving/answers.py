"""Asks PyTorch for its answers to a few small calls, while the model's weights are at hand."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram

from trt_patches.archive import samples
from trt_patches.fx.marks import SPANS, STATE, WRITES
from trt_patches.fx.nodes import draws_random_numbers, nodes_of, tensors_of
from trt_patches.reference.data import Data
from trt_patches.reference.indices import Guard
from trt_patches.reference.sizes import Sizes, evaluated, nearest_allowed, other_sizes, usual_sizes
from trt_patches.reference.tolerance import TF32_EPSILON
from trt_patches.upstream import compiled as stock
from trt_patches.upstream.pytorch import attribute_entries, tree_leaves, user_inputs

# The bytes of inputs and state in the first sample, and in any further one.
_MOST_BYTES, _MOST_FURTHER_BYTES = 2**25, 2**20
_ROUNDINGS = 16  # of the coarsest type, by which a result's norm may be off


def samples_of(program: ExportedProgram, compiled: Any) -> list[samples.Sample]:
    """The smallest and the usual size. If there is none, this raises and says why."""
    if any(map(draws_random_numbers, nodes_of(program.graph_module))):
        raise ValueError("the model draws random numbers")
    nodes, eager = user_inputs(program), program.module()
    tensors = tensors_of(list(program.graph.nodes))
    device = next((x.device for x in tensors if x.is_cuda), torch.device("cpu"))
    given = tree_leaves(program.example_inputs) if program.example_inputs else [None] * len(nodes)
    data = Data(nodes, given, device)
    state = {name: compiled.get_buffer(name) for name in compiled.meta.get(STATE, ())}
    stored, found = sum(x.nbytes for x in state.values() if x.any()), list[samples.Sample]()
    for sizes in _sizes(data, compiled.meta.get(SPANS, {})):
        if stored + _bytes(data, sizes) <= (_MOST_FURTHER_BYTES if found else _MOST_BYTES):
            inputs, answers = _first_valid(eager, program, compiled, data.attempts(sizes))
            found.append(samples.make(inputs, state, answers, _limit(tensors, compiled)))
    if not found:
        raise ValueError(f"its smallest inputs and its state take over {_MOST_BYTES >> 20} MiB")
    return found


def _sizes(data: Data, spans: Any) -> list[Sizes]:
    usual = usual_sizes(data.recorded, data.examples)
    smallest = other_sizes(data.recorded, usual, spans).get("smallest", usual)
    smallest = nearest_allowed(data.recorded, smallest, usual)
    return [smallest] if smallest == usual else [smallest, usual]


def _bytes(data: Data, sizes: Sizes) -> int:
    return sum(evaluated(x.numel(), sizes) * x.itemsize for x in tensors_of(data.recorded))


def _limit(tensors: Sequence[Tensor], compiled: Any) -> float:
    dtypes = {x.dtype for x in tensors if x.is_floating_point() and x.itemsize > 1}
    dtypes |= {dtype for part in compiled.modules() if (dtype := stock.half_type(part))}
    return _ROUNDINGS * max([TF32_EPSILON, *(torch.finfo(dtype).eps for dtype in dtypes)])


def _first_valid(
    eager: Any, program: ExportedProgram, compiled: Any, attempts: Iterator[list[Any]]
) -> tuple[list[Any], Any]:
    """It runs on copies of whatever the model may write to."""
    written = {id(program.state_dict.get(name)) for name in compiled.meta.get(STATE, ())}
    originals = [
        (table, name, x)
        for table, name in attribute_entries(eager)
        if isinstance(x := table[name], Tensor)
        and (id(x) in written or not isinstance(x, torch.nn.Parameter))
    ]
    refusal = None
    for inputs in attempts:
        copies = {id(x): x.detach().clone() for _, _, x in originals}
        for table, name, x in originals:
            table[name] = copies[id(x)]
        try:
            with (
                torch.random.fork_rng({x.device for x in tensors_of(inputs) if x.is_cuda}),
                Guard(False),
            ):
                layout, places = program.call_spec.in_spec, compiled.meta.get(WRITES, ())
                return inputs, samples.answers_of(eager.forward, layout, inputs, places)
        except Exception as error:
            refusal = refusal or error
        finally:
            for table, name, x in originals:
                table[name] = x
    raise ValueError(f"PyTorch took none of the generated inputs: {refusal}")

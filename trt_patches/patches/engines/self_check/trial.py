"""Runs one engine and compares it with the graph that it replaces."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from trt_patches.errors import VerificationError, is_out_of_memory, one_line
from trt_patches.fx.nodes import brief
from trt_patches.mending.partition import Partition
from trt_patches.reference import gross
from trt_patches.reference.indices import Guard
from trt_patches.reference.peers import Peers
from trt_patches.reference.replay import Replay, branches_of
from trt_patches.upstream import aliasing, interpreter, specialization
from trt_patches.upstream import compiled as stock
from trt_patches.upstream.features import does
from trt_patches.upstream.pytorch import keep_busy, tree_leaves

NO_MEMORY = "it does not fit in memory"
_REPEATS, _REPEATING_SECONDS = 40, 0.1
_MOST_COMPARED = 3  # different results of one call, which an engine that adds atomically gives


class _Refused(Exception):
    """The engine did not run."""


@dataclass(frozen=True, eq=False)
class Call:
    label: str  # such as "largest"
    inputs: Sequence[Any]
    trusted: bool  # whether its integers follow from the user's own

    def __str__(self) -> str:
        return f"{self.label} ({', '.join(map(brief, self.inputs))})"


@dataclass(frozen=True)
class Failure:
    call: Call
    kernels: str
    problem: str

    def __str__(self) -> str:
        inputs = ", ".join(map(brief, self.call.inputs[:4]))
        return f"for {inputs}{f', with {self.kernels}' * bool(self.kernels)}: {self.problem}"


class Skipped(dict[str, str]):
    """Why a call was left out, by its label."""

    @contextmanager
    def on_error(self, label: str) -> Iterator[None]:
        try:
            yield
        except VerificationError:
            raise
        except Exception as error:
            self[label] = NO_MEMORY if is_out_of_memory(error) else f"PyTorch: {one_line(error)}"


class Trial:
    """PyTorch runs first, so that its memory is free again when the engine needs its own."""

    def __init__(self, partition: Partition, engine: Any, calls: Sequence[Call]) -> None:
        self._partition, self._engine = partition, engine
        self._device = stock.device_of(partition.settings)
        self._writes = aliasing.writes_of(partition.module, engine)
        self.skipped = Skipped()
        self.expected: dict[Call, list[Any]] = {}
        replay = Replay(partition.module, self._device)
        for call in calls:
            torch.cuda.empty_cache()  # one size's blocks are too small for the next
            with self.skipped.on_error(call.label), Guard(call.trusted):
                self.expected[call] = replay.results(call.inputs, self._writes.values())
        self._repeated = next(iter(self.expected), None)
        self._takes_reversed = False
        if self._repeated:
            with Skipped().on_error("reversed"), Guard(trusted=False):
                Replay(partition.module, self._device).results(self._reversed(self._repeated))
                self._takes_reversed = True
        for node, outcome in branches_of(partition.module) - replay.branches_taken:
            self.skipped[f"{node} where it is {outcome}"] = (
                "none of the data leads into that branch"
            )

    def outputs(self, call: Call) -> Any:
        """PyTorch's outputs, in the form in which the engine returns them."""
        results = self.expected[call][: len(self.expected[call]) - len(self._writes)]
        results = [value.contiguous() if isinstance(value, Tensor) else value for value in results]
        return results[0] if len(results) == 1 else tuple(results)

    def failure(self) -> Failure | None:
        engines = [self._engine] if self._partition.is_dynamic else []
        torch.cuda.empty_cache()
        failure = None
        for kind in specialization.kinds_of(engines):
            with (
                self.skipped.on_error(kind or "all"),  # changing the kernels takes memory
                specialization.kernels(engines, kind),
                stock.any_profile(self._engine),
            ):
                failure = self._failure_with(kind)
            if failure:
                break
        return failure

    def _failure_with(self, kind: str) -> Failure | None:
        for call in self._in_order(kind):
            with self.skipped.on_error(call.label):
                if problem := self._problem(call):
                    return Failure(call, kind, problem)
        return None

    def _in_order(self, kind: str) -> list[Call]:
        """Some releases keep to the first specialized kernel, even if that was for one row."""
        if kind != specialization.SPECIALIZED or does("kernels for one row kept apart"):
            return list(self.expected)
        return sorted(self.expected, key=lambda call: call.label != "smallest")

    def _problem(self, call: Call) -> str | None:
        """Kernels that race are wrong only in some calls, so the first size is repeated."""
        repeats = _REPEATS if call is self._repeated else 1
        compared: list[list[Any]] = []
        deadline = math.inf
        for number in range(repeats):
            if number:
                self._invite_a_race(call)
            passed = [_copy(value, self._device) for value in call.inputs]
            try:
                outputs = self._launch(call, passed)
            except _Refused as error:
                return str(error)
            results, problem = [*outputs, *(passed[place] for place in self._writes)], None
            if not any(all(map(_same_bits, known, results)) for known in compared):
                with Guard(call.trusted):
                    problem = self._difference(call, outputs, passed)
                if repeats > 1 and not problem:
                    compared.append([_copy(value, self._device) for value in results])
            for output in outputs:  # a later call that writes nothing must not find it in memory
                if isinstance(output, Tensor):
                    output.zero_()
            del passed  # under torch.compile, it is a copy of the weights too
            deadline = min(deadline, time.monotonic() + _REPEATING_SECONDS)
            if problem or len(compared) == _MOST_COMPARED or time.monotonic() > deadline:
                return problem
        return None

    def _invite_a_race(self, call: Call) -> None:
        """A kernel that reads too early must find other values than those of this same call.

        Kernels also overlap most when they were all launched while the GPU was still busy.
        """
        if self._takes_reversed:
            # Other data can give sizes that the engine does not take, or that do not fit.
            with suppress(_Refused, MemoryError):
                self._launch(call, self._reversed(call))
        keep_busy(self._device)

    def _reversed(self, call: Call) -> list[Any]:
        """The same values in the opposite order."""
        return [
            x.to(self._device).flatten().flip(0).view(x.shape) if isinstance(x, Tensor) else x
            for x in call.inputs
        ]

    def _launch(self, call: Call, passed: list[Any]) -> list[Any]:
        try:
            with interpreter.logged_errors(any_thread=True) as logged:
                outputs: list[Any] = tree_leaves(self._engine(*passed))
                _wait(self._device)
        except Exception as error:
            if is_out_of_memory(error) or is_out_of_memory(RuntimeError(*logged)):
                raise MemoryError from error
            _raise_if_cuda_is_lost(self._device, call, error)
            raise _Refused(f"the engine raised {one_line(error)}") from error
        return outputs

    def _difference(self, call: Call, outputs: list[Any], passed: list[Any]) -> str | None:
        module, settings = self._partition.module, self._partition.settings
        nodes: list[Node] = tree_leaves(module.graph.output_node().args)
        if len(outputs) != len(nodes):
            return f"the engine has {len(outputs)} outputs, expected {len(nodes)}"
        results = [(f"`{node}`", node, got) for node, got in zip(nodes, outputs, strict=True)]
        inputs = module.graph.find_nodes(op="placeholder")
        results += [(f"input `{inputs[n]}`", node, passed[n]) for n, node in self._writes.items()]
        peers = Peers(module, call.inputs, list(self._writes.values()), self._device)
        epsilon = gross.epsilon_of(module, stock.weakly_typed_in(settings))
        random = gross.random_nodes(module)
        for place, (name, node, got) in enumerate(results):
            want = self.expected[call][place]
            if found := gross.difference(want, got, peers, place, epsilon, node in random):
                return f"{name} {found}"
        for place, (before, after) in enumerate(zip(call.inputs, passed, strict=True)):
            if place not in self._writes and not _same_bits(before, after):
                return f"the engine wrote to its input `{inputs[place]}`"
        return None


def _copy(value: Any, device: torch.device) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.to(device, copy=True, memory_format=torch.contiguous_format).contiguous()


def _same_bits(before: Any, after: Any) -> bool:
    if not isinstance(before, Tensor):
        return True
    before = before.to(after.device)
    if before.shape != after.shape:
        return False
    return torch.equal(before, after) or bool(((before == after) | (before != before)).all())


def _wait(device: torch.device) -> None:
    torch.get_device_module(device).synchronize(device)


def _raise_if_cuda_is_lost(device: torch.device, call: Call, error: Exception) -> None:
    try:
        _wait(device)
    except RuntimeError:
        raise VerificationError(
            f"an engine crashed on the GPU when it was checked with the {call} inputs, and CUDA "
            f"cannot be used again in this process: {one_line(error)}"
        ) from error

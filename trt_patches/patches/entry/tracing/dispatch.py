"""Picks for each call the part of the ranges that has its sizes."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch

from trt_patches.errors import PatchError, warn
from trt_patches.fx.expressions import Served
from trt_patches.fx.marks import RECORD, REGION, SPANS, STATE
from trt_patches.patching.hooks import SharedHook
from trt_patches.upstream.pytorch import (
    argument_layouts,
    buffer_table,
    input_layout,
    is_being_traced,
    leaves_of_call,
    write_count,
)

from .parts import Plan
from .regions import Box, Region

_REMEMBERED = 1024  # combinations of sizes


class _Chooser(SharedHook):
    """Gives the number of the part, or None. As a forward pre-hook it only refuses."""

    def __init__(self, plan: Plan, modules: Sequence[Any]) -> None:
        self._box, self.is_alone = plan.box, len(modules) == 1 and not plan.has_rest
        self.needs_the_model = len(modules) - plan.listed > 1 or plan.has_rest
        self._parameters = list(inspect.signature(modules[0].forward).parameters)
        self._inputs = [node.name for node in modules[0].graph.find_nodes(op="placeholder")]
        self._layouts = argument_layouts(input_layout(modules[0]))
        regions = enumerate(part.region for part in plan.parts)
        self._regions = sorted(regions, key=lambda each: not each[1].is_static)
        self._part_for = functools.lru_cache(_REMEMBERED)(self._part_anew)
        self.served = [self._served(part.box, part.region) for part in plan.parts]
        self.descriptions = [each.description for each in self.served]

    def __call__(self, module: Any, args: Any, kwargs: Any) -> None:
        if not is_being_traced():
            self.choose(args, kwargs)

    def __reduce__(self) -> Any:
        if not self.is_alone:  # The loaded module could not pick a part.
            raise PatchError(
                "trt_patches: a module with several parts cannot be pickled, as torch.save would. "
                "Use torch_tensorrt.save"
            )
        return super().__reduce__()

    def choose(self, args: Any, kwargs: Any) -> int | None:
        leaves = leaves_of_call(self._layouts, self._parameters, args, kwargs)
        try:
            sizes = [leaves[place].shape[axis] for place, axis in self._box]
        except (AttributeError, IndexError):  # the first part says what is wrong with the call
            return 0
        return self._part_for(*sizes)

    def _part_anew(self, *given: int) -> int | None:
        sizes = dict(zip(self._box, given, strict=True))
        for at, (low, high) in self._box.items():
            if not low <= sizes[at] <= high:
                raise ValueError(
                    f"{self._name(at)} is {sizes[at]}, but must be from {low} to {high}"
                )
        found = next((n for n, region in self._regions if region.holds(sizes)), None)
        if found is None and not self.needs_the_model:
            these = ", ".join(f"{self._name(at)} is {size}" for at, size in sizes.items())
            raise ValueError(
                f"{these}, and the model itself raised at such sizes when it was compiled. It "
                f"was compiled for {'; and for '.join(self.descriptions)}"
            )
        return found

    def _name(self, at: tuple[int, int]) -> str:
        return f"{self._inputs[at[0]]}.shape[{at[1]}]"

    def _served(self, box: Box, region: Region) -> Served:
        spans = ", ".join(
            f"{self._name(at)} from {low} to {high}" for at, (low, high) in box.items()
        )
        named = {
            n: type(n)(self._name(at)) for at, n in reversed([*region.axes.items()]) if n.is_Symbol
        }
        gaps = region.gaps(box)
        where = " and ".join(str(guard.xreplace(named)) for guard in gaps)
        return region.served(box, gaps, spans + (f", where {where}" if gaps else ""))


class _Weights:
    """The state of a model's parameters. A deep copy has its own, which nobody else can change."""

    def __init__(self, model: Any) -> None:
        named = model.named_parameters() if model is not None else ()
        self._seen = {name: (id(x), x.dtype, write_count(x)) for name, x in named}

    def __deepcopy__(self, memo: Any) -> _Weights:
        return _Weights(None)

    def refuse_changes(self, model: Any) -> None:
        if changed := self._seen.items() - _Weights(model)._seen.items():
            name, _ = min(changed)
            raise PatchError(
                f"trt_patches: {name!r} has changed since the model was compiled. These sizes run "
                "in the model itself, but the engines hold the old weights. Compile again"
            )


class Parts(torch.nn.Module):
    """A compiled module for each part of the ranges, and perhaps the model for the rest."""

    def __init__(
        self, chooser: _Chooser, modules: Sequence[Any], model: Any, may_refit: bool
    ) -> None:
        super().__init__()
        self._state = _shared_state(modules, model)
        for name, tensor in self._state.items():  # under the model's names, as in one module
            owner, (*path, leaf) = self, name.split(".")
            for step in path:
                owner = getattr(owner, step, None) or _added(owner, step)
            owner.register_buffer(leaf, tensor, persistent=False)
        self.parts, self._chooser = torch.nn.ModuleList(modules), chooser
        self.meta: dict[str, Any] = {}
        if not chooser.needs_the_model:
            model = None
        elif self._state:
            model = _with_state(model, self._state)
        vars(self)["_model"] = model  # It is no submodule: its weights are the caller's.
        self._is_stale = False  # whether the model has changed a buffer that the engines froze
        self._may_refit, self._weights = may_refit, _Weights(model)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if (number := self._chooser.choose(args, kwargs)) is not None and not self._is_stale:
            return self.parts[number](*args, **kwargs)
        model = vars(self)["_model"]
        if not (self._is_stale or self._may_refit):
            self._weights.refuse_changes(model)
        frozen = {n: (x, write_count(x)) for n, x in model.named_buffers() if n not in self._state}
        with torch.no_grad():
            result = model(*args, **kwargs)
            for name, tensor in self._state.items():  # `self.state = new` is a write too
                if (new := model.get_buffer(name)) is not tensor:
                    _set_buffer(model, name, tensor.copy_(new))
        self._weights = _Weights(model)  # `forward` may write to a parameter
        for name, (tensor, count) in frozen.items():
            is_changed = model.get_buffer(name) is not tensor or write_count(tensor) != count
            if is_changed and not self._is_stale:
                self._is_stale = True
                warn(
                    f"the model has written to {name!r}, which its engines hold as a constant, so "
                    "it runs in PyTorch at every size from now on"
                )
        return result


def _added(owner: torch.nn.Module, name: str) -> Any:
    owner.add_module(name, child := torch.nn.Module())
    return child


def written_buffers(modules: Sequence[Any], model: Any) -> dict[str, torch.Tensor]:
    """A compiled module has its own copy of each buffer that it writes. This has the first."""
    theirs = dict(model.named_buffers())
    state: dict[str, torch.Tensor] = {}
    for module in modules:
        for name in filter(theirs.__contains__, module.meta.get(STATE, ())):
            state.setdefault(name, module.get_buffer(name))
    return state


def _shared_state(modules: Sequence[Any], model: Any) -> dict[str, torch.Tensor]:
    state = written_buffers(modules, model)
    for module in modules:
        for name in state.keys() & dict(module.named_buffers()).keys():
            _set_buffer(module, name, state[name])
    return state


def _set_buffer(module: torch.nn.Module, name: str, tensor: torch.Tensor) -> None:
    path, _, leaf = name.rpartition(".")
    buffer_table(module.get_submodule(path))[leaf] = tensor


def _with_state(model: Any, state: dict[str, torch.Tensor]) -> Any:
    """A copy that shares the model's weights."""
    tensors = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    return copy.deepcopy(model, tensors | {id(model.get_buffer(n)): t for n, t in state.items()})


def joined(plan: Plan, modules: Sequence[Any], model: Any, may_refit: bool) -> Any:
    """One module for all the ranges. Its record says which sizes run where."""
    chooser = _Chooser(plan, modules)
    parts = [{"sizes": sizes, "runs_in": "engines"} for sizes in chooser.descriptions]
    for module, served in zip(modules, chooser.served, strict=True):
        module.meta[REGION] = served
    if chooser.is_alone:
        modules[0].register_forward_pre_hook(chooser, with_kwargs=True)
        modules[0].meta.setdefault(RECORD, {})["parts"] = parts
        return modules[0]
    if plan.has_rest:
        parts.append({"sizes": "all others", "runs_in": "PyTorch"})
        warn(
            "the model fixes a size or takes too many paths over its ranges, so other sizes than "
            "these run in PyTorch:" + "".join(f"\n  {sizes}" for sizes in chooser.descriptions)
        )
    whole = Parts(chooser, modules, model, may_refit)
    axes = plan.parts[0].region.axes
    whole.meta = {
        RECORD: {"parts": parts},
        SPANS: {axes[at]: span for at, span in plan.box.items()},
    }
    return whole

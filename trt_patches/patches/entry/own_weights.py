"""Gives the parts that run in PyTorch their own weights, as the engines have."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trt_patches import upstream
from trt_patches.errors import PatchError
from trt_patches.patching import compilation
from trt_patches.patching.case import Case, Compile, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.hooks import StateHook
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Arguments, Proceed, around, enter
from trt_patches.upstream.pytorch import share_storage, tensor_entries, write_count

PATCH = Patch(
    fault="What runs in PyTorch reads the model's own weights, while the engines hold copies. "
    "Once another checkpoint is loaded into the model, the compiled module mixes the two.",
    fix="Copies those weights too. If the GPU has no room, a call after the change raises.",
)

Inner = Callable[..., Any]
_SHARE_OF_FREE_MEMORY = 1 / 4


class _Copies:
    """Tied weights, their views and the parts of a range all get one copy of the memory."""

    def __init__(self) -> None:
        self._tensors: dict[Tensor, Tensor] = {}
        self._memo: dict[int, Any] = {}

    def of(self, tensor: Tensor) -> Tensor:
        if tensor not in self._tensors:
            with torch.inference_mode(tensor.is_inference()):
                # The deep copy of a parameter would share no memory with those of its views.
                new = tensor.detach()
                new = copy.deepcopy(new, self._memo) if _is_plain(new) else new.clone()
                if isinstance(tensor, nn.Parameter):
                    new = nn.Parameter(new, tensor.requires_grad)
            self._tensors[tensor] = new
        return self._tensors[tensor]


class _Unchanged(StateHook):
    """A forward pre-hook for a module that goes on sharing these weights."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._seen = [(name, weight, write_count(weight)) for name, weight in weights.items()]

    def __call__(self, module: nn.Module, args: Any) -> None:
        for name, weight, count in self._seen:
            if write_count(weight) != count and any(_sharers(module, {name: weight})):
                raise PatchError(
                    f"trt_patches: {name!r} has changed since the model was compiled. The engines "
                    "hold the old weights, but a part in PyTorch shares the model's, since the GPU "
                    "had no room for a copy. Compile again"
                )


def _sharers(
    module: nn.Module, weights: Mapping[str, Tensor]
) -> Iterator[tuple[dict[str, Any], str, str]]:
    """Where the module holds a weight's memory, as a table, its key and the weight's name."""
    for table, key in tensor_entries(module):
        if name := next((n for n, w in weights.items() if share_storage(w, table[key])), None):
            yield table, key, name


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided


def _bytes_of_copies(weights: list[Tensor]) -> int:
    """A view is copied with all of its storage. A sparse tensor counts as if it were dense."""
    storages = {weight.untyped_storage() for weight in weights if _is_plain(weight)}
    others = (w.numel() * w.element_size() for w in weights if not _is_plain(w))
    return sum(storage.nbytes() for storage in storages) + sum(others)


def _have_room(weights: list[Tensor]) -> bool:
    on_gpu = [weight for weight in weights if weight.is_cuda]
    if not on_gpu:
        return True
    free, _ = torch.cuda.mem_get_info(on_gpu[0].device)
    return _bytes_of_copies(on_gpu) <= free * _SHARE_OF_FREE_MEMORY


def _with_copies(proceed: Proceed, call: Arguments) -> Any:
    with compilation.holding(compilation.held(_Copies) or _Copies()):
        return proceed(call)


def _separate(inner: Inner, *args: Any, **kwargs: Any) -> Any:
    """A refit replaces the engines' weights, and counts on the others following the model's."""
    gm, copies = inner(*args, **kwargs), compilation.held(_Copies)
    call = compilation.current().calls.get("dynamo.compile", {})
    if not call or copies is None or not call.get("immutable_weights", True):
        return gm
    given = call["exported_program"].state_dict | call["exported_program"].constants
    weights = {name: weight for name, weight in given.items() if isinstance(weight, Tensor)}
    places = list(_sharers(gm, weights))
    shared = {name: weights[name] for _, _, name in places}
    compilation.note(__name__, shared)
    if _have_room(list(shared.values())):
        for table, key, _ in places:
            table[key] = copies.of(table[key])
    else:
        gm.register_forward_pre_hook(_Unchanged(shared))
    return gm


def install(edits: Edits) -> None:
    enter(edits, ["compile", "dynamo.compile"], _with_copies)
    around(edits, "compile_module", _separate)


def _keeps_its_answer(case: Case, compile: Compile) -> str | None:
    [x] = case.samples[0]
    model = nn.Sequential(nn.Tanh(), nn.Conv1d(len(x), 2, 1, device=x.device), nn.Tanh())
    options = case.options | {"torch_executed_ops": {"torch.ops.aten.convolution.default"}}
    compiled = upstream.hook("dynamo.compile")(torch.export.export(model, (x,)), [x], **options)
    before = compiled(x)
    nn.init.ones_(model.get_parameter("1.weight"))
    return None if torch.equal(compiled(x), before) else "it follows some of the model's weights"


def cases() -> list[Case]:
    return [Case("a model that is changed later", torch.neg, rows()[:1], inspect=_keeps_its_answer)]

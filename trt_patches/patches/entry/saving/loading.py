"""Gives the module of a loaded program the record and the engine modules of a compiled one."""

from __future__ import annotations

import contextlib
import copy
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from trt_patches import upstream
from trt_patches.archive import record as stored
from trt_patches.environment import environment
from trt_patches.errors import PatchError, is_out_of_memory, one_line
from trt_patches.fx.marks import LOADED, RECORD, SAMPLES, STATE, WRITES
from trt_patches.fx.nodes import tensors_of, value_of
from trt_patches.patching.hooks import PreHook
from trt_patches.pipeline import route
from trt_patches.upstream import compiled as stock
from trt_patches.upstream.kernel_caches import send_settings, settings_with
from trt_patches.upstream.pytorch import argument_layouts, tree_leaves, tree_unflatten

from .parts import LoadedParts

Inner = Callable[..., Any]


@dataclass
class _Loaded:
    name: str
    record: stored.Record
    settings: dict[str, Any]  # of the runtime, by engine
    engines: dict[str, LoadedEngine] = field(default_factory=dict)  # its modules share them
    other_parts: Sequence[ExportedProgram] = ()

    def __reduce__(self) -> Any:
        return tuple, ()  # a copy of the program has other engines

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Whether an engine runs elsewhere depends on how it was built, so TensorRT decides."""
        try:
            yield
        except Exception as error:
            differences = stored.differences(self.record, environment())
            if not (differences and self.record["engines"]) or is_out_of_memory(error):
                raise
            raise PatchError(
                f"trt_patches: {self.name} cannot be loaded here: {'; '.join(differences)}. "
                f"Compile it again for this machine. The error was {one_line(error)}"
            ) from error


def _execute(module: Any, *inputs: Tensor) -> Any:
    results = torch.ops.tensorrt.execute_engine(list(inputs), module.engine)
    count = module.num_user_outputs
    return results[0] if count == 1 else tuple(results[:count])


class LoadedEngine(torch.nn.Module):
    """It has what the patches that act at run time read of Torch-TensorRT's engine module."""

    def __init__(self, engine: Any, call: Node, facts: dict[str, Any], runtime: Any) -> None:
        super().__init__()
        device = upstream.hook("device")(gpu_id=tensors_of(call)[0].device.index or 0)
        fixed = not facts["is_refittable"]
        self.settings = upstream.hook("settings")(device=device, immutable_weights=fixed)
        self.engine, self.is_capturable = engine, facts["is_capturable"]
        self.num_user_outputs, self._runtime_settings = len(tensors_of(call)), runtime

    @property
    def runtime_settings(self) -> Any:
        return self._runtime_settings

    @runtime_settings.setter
    def runtime_settings(self, settings: Any) -> None:
        send_settings(self.engine, settings)
        self._runtime_settings = settings

    def forward(self, *inputs: Tensor) -> Any:
        return route.RUN.chain("call_engine", _execute)(self, *inputs)


def load(inner: Inner, *args: Any, **kwargs: Any) -> Any:
    """Around `torch.export.load`."""
    file = _file_in(args, kwargs)
    if (record := _record_in(file)) is None:
        return inner(*args, **kwargs)
    loaded = _Loaded(stored.name_of(file), record, {})
    with loaded.explaining():
        loaded.other_parts = [load(inner, part) for part in stored.other_parts(file)]
        program = inner(*args, **kwargs)
        for name, facts in record["engines"].items():
            kernels = stored.unpacked(record["kernel_caches"][facts["kernel_cache"]])
            if settings := settings_with(facts["kernel_strategy"], kernels):
                send_settings(program.constants[name], settings)
            loaded.settings[name] = settings
            stock.start(program.constants[name])
    setattr(program, LOADED, loaded)
    _share_state([program, *loaded.other_parts])
    return program


def _share_state(programs: Sequence[ExportedProgram]) -> None:
    state: dict[str, Any] = {}
    for program in programs:
        for name in vars(program)[LOADED].record["state"]:
            program.state_dict[name] = state.setdefault(name, program.state_dict[name])


def load_any(inner: Inner, *args: Any, **kwargs: Any) -> Any:
    """Around `torch_tensorrt.load`, which replaces every error by one about TorchScript."""
    file = _file_in(args, kwargs)
    if (record := _record_in(file)) is None:
        return inner(*args, **kwargs)
    with _Loaded(stored.name_of(file), record, {}).explaining():
        return inner(*args, **kwargs)


def _file_in(args: Any, kwargs: Any) -> Any:
    return args[0] if args else kwargs.get("f", kwargs.get("file_path"))


def _record_in(file: Any) -> stored.Record | None:
    """The loader has its own errors for what is no file."""
    with contextlib.suppress(OSError, AttributeError):
        return stored.read(file)
    return None


def has_other_parts(program: Any) -> bool:
    return bool((loaded := getattr(program, LOADED, None)) and loaded.other_parts)


class _KeysInOrder(PreHook):
    """A forward pre-hook. Export's check of the inputs takes a dict's values in the order given."""

    def __init__(self, layout: Any) -> None:
        self._example = tree_unflatten([None] * layout.num_leaves, layout)

    def __call__(self, module: Any, args: Any, kwargs: Any) -> Any:
        return _ordered((args, kwargs), self._example)


def _ordered(value: Any, example: Any) -> Any:
    if type(value) is dict and isinstance(example, dict) and value.keys() == example.keys():
        return {key: _ordered(value[key], example[key]) for key in example}
    if type(value) in (list, tuple) and type(value) is type(example) and len(value) == len(example):
        return type(value)(map(_ordered, value, example))
    return value


def module_of(inner: Inner, program: ExportedProgram, *args: Any, **kwargs: Any) -> Any:
    if (loaded := vars(program).get(LOADED)) and loaded.other_parts:
        setattr(first := copy.copy(program), LOADED, replace(loaded, other_parts=()))
        return LoadedParts([part.module(*args, **kwargs) for part in (first, *loaded.other_parts)])
    module = inner(program, *args, **kwargs)
    if not loaded:
        return module
    record = loaded.record
    module.meta = module.meta | {LOADED: True, RECORD: record["compile"]}
    module.meta[SAMPLES] = record["samples"] or record["no_samples"]
    if record["writes"] is not None:
        module.meta |= {WRITES: record["writes"], STATE: record["state"]}
    for node in [*filter(stock.runs_engine, module.graph.nodes)]:
        _call_a_module(module, node, loaded)
    module.recompile()
    if not all(layout.is_leaf() for layout in argument_layouts(program.call_spec.in_spec)):
        hook = _KeysInOrder(program.call_spec.in_spec)
        module.register_forward_pre_hook(hook, with_kwargs=True, prepend=True)
    return module


def _call_a_module(gm: GraphModule, node: Node, loaded: _Loaded) -> None:
    """The node that reads the engine stays, since Torch-TensorRT finds loaded engines by it."""
    inputs: Any = node.args[0]
    held = str(node.all_input_nodes[-1].target)
    name, facts = held.removesuffix("_engine"), loaded.record["engines"][held]
    engine = LoadedEngine(getattr(gm, held), node, facts, loaded.settings[held])
    gm.add_module(name, loaded.engines.setdefault(held, engine))
    with gm.graph.inserting_before(node):
        call = gm.graph.create_node("call_module", name, tuple(inputs), name=name)
    call.meta["val"] = tree_leaves(value_of(node))
    for user in list(node.users):
        if len(call.meta["val"]) == 1 and user.target is operator.getitem:
            user.replace_all_uses_with(call)
            gm.graph.erase_node(user)
    node.replace_all_uses_with(call)
    gm.graph.erase_node(node)

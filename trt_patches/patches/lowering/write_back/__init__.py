"""Makes compiled modules write to inputs and buffers as eager does, on every entry point."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.export.graph_signature import InputKind, InputSpec
from torch.fx import GraphModule

from trt_patches import upstream
from trt_patches.errors import PatchError, warn
from trt_patches.fx.emit import spell_views_in_aten
from trt_patches.fx.marks import CHECKS, LOADED, STATE, WRITES
from trt_patches.patching import compilation
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Arguments, Pass, Proceed, Purpose, around, enter, rewrite, route
from trt_patches.upstream import aliasing, entries
from trt_patches.upstream.partitioning import always_partition
from trt_patches.upstream.pytorch import codegen_of, was_written

from .backend import AliasedInputs, TracedWrites, expose_items
from .layouts import keep_layouts
from .models import cases as cases
from .mutations import Mutations, may_write_in_place, written_tensors
from .shared_memory import SharedMemoryCheck
from .twins import without_twins

PATCH = Patch(
    fault="Writes to inputs and buffers are silently dropped, and from 2.12 torch.compile drops "
    "the clone that should protect a tensor from a write. Decompositions lose strides, so that "
    "a write to `zeros_like(x.mT).contiguous()` reaches the original.",
    fix="Replays each write in PyTorch after the engines have run, at a cost that depends on the "
    "size of the update. Keeps the strides that decide between a view and a copy.",
)

Inner = Callable[..., Any]
_MUTATIONS = "trt_patches_mutations"
_IN_PLACE = (torch.ops.aten.copy_.default, torch.ops.aten.index_put_.default)


def _is_bare_engine() -> bool:
    return "dynamo.convert" in compilation.current().calls


def _take_writes_out(gm: GraphModule) -> bool:
    lowering, traced = compilation.lowering(), compilation.held(TracedWrites)
    if traced and not lowering.is_branch:
        traced.as_copies(gm)
    copies = written_tensors(gm)
    if _is_bare_engine():
        _refuse_lost(copies)
    elif copies or (not lowering.is_branch and any(CHECKS in n.meta for n in gm.graph.nodes)):
        lowering.notes[_MUTATIONS] = Mutations(gm, copies)
    return bool(copies) or _MUTATIONS in lowering.notes


def _settle(gm: GraphModule) -> bool:
    if mutations := compilation.lowering().notes.get(_MUTATIONS):
        mutations.settle(gm)
        gm.meta[_MUTATIONS] = mutations
    return bool(mutations)


def _refuse_lost(copies: dict[Any, Any]) -> None:
    lost = []
    for target, copy in copies.items():
        read_afterwards = len(copy.args[1].users) > 1
        if target.op == "placeholder" and read_afterwards and may_write_in_place(target, copy):
            aliasing.allow(copy.args[1])
        else:
            copy.replace_all_uses_with(copy.args[1])
            lost.append(f"{'input' if target.op == 'placeholder' else 'buffer'} {target.target!r}")
    if lost:
        raise PatchError(
            f"trt_patches: a bare engine cannot write to {', '.join(lost)}, so the write would be "
            "lost. Use torch_tensorrt.dynamo.compile, or pass the tensor in, return it and store "
            "it yourself"
        )


def _compile(inner: Inner, gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
    mutations = gm.meta.pop(_MUTATIONS, None)
    if mutations is None:
        compiled = inner(gm, *args, **kwargs)
    else:
        with Edits() as edits:
            always_partition(edits)  # the writes need a graph to go in
            compiled = inner(gm, *args, **kwargs) if gm.graph.output_node().all_input_nodes else gm
        mutations.attach(compiled)
    if traced := compilation.held(TracedWrites):
        traced.compiled = True
    return compiled


def _backend(proceed: Proceed, call: Arguments) -> Any:
    compilation.note(__name__, keep_layouts(call["gm"]))
    traced = TracedWrites(call["gm"], call["sample_inputs"])
    try:
        with compilation.holding(traced):
            compiled = proceed(call)
    except AliasedInputs as reason:
        warn(f"{reason}, so this graph runs in PyTorch")
    # After a failed build, the upstream fallback is a graph that writes to clones.
    return compiled if traced.compiled else traced.original()


def _before_lowering(inner: Inner, program: Any, *args: Any, **kwargs: Any) -> Any:
    compilation.note(__name__, keep_layouts(program.graph_module))
    return inner(program, *args, **kwargs)


def _lift_buffers(inner: Inner, gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
    """The upstream lifting never writes back to the live module.

    Bare engines may still ask for it.
    """
    return inner(gm, *args, **kwargs) if _is_bare_engine() else (gm, [])


def _writes(module: Any) -> bool:
    return isinstance(module, GraphModule) and any(
        n.target in _IN_PLACE for n in module.graph.nodes
    )


def _input_spec(kind: InputKind, arg: Any, target: Any, persistent: Any = None) -> InputSpec:
    """Before 2.14 the exporter leaves out what a buffer must say."""
    return InputSpec(kind, arg, target, True if kind == InputKind.BUFFER else persistent)


def _export(inner: Inner, gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
    """Saving with `retrace=False` checks the graph against a dialect that has no writes."""
    if not _writes(gm):
        return inner(gm, *args, **kwargs)
    spell_views_in_aten(gm.graph)
    with Edits() as edits:
        program = functools.partial(
            torch.export.ExportedProgram, verifiers=[upstream.hook("mutable_dialect")]
        )
        edits.set(upstream.hook("exporter"), "ExportedProgram", program)
        edits.set(upstream.hook("exporter"), "InputSpec", _input_spec)
        return inner(gm, *args, **kwargs)


def _cuda_graphs(inner: Inner, compiled_module: Any) -> Any:
    """Capturing the whole module would write to copies of the inputs, and warm up on the state."""
    if not (_writes(compiled_module) or WRITES in getattr(compiled_module, "meta", ())):
        return inner(compiled_module)
    engines = {name: m for name, m in compiled_module.named_children() if "_run_on_acc" in name}
    inner(torch.nn.ModuleDict(engines))  # switches to a CUDA graph for each engine
    return compiled_module


def _compile_program(proceed: Proceed, call: Arguments) -> Any:
    return proceed(call | {"exported_program": without_twins(call["exported_program"])})


def _load(inner: Inner, *args: Any, **kwargs: Any) -> Any:
    module = inner(*args, **kwargs)
    if LOADED in module.meta and (module.meta.get(WRITES) or module.meta.get(STATE)):
        names = [node.name for node in module.graph.find_nodes(op="placeholder")]
        own = module.meta[STATE]
        written = [*module.meta[WRITES], *range(len(names), len(names) + len(own))]
        check = SharedMemoryCheck(names, own, written, codegen_of(module.graph))
        module.register_forward_pre_hook(check, with_kwargs=True)
    return module


def install(edits: Edits) -> None:
    enter(edits, ["backend"], _backend)
    enter(edits, ["dynamo.convert"])
    enter(edits, ["dynamo.compile"], _compile_program)
    rewrite(edits, route.TAKE_WRITES_OUT, Pass(_take_writes_out, Purpose.REQUIRED))
    rewrite(edits, route.FINISH_LOWERING, Pass(_settle, Purpose.REQUIRED))
    around(edits, "pre_lowering", _before_lowering)
    around(edits, "compile_module", _compile)
    around(edits, "program_module", _load)
    around(edits, "cuda_graph_module", _cuda_graphs)
    edits.intercept(upstream.hook("export_without_tracing"), _export)
    upstream.hook("mutable_dialect")
    aliasing.only_if_allowed(edits)
    if upstream.has("strip_clones"):
        edits.intercept(upstream.hook("strip_clones"), lambda inner, gm: expose_items(gm))
    if upstream.has("lift_buffers"):
        edits.intercept(upstream.hook("lift_buffers"), _lift_buffers)


def _refuse_program(proceed: Proceed, call: Arguments) -> Any:
    signature = call["exported_program"].run_decompositions({}).graph_signature
    if written := [s.target for s in signature.output_specs if s.kind.name.endswith("MUTATION")]:
        raise PatchError(
            f"trt_patches: the model writes to {', '.join(written)}, and write_back could not be "
            "applied, so the write would be lost. See trt_patches.status()."
        )
    return proceed(call)


def _leave_to_pytorch(proceed: Proceed, call: Arguments) -> Any:
    """Dynamo has run the graph on its example inputs, and each write has counted."""
    gm = call["gm"]
    inputs = (node.meta.get("example_value") for node in gm.graph.find_nodes(op="placeholder"))
    if not any(isinstance(x, torch.Tensor) and was_written(x) for x in inputs):
        return proceed(call)
    warn("write_back could not be applied, so a graph that writes to its inputs runs in PyTorch")
    return gm


def stand_by(edits: Edits) -> None:
    enter(edits, entries.DYNAMO, _refuse_program)
    enter(edits, ["backend"], _leave_to_pytorch)

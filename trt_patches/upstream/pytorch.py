"""PyTorch's private names."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._C import DisableTorchFunction as without_function_modes
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, is_fake
from torch.fx import Graph, GraphModule
from torch.fx.experimental import proxy_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as real_tensors
from torch.utils._pytree import (
    key_get,
    keystr,
    tree_flatten,
    tree_flatten_with_path,
    tree_leaves,
    tree_map,
    tree_map_only,
    tree_structure,
    tree_unflatten,
)
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

__all__ = [
    "OpOverload",
    "OpOverloadPacket",
    "TorchDispatchMode",
    "enable_python_dispatcher",
    "is_fake",
    "key_get",
    "keystr",
    "real_tensors",
    "tree_flatten",
    "tree_flatten_with_path",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_structure",
    "tree_unflatten",
    "without_function_modes",
]

# Operators and graphs


def schema_of(op: Any) -> Any:
    """None for what is not an operator, such as `operator.add`."""
    return getattr(op, "_schema", None)


def by_schema(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """The arguments of a call, by their names."""
    names = (entry.name for entry in op._schema.arguments)
    return {**dict(zip(names, args, strict=False)), **kwargs}


def qualified_name(packet: OpOverloadPacket) -> str:
    """Such as "aten::add"."""
    return packet._qualified_op_name


def codegen_of(graph: Graph) -> Any:
    return graph._codegen


def user_inputs(program: Any) -> list[Any]:
    """The placeholders of an exported program that are neither weights nor constants."""
    nodes = program.graph.find_nodes(op="placeholder")
    specs = zip(nodes, program.graph_signature.input_specs, strict=True)
    return [node for node, spec in specs if spec.kind.name == "USER_INPUT"]


# Symbolic sizes


def expression_of(size: Any) -> Any:
    return size.node.expr


def hint_of(size: Any) -> Any:
    """Its value for the example inputs, or None if that depends on the data."""
    return size.node.hint


def shape_env_of(size: Any) -> Any:
    return size.node.shape_env


def assumptions_of(size: Any) -> list[Any]:
    """All guards and run-time assertions of the trace that made this size."""
    env = shape_env_of(size)
    facts = [
        *env.guards,
        *(fact for some in env.deferred_runtime_asserts.values() for fact in some),
    ]
    return [env.replace(fact.expr) for fact in facts]


def keeps_guards(node: Any) -> bool:
    """Whether what is now assumed of the size with this node is recorded."""
    return not node.shape_env._suppress_guards_tls()


def bound(expression: Any, ranges: Mapping[Any, Any]) -> tuple[Any, Any]:
    found = bound_sympy(expression, dict(ranges))
    return found.lower, found.upper


def value_range(low: Any, high: Any) -> Any:
    return ValueRanges(low, high)


# Tensors and modules


def share_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(torch._C._is_alias_of(a, b))  # type: ignore[attr-defined]


def was_written(tensor: torch.Tensor) -> bool:
    """Whether the tensor may have been written. In inference mode PyTorch keeps no count."""
    return tensor.is_inference() or tensor._version > 0


def write_count(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def is_same_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    layouts = [str((x.dtype, x.shape, x.stride(), x.storage_offset())) for x in (a, b)]
    return share_storage(a, b) and layouts[0] == layouts[1]


def traced_data(before: Callable[[torch.Tensor], Any]) -> tuple[Any, str, property]:
    """A replacement for the attribute `data` of traced tensors, with its owner and its name.

    PyTorch's own is not traced, so after `x.data = y` the graph goes on reading the old values.
    """
    stock: Any = vars(torch._C.TensorBase)["data"]

    def read(tensor: torch.Tensor) -> Any:
        return tensor.detach() if proxy_tensor.get_proxy_mode() else stock.__get__(tensor)

    def assign(tensor: torch.Tensor, data: torch.Tensor) -> None:
        if mode := proxy_tensor.get_proxy_mode():
            before(tensor)
            slot = proxy_tensor.get_proxy_slot(data := data.detach(), mode.tracer)
            proxy_tensor.set_proxy_slot(tensor, mode.tracer, slot)
        stock.__set__(tensor, data)

    return FakeTensor, "data", property(read, assign)


def node_of(tensor: torch.Tensor) -> Any:
    """The node that gives it in the trace that is under way, if there is one."""
    mode: Any = proxy_tensor.get_proxy_mode()
    return proxy_tensor.get_proxy_slot(tensor, mode.tracer, None, lambda slot: slot.proxy.node)


def tensor_tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    return [module._parameters, module._buffers]


def buffer_table(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def buffer_hooks() -> dict[int, Any]:
    """Those that are called whenever any module's buffer is assigned."""
    return torch.nn.modules.module._global_buffer_registration_hooks


def result_hooks(module: torch.nn.Module) -> dict[int, Any]:
    return module._forward_hooks


def member_tables(modules: Sequence[torch.nn.Module]) -> list[dict[str, Any]]:
    """The tables of submodules, for those modules that have any."""
    return [module._modules for module in modules if module._modules]


def tensor_entries(root: torch.nn.Module) -> list[tuple[dict[str, Any], str]]:
    """Where the module and its submodules hold a tensor, as a table and a key."""
    tables = (t for m in root.modules() for t in (*tensor_tables(m), vars(m)))
    return [(t, key) for t in tables for key, x in t.items() if isinstance(x, torch.Tensor)]


def attribute_entries(gm: GraphModule) -> list[tuple[dict[str, Any], str]]:
    """Where each attribute that the graph reads is stored, as a table and a key."""
    entries = []
    for node in gm.graph.find_nodes(op="get_attr"):
        path, _, name = str(node.target).rpartition(".")
        owner = gm.get_submodule(path)
        tables = owner._parameters, owner._buffers, owner._modules, vars(owner)
        entries += [(table, name) for table in tables if name in table]
    return entries


def plain_call(module: torch.nn.Module) -> Callable[..., Any]:
    """Its hooks and its `forward`, whatever `replace_call` has put in their place."""
    return module._call_impl


def replace_call(module: torch.nn.Module, call: Callable[..., Any] | None) -> None:
    """Replaces the module's call, as `Module.compile` does. None restores it."""
    module._compiled_call_impl = call


def replaced_call(module: torch.nn.Module) -> Any:
    return module._compiled_call_impl


def input_layout(module: torch.nn.Module) -> Any:
    """How the example of an exported module nests its positional and keyword inputs."""
    return module._in_spec


def argument_layouts(layout: Any) -> list[Any]:
    """Splits the layout of a whole call into one for each parameter of `forward`."""
    positional, keywords = layout.children()
    return [*positional.children(), *keywords.children()]


def leaves_as_in(layouts: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
    """In the order of the example, as a compiled module reads a dict whatever its own order is.

    An argument that is nested otherwise gives None for each leaf.
    """
    leaves: list[Any] = []
    for layout, value in zip(layouts, arguments, strict=False):
        try:
            leaves += [value] if layout.is_leaf() else layout.flatten_up_to(value)
        except ValueError:
            leaves += [None] * layout.num_leaves
    return leaves


def inputs_in_order(gm: GraphModule, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The value of each of the graph's placeholders in a call, or None for one that is missing."""
    nesting = getattr(gm.graph._codegen, "pytree_info", None)  # torch.compile's graphs have none
    if nesting is None:
        return list(args)
    return leaves_of_call(argument_layouts(nesting.in_spec), nesting.orig_args, args, kwargs)


def leaves_of_call(
    layouts: Sequence[Any], names: Sequence[str], args: Sequence[Any], kwargs: Any
) -> list[Any]:
    """`names` are the parameters in order. One that the call leaves out counts as None."""
    return leaves_as_in(layouts, [*args, *map(kwargs.get, names[len(args) :])])


def hook_tables(modules: Sequence[torch.nn.Module]) -> list[dict[Any, Any]]:
    """The forward hooks of those modules, and those that apply to all modules."""
    every = torch.nn.modules.module
    own = (table for m in modules for table in (m._forward_pre_hooks, m._forward_hooks))
    return [every._global_forward_pre_hooks, every._global_forward_hooks, *own]


def is_exports_check(hook: Any) -> bool:
    """Whether it is one of the hooks with which an exported program's module checks its inputs."""
    return getattr(hook, "__module__", "") == "torch.export._unlift"


def is_being_traced() -> bool:
    """`torch.compiler.is_compiling` alone is also true while another thread compiles."""
    return torch.compiler.is_dynamo_compiling() or (
        torch.compiler.is_compiling() and torch._C._len_torch_dispatch_stack() > 0
    )


def is_intercepted() -> bool:
    """Whether this thread's operators are recorded or intercepted."""
    return bool(
        torch.compiler.is_dynamo_compiling()
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack()
    )


@contextlib.contextmanager
def on_this_thread(mode: TorchDispatchMode) -> Iterator[None]:
    """Entering the mode itself would also set flags that stop Dynamo on every thread."""
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def run_kernel(op: OpOverload, *args: Any) -> Any:
    """Runs the operator's kernel for the GPU, so that a dispatch mode sees only what that calls."""
    return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), *args)


# CUDA


def current_gpu() -> int:
    return torch._C._cuda_getDevice()


def device_synchronizers() -> list[tuple[Any, str]]:
    """The functions behind `torch.cuda.synchronize` and `torch.accelerator.synchronize`."""
    names = "_cuda_synchronize", "_accelerator_synchronizeDevice"
    return [(torch._C, name) for name in names if hasattr(torch._C, name)]


def begin_allocating_to(gpu: int, pool: Any) -> Callable[[], None]:
    """Sends this thread's allocations to a pool. The result gives up this use of the pool."""
    torch._C._cuda_beginAllocateCurrentThreadToPool(gpu, pool)
    return lambda: torch._C._cuda_releasePool(gpu, pool)


def end_allocating_to(gpu: int, pool: Any) -> None:
    torch._C._cuda_endAllocateToPool(gpu, pool)


def current_stream_handle(gpu: int) -> int:
    """The current stream's handle, without the microseconds of `torch.cuda.current_stream`."""
    return int(torch._C._cuda_getCurrentRawStream(gpu))


def keep_busy(device: torch.device) -> None:
    """Occupies the current stream of a GPU for about a millisecond."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda._sleep(2_000_000)  # type: ignore[no-untyped-call]


# torch.compile


def reset_dynamo() -> None:
    torch._dynamo.reset()


def forget_compiled_graphs() -> None:
    # Naming the backend to torch.compile can be what imports torch_tensorrt: nothing is stale yet.
    if not torch._guards.TracingContext.try_get():
        torch._dynamo.reset_code_caches()


def guard_on_value(source: Any) -> None:
    """Has Dynamo compile again when the Python value from that source changes."""
    guards = torch._dynamo.guards
    guards.install_guard(source.make_guard(guards.GuardBuilder.EQUALS_MATCH))


def limit_symbol(size: Any, most: int) -> None:
    """Gives an upper bound to a size that is one symbol and has none."""
    ranges, symbol = shape_env_of(size).var_to_range, expression_of(size)
    if symbol in ranges and ranges[symbol].upper > 2**62:
        ranges[symbol] = ValueRanges(ranges[symbol].lower, most)


def decomposition_of(op: OpOverload) -> Any:
    return torch._decomp.decomposition_table[op]


def in_dynamo_backend() -> bool:
    context = torch._guards.TracingContext.try_get()
    return context is not None and torch._guards.CompileContext.try_get() is not None


def example_of(size: Any, symbol: Any) -> int:
    """The example's value for one of the symbols in a size."""
    return int(shape_env_of(size).size_hint(symbol))


def guard_at_most(size: Any, most: int) -> None:
    """Has Dynamo compile again beyond that. The ranges stay as they were declared."""
    ranges = shape_env_of(size).var_to_range
    declared = dict(ranges)
    bool(size <= most)
    ranges.update(declared)

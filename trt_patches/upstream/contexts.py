"""More execution contexts for an engine of the Python runtime, from 2.13.

A CUDA graph is valid only while the context that it was captured from keeps its sizes. These
contexts share the engine's weights and kernel cache, and own no scratch memory.
"""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .versions import is_rtx

REFUSED_LAUNCH = "TensorRT could not launch the engine: its log says why"


def takes_other_contexts(engine_module: Any) -> bool:
    return hasattr(getattr(engine_module, "engine", None), "cuda_engine")


class Context:
    """Launches the engine of a module with one set of sizes."""

    def __init__(self, engine_module: Any) -> None:
        trt = importlib.import_module("tensorrt")
        self._module, self._engine = engine_module, engine_module.engine
        plan, managed = (
            self._engine.cuda_engine,
            trt.ExecutionContextAllocationStrategy.USER_MANAGED,
        )
        self._config = self._configured(managed) if is_rtx() else managed
        self._context = plan.create_execution_context(self._config)
        if self._context is None:
            raise RuntimeError("TensorRT could not create another execution context")
        self._sizes: dict[str, Tensor] = {}  # TensorRT reads them on the host at each launch
        self._side_stream = torch.cuda.Stream()
        self._nowhere = torch.empty(1, device="cuda")  # the address of an empty tensor

    def _configured(self, strategy: Any) -> Any:
        """The engine's own settings, except for a CUDA graph inside TensorRT-RTX."""
        holder, plan = self._engine._trt_runtime_config, self._engine.cuda_engine
        own = type(holder)(holder.settings.merge(cuda_graph_strategy="disabled"))
        own.ensure_initialized(plan)
        own._live.set_execution_context_allocation_strategy(strategy)
        self._kernel_cache = holder.settings.runtime_cache  # it must outlive the context
        return own._live

    def launch(self, inputs: Sequence[Any]) -> Any:
        """Does what the module's `forward` does, on the current stream."""
        engine, context = self._engine, self._context
        bound = self._bind(inputs)
        aliases = getattr(engine, "aliased_io", {})
        outputs = [
            bound[aliases[name][0]]
            if name in aliases
            else torch.empty(tuple(context.get_tensor_shape(name)), dtype=dtype, device="cuda")
            for name, dtype in zip(engine.out_binding_names, engine.output_dtypes, strict=True)
        ]
        for name, tensor in (*bound.items(), *zip(engine.out_binding_names, outputs, strict=True)):
            context.set_tensor_address(name, tensor.data_ptr() or self._nowhere.data_ptr())
        size = context.update_device_memory_size_for_shapes()
        scratch = torch.empty(max(size, 1), dtype=torch.uint8, device="cuda")
        context.set_device_memory(scratch.data_ptr(), scratch.numel())
        caller = torch.cuda.current_stream()
        # On the default stream TensorRT would wait for the GPU.
        stream = caller if caller.cuda_stream else self._side_stream
        if stream is not caller:
            stream.wait_stream(caller)
        is_launched = context.execute_async_v3(stream.cuda_stream)
        if stream is not caller:
            caller.wait_stream(stream)
        if not is_launched:
            raise RuntimeError(REFUSED_LAUNCH)
        return self._returned(outputs, aliases)

    def _bind(self, inputs: Sequence[Any]) -> dict[str, Tensor]:
        engine, bound = self._engine, {}
        given = zip(engine.in_binding_names, engine.input_dtypes, inputs, strict=True)
        for name, dtype, x in given:
            if engine.is_shape_inference_io[name]:
                if isinstance(x, Tensor):
                    raise RuntimeError(f"the size {name} would have to be read back from the GPU")
                if name not in self._sizes:
                    self._sizes[name] = torch.tensor([x], dtype=dtype, device="cpu")
                    # Only once: this may allocate on the GPU, which would end a capture.
                    self._context.set_tensor_address(name, self._sizes[name].data_ptr())
                continue
            if not isinstance(x, Tensor):
                shape = tuple(engine.cuda_engine.get_tensor_shape(name))
                x = torch.full(shape, x, dtype=dtype, device="cuda")
            if x.dtype != dtype or not self._context.set_input_shape(name, tuple(x.shape)):
                raise RuntimeError(f"the engine does not take {name} as {x.dtype} {list(x.shape)}")
            bound[name] = x.contiguous()
        return bound

    def _returned(self, outputs: list[Tensor], aliases: Any) -> Any:
        """Outputs that only stand for a write to an input come last, and are not returned."""
        names = self._engine.out_binding_names
        count = getattr(self._module, "num_user_outputs", None)
        if count is None:
            plain = [n for n, name in enumerate(names, 1) if name not in aliases]
            count = max(plain, default=len(names))
        return outputs[0] if count == 1 else tuple(outputs[:count])

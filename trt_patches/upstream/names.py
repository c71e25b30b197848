"""Where Torch-TensorRT and PyTorch keep each thing that we intercept or look up late."""

from __future__ import annotations

import functools
import importlib
import inspect
from typing import Any

from .versions import is_sure_to_have

_CONVERSION = "dynamo.conversion"
_PASSES = "dynamo.lowering.passes"

# Our name: module and attribute, below torch_tensorrt unless the module is torch's. Where there
# are several, the first found.
_PLACES = {
    "features": "_features:ENABLED_FEATURES",
    "defaults": "dynamo._defaults:",
    "device": "_Device:Device",
    "dtype": "_enums:dtype",
    "input": "_Input:Input",
    "settings": "dynamo._settings:CompilationSettings",
    "logger": "logging:_TRTLogger.log",
    # Entry points
    "compile": "_compile:compile",
    "convert_method": "_compile:convert_method_to_trt_engine",
    "cross_compile": "_compile:cross_compile_for_windows",
    "save": "_compile:save",
    "load": "_compile:load",
    "dynamo.compile": "dynamo._compiler:compile",
    "dynamo.convert": "dynamo._compiler:convert_exported_program_to_serialized_trt_engine",
    "dynamo.cross_compile": "dynamo._compiler:cross_compile_for_windows",
    "mutable_module": (
        "dynamo.runtime._MutableTorchTensorRTModule:MutableTorchTensorRTModule.__init__"
    ),
    "input_specs": "dynamo.utils:prepare_inputs",
    "keyword_dims": "dynamo._tracer:get_dynamic_shapes_kwargs",
    "example_inputs": "dynamo.utils:get_torch_inputs",
    "tracer": "dynamo._tracer:",
    "argument_dims": "dynamo._tracer:get_dynamic_shapes_args",
    "input_dims": "dynamo._tracer:get_dynamic_shapes",
    "backend_options": "dynamo.backend.backends:parse_dynamo_kwargs",
    "backend": "dynamo.backend.backends:_pretraced_backend",
    "backends": "dynamo.backend.backends:",
    "sizes_from_tensors": f"{_PASSES}.remove_sym_nodes:replace_symint_with_sym_size",
    "strip_clones": f"{_PASSES}.fold_get_attr_item_calls:_remove_identity_ops",
    "item_source": f"{_PASSES}.fold_get_attr_item_calls:_get_actual_tensor",
    # Lowering
    "decompositions": "dynamo.lowering._decompositions:get_decompositions",
    "pre_lowering": f"{_PASSES}._aten_lowering_pass:pre_export_lowering",
    "post_lowering": f"{_PASSES}._aten_lowering_pass:post_lowering",
    "autocast": f"{_PASSES}.rule_based_autocast:rule_based_autocast",
    "autocast_classifier": f"{_PASSES}.nodeclassifier:NodeClassifier",
    "force_causal": f"{_PASSES}.force_causal_efficient_attention:force_causal_efficient_attention",
    "prove_causal": f"{_PASSES}.force_causal_efficient_attention:_prove_causal",
    "inline_attention": f"{_PASSES}.decompose_unsupported_attention:_inline_traced_decomp",
    "rewrite_complex": f"{_PASSES}.complex_graph_rewrite:complex_graph_detection",
    "retrace_complex": f"{_PASSES}.complex_decomposition_adapter:complex_decomposition_adapter",
    "rewrite_rms_norm": f"{_PASSES}.replace_fused_rms_norm:replace_fused_rms_norm",
    "rewrite_negative_bounds": (
        f"{_PASSES}.normalize_negative_slice_stop:apply_normalize_negative_slice_stop "
        f"{_PASSES}.normalize_negative_slice_stop:normalize_negative_slice_stop"
    ),
    "rewrite_slice_scatter": (
        f"{_PASSES}.decompose_dynamic_slice_scatter:decompose_dynamic_slice_scatter"
    ),
    "split_heads": f"{_PASSES}.split_sequence_first_attention_heads:_split_heads",
    "fuse_padding": f"{_PASSES}.fuse_pad_into_convolution:fuse_pad_into_convolution",
    "lift_buffers": "dynamo.lowering._buffer_lifting:lift_mutated_buffers",
    "will_alias": "dynamo.lowering._buffer_lifting:_kv_write_will_alias",
    # Partitioning and conversion
    "engine_inputs": "dynamo.partitioning.common:construct_submodule_inputs",
    "fast_partition": "dynamo.partitioning._adjacency_partitioner:partition",
    "global_partition": "dynamo.partitioning._global_partitioner:partition",
    "compile_module": "dynamo._compiler:compile_module",
    "may_skip_partitioning": "dynamo._compiler:_placeholders_are_engine_bindings",
    "size_range": "dynamo.utils:extract_var_range_info",
    "convert_module": "dynamo._compiler:convert_module",
    "converters": f"{_CONVERSION}._ConverterRegistry:DYNAMO_ATEN_CONVERTERS",
    "registry": f"{_CONVERSION}._ConverterRegistry:DYNAMO_CONVERTERS",
    "converter_entry": f"{_CONVERSION}._ConverterRegistry:ConverterSupport",
    "converter_lookup": f"{_CONVERSION}._ConverterRegistry:ConverterRegistry.__getitem__",
    "qualified_name": f"{_CONVERSION}._ConverterRegistry:ConverterRegistry.qualified_name_or_str",
    "interpreter": f"{_CONVERSION}._TRTInterpreter:TRTInterpreter",
    "branch_interpreter": f"{_CONVERSION}._SubgraphInterpreter:TRTSubgraphInterpreter",
    "run_node": f"{_CONVERSION}._TRTInterpreter:TRTInterpreter.run_node",
    "call_converter": f"{_CONVERSION}._TRTInterpreter:TRTInterpreter.call_function",
    "build_engine": f"{_CONVERSION}._TRTInterpreter:TRTInterpreter.run",
    "define_network": f"{_CONVERSION}._TRTInterpreter:TRTInterpreter._construct_trt_network_def",
    "unsupported": f"{_CONVERSION}._TRTInterpreter:UnsupportedOperatorException",
    "builder_config": f"{_CONVERSION}._TRTInterpreter:TRTInterpreter._populate_trt_builder_config",
    "constant": f"{_CONVERSION}.converter_utils:get_trt_tensor",
    "new_constant": f"{_CONVERSION}.converter_utils:create_constant",
    "cast": f"{_CONVERSION}.converter_utils:cast_trt_tensor",
    "broadcast": f"{_CONVERSION}.converter_utils:broadcast_to_same_shape",
    "prepend_ones": f"{_CONVERSION}.converter_utils:prepend_ones",
    "plugin_is_loaded": f"{_CONVERSION}.aten_ops_converters:_scatter_add_plugin_available",
    "makes_uint8": f"{_CONVERSION}.converter_utils:makes_uint8_tensor",
    "promote_choices": f"{_CONVERSION}.converter_utils:promote_trt_tensors_to_same_dtype",
    "output_dtypes": f"{_CONVERSION}._conversion:infer_module_output_dtypes",
    "recorded_dtype": "dynamo.utils:unwrap_tensor_dtype",
    "torch_device": "dynamo.utils:to_torch_device",
    # After compiling
    "run_engine": (
        "dynamo.runtime._TRTEngine:TRTEngine.execute "
        "dynamo.runtime._PythonTorchTensorRTModule:PythonTorchTensorRTModule.forward"
    ),
    "bind_inputs": (
        "dynamo.runtime._TRTEngine:TRTEngine.setup_input_tensors "
        "dynamo.runtime._PythonTorchTensorRTModule:PythonTorchTensorRTModule.setup_input_tensors"
    ),
    "call_engine": "dynamo.runtime._TorchTensorRTModule:TorchTensorRTModule.forward",
    "choose_cache": (
        "dynamo.runtime._TorchTensorRTModule:TorchTensorRTModule._resolve_runtime_cache"
    ),
    "loads_engines_later": "dynamo.runtime._offloaded_engines:defer_engine_setup_to_load",
    "runtime_cache": "runtime._runtime_cache:RuntimeCache",
    "runtime_settings": "runtime._runtime_config:RuntimeSettings",
    "send_settings": "runtime._runtime_config:_send_settings_to_engine",
    "cache_key": "dynamo._engine_cache:BaseEngineCache.get_hash",
    "exporter": "dynamo._exporter:",
    "export_without_tracing": "dynamo._exporter:create_trt_exp_program",
    "cuda_graph_module": "runtime._cudagraphs:get_cuda_graph_module",
    "cuda_graph_state": "runtime._cudagraphs:",
    # PyTorch
    "compile_lock": "torch._dynamo.convert_frame:compile_lock",
    "fake_dispatch": "torch._subclasses.fake_tensor:FakeTensorMode.dispatch",
    "functional_tensor": "torch._subclasses.functional_tensor:FunctionalTensor.__new__",
    "elementwise_layout": "torch._prims_common:compute_elementwise_output_logical_to_physical_perm",
    "is_contiguous": "torch._prims_common:check_contiguous_sizes_strides",
    "is_dense": "torch._prims_common:_is_non_overlapping_and_dense_or_false",
    "is_channels_last": "torch._prims_common:is_channels_last_contiguous_2d",
    "memory_format": "torch._prims_common:suggest_memory_format",
    "prove_guards": "torch._export.non_strict_utils:produce_guards_and_solve_constraints",
    "copy_record": "torch._meta_registrations:meta_copy_",
    "pooled_size": "torch._meta_registrations:pooling_output_shape_pad_lr",
    "fix_size": "torch.fx.experimental.sym_node:SymNode.guard_int",
    "fix_float": "torch.fx.experimental.sym_node:SymNode.guard_float",
    "graph_call": "torch.fx.graph_module:_WrappedCall.__call__",
    "export_program": "torch.export._trace:_export",
    "save_program": "torch.export:save",
    "load_program": "torch.export:load",
    "program_module": "torch.export.exported_program:ExportedProgram.module",
    "mutable_dialect": "torch._export.verifier:TrainingIRVerifier",
    "torchscript_converter": "torch._export.converter:TS2EPConverter",
}

# The first release that has it, where that is not the first that we support.
_SINCE = {
    "force_causal": "2.11",
    "strip_clones": "2.12",
    "item_source": "2.12",
    "plugin_is_loaded": "2.12",
    "rewrite_negative_bounds": "2.13",
    "runtime_cache": "2.13",
    "runtime_settings": "2.13",
    "send_settings": "2.15",
    "rewrite_slice_scatter": "2.14",
    "fuse_padding": "2.14",
    "retrace_complex": "2.14",
    "lift_buffers": "2.14",
    "will_alias": "2.14",
    "choose_cache": "2.13",
    "split_heads": "2.15",
    "makes_uint8": "2.15",
    "prove_causal": "2.15",
    "inline_attention": "2.15",
    "may_skip_partitioning": "2.15",
    "branch_interpreter": "2.15",
    "loads_engines_later": "2.15",
}


def hook(name: str) -> Any:
    """The object, or a LookupError that says where it should have been."""
    for place in _PLACES[name].split():
        module, _, path = place.partition(":")
        module = module if module.startswith("torch.") else f"torch_tensorrt.{module}"
        try:
            found = importlib.import_module(module)
            return functools.reduce(getattr, path.split(".") if path else (), found)
        except (ImportError, AttributeError):
            continue
    raise LookupError(f"{module}.{path} has moved")


def has(name: str) -> bool:
    """Whether the source has it. If a release came with it and it is gone, this raises."""
    try:
        return hook(name) is not None
    except LookupError:
        if is_sure_to_have(_SINCE.get(name, "0.0")):
            raise
        return False


def signature(name: str) -> inspect.Signature:
    """An entry point's parameters, also where a feature check hides them in a closure."""
    function = inspect.unwrap(hook(name))
    for cell in function.__closure__ or ():
        if inspect.isfunction(cell.cell_contents):
            return inspect.signature(cell.cell_contents)
    return inspect.signature(function)

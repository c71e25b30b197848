"""The stages of one compile, in order.

Each names the upstream functions that it intercepts, and then the patches that join it. Where steps
wrap a function, the first is the outermost. Where they rewrite a graph, the first runs first.
"""

from .stage import Stage

# Wait for other compiles, pick the frontend, translate the options, export the model and fill in
# defaults.
ENTRY = Stage(
    "compile convert_method cross_compile mutable_module backend backend_options "
    "dynamo.compile dynamo.convert dynamo.cross_compile save",
    "threads weight_memory own_weights compile_record torchscript options tracing input_checks "
    "input_gradients returned_views attention_mask float32_sums size_ranges "
    "recurrences linalg_checks write_back self_check safety_net saving outer_autocast",
)

# Read the program as it was exported.
PREPARE = Stage("pre_lowering", "unused_results assertions recurrences write_back mixed_precision")

# Decompose operators. Only these patches change the same operators: attention, and the LSTM.
DECOMPOSE = Stage(
    "decompositions", "attention_shapes hidden_rows whole_attention recurrences decompositions"
)

# Read the graph as it was traced, before casts stand between its nodes.
NORMALIZE = Stage(
    "post_lowering",
    "linalg_checks assertions covariance outer_autocast alias fixed_sizes static_sizes "
    "attention_heads as_strided many_writes grouped_attention",
)
# Choose the types. A written value is cast back to the type of its tensor here.
PRECISION = Stage("post_lowering", "mixed_precision")
# From here on the graph is pure: it neither writes nor checks.
TAKE_WRITES_OUT = Stage("post_lowering", "write_back")
# From here on it holds only types that an engine can compute with.
REPRESENT = Stage("post_lowering", "complex_pairs uint8")
SPEED_UP = Stage(
    "post_lowering",
    "cache_reads experts grid_tables batch_norm patch_embedding stem embedding_bag",
)
# Break up what TensorRT compiles wrongly, before and after Torch-TensorRT's own passes.
GUARD = Stage("post_lowering", "gated_bias odd_heads single_rows convolution")
GUARD_LOWERED = Stage(
    "post_lowering",
    "long_chains double_reads rejoins own_residual bfloat16_epilogues early_reads padded_columns "
    "transposed_results product_epilogues pooling",
)
FINISH_LOWERING = Stage("post_lowering", "write_back float32_sums product_views weight_views")

BEFORE_STOCK_PASSES = NORMALIZE, PRECISION, TAKE_WRITES_OUT, REPRESENT, SPEED_UP, GUARD
AFTER_STOCK_PASSES = GUARD_LOWERED, FINISH_LOWERING

# Decide which nodes may be in an engine. One objection is enough, so the order does not matter.
PLACE = Stage("converter_lookup")
# Split the graph, and then choose how values pass between its parts.
PARTITION = Stage("fast_partition global_partition", "host_sizes channels_last")
# Have the graph split and its engines built. On the way out, innermost first: splice in what fell
# back, check against PyTorch, fix the partitions' inputs and outputs, put the writes back and keep
# the record.
ASSEMBLE = Stage(
    "compile_module convert_module size_range",
    "cuda_graphs compile_record tracing input_checks empty_inputs own_weights own_tensors "
    "write_back devices attention_bias partition_edges self_check launches safety_net convolution "
    "profiles",
)
# Define and build one network.
BUILD = Stage("build_engine", "safety_net build_errors")
# Adapt the operands or the results of one node's converter, or convert the node in its place.
CONVERT = Stage(
    "call_converter run_node",
    "safety_net half_scores float32_sums result_types convolution integer_inputs bias_inputs "
    "float32_attention float32_products attention_shapes causal_mask hidden_rows half_activations "
    "dynamic_products few_rows norm_rows",
)
# Call the compiled module.
RUN = Stage(
    "call_engine run_engine cuda_graph_module", "threads cuda_graphs write_back devices launches"
)
# Make a module of a program that was loaded, and give it what the compiled module had.
LOAD = Stage("program_module", "cuda_graphs input_checks write_back outer_autocast saving")

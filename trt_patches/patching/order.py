"""Which patch sees a call first, where several intercept one function.

Any subset of the patches is at least as right as stock. Only one fix takes two of them: that an
out-of-place cache write leaves its input alone. `write_back` tells which writes are meant for the
tensor, and `scatter` converts the rest. Without either, such nodes are stock's.
"""

from __future__ import annotations

# Each name, and why it comes before those below it.
OUTERMOST_FIRST = {
    "threads": "nothing of a compile may start before its turn",
    "compile_record": "it sees all that the others do",
    "torchscript": "it picks the frontend, and only the dynamo one has options to translate",
    "options": "the others read options by their modern names",
    "tracing": "it reads the inputs, which may have come as `input_signature`",
    "input_checks": "it reads the profiles as the others leave them",
    "empty_inputs": "the ranges that it widens hold for all that the others do with a graph",
    "attention_mask": "the default that it fills in is the user's own, as far as the rest can tell",
    "float32_sums": "likewise, and it converts a node whole before those below change its operands",
    "size_ranges": "whatever the others trace must not narrow a range either",
    "alias": "passes that follow data need not look through aliases",
    "as_strided": "it follows views as they were traced",
    "grouped_attention": "no cast stands between a repeat and its attention yet",
    "mixed_precision": "a written value is cast back to its tensor's type before it is taken out",
    "cuda_graphs": "it captures a module for which `write_back` has chosen a graph for each engine",
    "write_back": "the others see a graph without writes, and the writes go in after their changes",
    "cache_reads": "it needs a graph without writes, and its types are final",
    "complex_pairs": "the passes below know only real tensors",
    "uint8": "a write replayed in PyTorch needs the real type",
    "grid_tables": "it needs the final types, and the index_put that it adds is no write",
    "gated_bias": "its negations stand next to the activation, before any cast",
    "batch_norm": "it needs the final types, and those below see the convolution that it leaves",
    "pooling": "it needs the final types, and no pass above may take its average away",
    "own_residual": "it reads the graph as the passes below leave it, and stock drops no negation",
    "rejoins": "the passes above need not look through what it drops",
    "embedding_bag": "it marks nodes, which the passes above would make anew",
    "devices": "it moves the results of the engines that those below end with",
    "partition_edges": "it edits the partitioned graph as stock made it",
    "self_check": "it checks the engines that the safety net leaves, and those above see it mend",
    "launches": "the check sees its parts spliced in, and it splits before any build",
    "safety_net": "the others see its parts spliced in, and it sees what they make of a node",
    "result_types": "it mends a result after all changes to the operands",
    "static_sizes": "it reads operands as the graph has them",
    "convolution": "the types are final, and it casts operands that have their static sizes",
    "integer_inputs": "it shares no operator with those below",
    "float32_attention": "it makes no attention layer, so those below have nothing to mend",
    "float32_products": "it shares no operator with those below",
    "attention_shapes": "it makes no attention layer either",
    "causal_mask": "it changes the finished layer, and those below only its operands",
    "hidden_rows": "it leaves the query, the key and the value to attention_heads",
}


def rank(name: str) -> int:
    """For `Edits`. A patch that is not listed runs inside those that are."""
    names = list(OUTERMOST_FIRST)
    return (names.index(name) if name in names else len(names)) - len(names)

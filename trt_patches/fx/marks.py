"""Keys in the `meta` of a node or a module that one part of this library sets and another reads."""

REPLAYS_A_WRITE = "trt_patches_write"  # the node repeats a write of the model after the engines
CHECKS = "trt_patches_check"  # the node is part of a check that is to run after the engines
MOVES_A_RESULT = "trt_patches_move"  # the node only moves, copies or permutes a part's result
CARRIES_A_SIZE = "trt_patches_size"  # the node makes a vector whose length an engine reads
DECLINED = "trt_patches_declined"  # why the node runs in PyTorch
RECORD = "trt_patches"  # of a compiled module: what the patches did, in plain values
SPANS = "trt_patches_spans"  # of a compiled module: the least and greatest value of each symbol
WRITES = "trt_patches_writes"  # of a compiled module: places of the inputs that it writes to
STATE = "trt_patches_state"  # of a compiled module: names of the buffers that it writes to
SAMPLES = "trt_patches_samples"  # of a compiled module: a few calls with PyTorch's answers
LOADED = "trt_patches_loaded"  # of a module that was made from a program with a record
LEFT = "trt_patches_left"  # why this very node must run in PyTorch
CONVERTIBLE = "trt_patches_convertible"  # a converter took the node when it was last looked up
VIEW_IN_ATEN = "trt_patches_aten"  # the operator of a view that is spelt as in eager code
REGION = "trt_patches_region"  # of a compiled module for a part of the ranges: its `Served`
DECIDED = "trt_patches_decided"  # of a program that we exported, and whose guards we have tried
LOSES_STATE = "trt_patches_loses_state"  # in a program's meta["custom"]: why it is not its model

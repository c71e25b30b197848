"""Keys in `node.meta` that one part of this library sets and another reads."""

REPLAYS_A_WRITE = "trt_patches_write"  # the node repeats a write of the model behind the engines
DECLINED = "trt_patches_declined"  # why the node runs in PyTorch

import pytest
import torch
from support.harness import compile_model, rand

import trt_patches


def test_a_failed_build_names_the_node_and_tensorrts_message():
    def model(x):
        return x.relu()[:, -1:] * 2

    trt_patches.apply(skip="slice safety_net")
    with pytest.raises(
        trt_patches.ConversionError,
        match=r"(?s)could not build the engine: \w+.*aten.slice.Tensor\(float32",
    ):
        compile_model(
            model,
            (rand(2, 7, 4),),
            [{0: torch.export.Dim("b", max=8), 1: torch.export.Dim("n", min=2, max=9)}],
        )

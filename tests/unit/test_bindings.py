"""Every TensorRT name that we use is in standard TensorRT's bindings, or is guarded.

Those bindings cannot be imported without their libraries, so their binaries are searched.
`--bindings DIR` names a folder into which one release of them was unpacked.
"""

import ast
import inspect
import sys
from pathlib import Path

import pytest
from support.harness import ROOT, evaluator

pytestmark = pytest.mark.once

# Each is reached only behind a test for it or for RTX, or after stock used it.
GUARDED = {
    "compute_precision",
    "ComputeCapability",
    "dynamic_shapes_kernel_specialization_strategy",
    "DynamicShapesKernelSpecializationStrategy",
    "EAGER",
    "create_runtime_config",
    "CausalMaskKind",
    "causal_kind",
    "LOWER_RIGHT",
    "UPPER_LEFT",
}


def used_names():
    """Attributes in our source that are in TensorRT's API: by name, so too many if anything."""
    bindings = sys.modules[evaluator.trt.ILayer.__module__]
    classes = [c for c in vars(bindings).values() if inspect.isclass(c)]
    theirs = {name for owner in (bindings, *classes) for name in vars(owner) if name[0] != "_"}
    used = set()
    for path in (ROOT / "trt_patches").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and (
                node.attr in theirs or ast.unparse(node).startswith("trt.")
            ):
                used.add(node.attr)
    return used - {"itemsize"}  # which we ask only of PyTorch's types


def test_the_names_are_found():
    assert {"add_cumulative", "zero_is_placeholder", "LINSPACE"} <= used_names()


def test_standard_tensorrt_has_them(request):
    folders = request.config.getoption("--bindings")
    if not folders:
        pytest.skip("needs --bindings")
    for folder in map(Path, folders):
        [binary] = folder.glob("tensorrt_bindings/tensorrt.so")
        strings = binary.read_bytes()
        missing = {name for name in used_names() if f"{name}\0".encode() not in strings}
        assert missing <= GUARDED, folder

"""`torch_tensorrt.save` needs only the module and a path, and never leaves half a file."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from trt_patches import upstream
from trt_patches.errors import PatchError
from trt_patches.fx.marks import RECORD
from trt_patches.patching.case import Case, Compile, length, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Arguments, Proceed, enter
from trt_patches.upstream.calls import inputs_of

from .flattening import can_flatten
from .program import as_program

PATCH = Patch(
    fault="`torch_tensorrt.save` needs example inputs, and then fixes the sizes that were dynamic. "
    "The file cannot be loaded without the classes of the model's outputs, and a save that fails "
    "destroys the file that was there.",
    fix="Builds the program from the compiled graph and its ranges, returns such classes as dicts, "
    "and replaces the file only once the new one is whole.",
    symptoms=(
        "however no inputs specs were provided",
        "Trying to create tensor with negative dimension",
    ),
)

_FOR_TRACING = "inputs", "arg_inputs", "kwarg_inputs", "dynamic_shapes", "retrace"


def _save(proceed: Proceed, call: Arguments) -> Any:
    given = call["module"]
    module: Any = getattr(given, "compiled_module", given)  # under CUDA graphs
    _refuse_several_parts(module)
    output_format = call.get("output_format", "exported_program")
    is_ours = output_format == "exported_program" and call.get("use_legacy_exporter") is None
    if is_ours and can_flatten(module):
        args, keywords = inputs_of(call)
        program = as_program(module, len(args) if args or keywords else None, keywords.keys())
        call = {k: v for k, v in call.items() if k not in _FOR_TRACING} | {"module": program}
    path = call.get("file_path")
    is_one_file = output_format in ("exported_program", "torchscript")
    if not (is_one_file and path and isinstance(path, (str, os.PathLike))):
        return proceed(call)
    with _replacing(Path(path).resolve()) as new:
        return proceed(call | {"file_path": str(new)})


def _refuse_several_parts(module: Any) -> None:
    parts = getattr(module, "meta", {}).get(RECORD, {}).get("parts", ())
    if len(parts) > 1:
        raise PatchError(
            "trt_patches: the model takes several paths over its ranges, and one saved program "
            "can have only one. Compile and save it for each of these ranges:"
            + "".join(f"\n  {part['sizes']}" for part in parts)
        )


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """The new file has the same name, since PyTorch's archive takes its own from there."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}: there is no folder {path.parent}")
    if path.exists() and not path.is_file():  # such as a pipe, which must stay what it is
        yield path
        return
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".saving-") as folder:
        yield (new := Path(folder, path.name))
        if path.exists():
            shutil.copymode(path, new)
        new.replace(path)


def install(edits: Edits) -> None:
    upstream.hook("mutable_dialect")
    enter(edits, ["save"], _save)


def _keeps_its_range(case: Case, compile: Compile) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        upstream.hook("save")(compile(case), f"{folder}/model.pt2")
        loaded = torch.export.load(f"{folder}/model.pt2").module()
    is_right = all(torch.allclose(loaded(x), case.model(x)) for [x] in case.samples)
    return None if is_right else "the loaded program gives other values"


def cases() -> list[Case]:
    in_pytorch = {"min_block_size": 9}  # so that the program loads and runs with no GPU too
    return [
        Case(
            "saving with no example inputs",
            lambda x: x * 2,
            rows(),
            length(64),
            in_pytorch,
            may_fall_back=True,
            inspect=_keeps_its_range,
        )
    ]

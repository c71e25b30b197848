"""`torch_tensorrt.save` needs only the module and a path, and never leaves half a file."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from trt_patches import upstream
from trt_patches.archive.record import ENTRY, add_parts
from trt_patches.errors import PatchError, one_line
from trt_patches.fx.marks import RECORD, SAMPLES
from trt_patches.patching import compilation
from trt_patches.patching.case import Case, Compile, length, rows
from trt_patches.patching.edits import Edits
from trt_patches.patching.patch import Patch
from trt_patches.pipeline import Arguments, Proceed, around, enter
from trt_patches.upstream.calls import inputs_of

from . import loading
from .answers import samples_of
from .describing import record_of
from .flattening import can_flatten
from .program import as_program

PATCH = Patch(
    fault="`torch_tensorrt.save` needs example inputs, and then fixes the sizes that were dynamic. "
    "The file cannot be loaded without the classes of the model's outputs, and a save that fails "
    "destroys the file that was there.",
    fix="Builds the program from the compiled graph and its ranges, returns such classes as dicts, "
    "and replaces the file only once the new one is whole. The file also gets a record with "
    "samples and kernels, from which a loaded module gets its checks and its CUDA graphs.",
    symptoms=(
        "however no inputs specs were provided",
        "Trying to create tensor with negative dimension",
    ),
)

_FOR_TRACING = "inputs", "arg_inputs", "kwarg_inputs", "dynamic_shapes", "retrace"


def _save(proceed: Proceed, call: Arguments) -> Any:
    given = call["module"]
    module: Any = getattr(given, "compiled_module", given)  # under CUDA graphs
    if loading.has_other_parts(module):
        raise PatchError(
            "trt_patches: this program was loaded with several parts, and saving it again would "
            "keep only the first. Copy its file instead"
        )
    output_format = call.get("output_format", "exported_program")
    is_ours = output_format == "exported_program" and call.get("use_legacy_exporter") is None
    if len(parts := getattr(module, "meta", {}).get(RECORD, {}).get("parts", ())) > 1:
        _require_programs(module, parts, is_ours)
        return _save_parts(proceed, call, module.parts)
    if not (is_ours and can_flatten(module)):
        return _write(proceed, call)
    args, keywords = inputs_of(call)
    program = as_program(module, len(args) if args or keywords else None, keywords.keys())
    record = {ENTRY: json.dumps(record_of(module, program), default=str)}

    def with_record(inner: Any, saved: Any, *args: Any, **kwargs: Any) -> Any:
        if saved is program:
            kwargs["extra_files"] = (kwargs.get("extra_files") or {}) | record
        return inner(saved, *args, **kwargs)

    with Edits() as edits:
        edits.intercept(upstream.hook("save_program"), with_record)
        kept = {key: value for key, value in call.items() if key not in _FOR_TRACING}
        return _write(proceed, kept | {"module": program})


def _write(proceed: Proceed, call: Arguments) -> Any:
    path = call.get("file_path")
    is_one_file = call.get("output_format", "exported_program") in (
        "exported_program",
        "torchscript",
    )
    if not (is_one_file and path and isinstance(path, (str, os.PathLike))):
        return proceed(call)
    with _replacing(Path(path).resolve()) as new:
        return proceed(call | {"file_path": str(new)})


def _require_programs(module: Any, parts: Sequence[Any], is_ours: bool) -> None:
    if any(part["runs_in"] != "engines" for part in parts):
        problem = "some of its sizes run in the model itself, which a file cannot hold"
    elif not (is_ours and all(map(can_flatten, module.parts))):
        problem = "several parts are saved only in the default format, as they were compiled"
    else:
        return
    raise PatchError(
        f"trt_patches: the model takes several paths over its ranges, and {problem}. Compile and "
        "save it for each of these ranges:" + "".join(f"\n  {part['sizes']}" for part in parts)
    )


def _save_parts(proceed: Proceed, call: Arguments, modules: Sequence[Any]) -> None:
    file = call["file_path"]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        first, *others = paths = [folder / f"{n or 'model'}.pt2" for n in range(len(modules))]
        for module, path in zip(modules, paths, strict=True):
            _save(proceed, call | {"module": module, "file_path": str(path)})
        add_parts(first, others)
        if isinstance(file, (str, os.PathLike)):
            new = stack.enter_context(_replacing(Path(file).resolve()))
            file = stack.enter_context(new.open("wb"))
        shutil.copyfileobj(stack.enter_context(first.open("rb")), file)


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


def _compile(proceed: Proceed, call: Arguments) -> Any:
    compiled = proceed(call)
    if isinstance(compiled, GraphModule) and _has_a_gpu() and not compilation.current().unchecked:
        try:
            with torch.inference_mode(False), torch.no_grad():
                compiled.meta[SAMPLES] = samples_of(call["exported_program"], compiled)
        except Exception as error:  # the module is of use without them
            compiled.meta[SAMPLES] = one_line(error)
    return compiled


def _has_a_gpu() -> bool:
    return torch.cuda.is_available()


def install(edits: Edits) -> None:
    upstream.hook("mutable_dialect")
    upstream.hook("save_program")
    enter(edits, ["save"], _save)
    enter(edits, ["dynamo.compile"], _compile)
    edits.intercept(upstream.hook("load_program"), loading.load)
    edits.intercept(upstream.hook("load"), loading.load_any)
    around(edits, "program_module", loading.module_of)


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

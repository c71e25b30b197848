"""`python -m trt_patches status FILE` and `python -m trt_patches verify FILE`."""

from __future__ import annotations

import contextlib
import importlib
import json
import sys
from pathlib import Path

from trt_patches.errors import PatchError, one_line

from . import record as stored


def _records_of(path: Path, is_thorough: bool) -> list[stored.Record]:
    """One for each part of the ranges."""
    if (record := stored.read(path, is_thorough)) is None:
        raise PatchError(
            f"trt_patches: {path} has no record. Save it with torch_tensorrt.save, with "
            "trt_patches 0.7 or later imported"
        )
    return [record, *filter(None, map(stored.read, stored.other_parts(path)))]


def status(path: Path, as_json: bool) -> bool:
    first, *others = _records_of(path, is_thorough=False)
    if as_json:
        rest = {"other_parts": [*map(stored.brief, others)]} if others else {}
        print(json.dumps(stored.brief(first) | rest, indent=2))
    else:
        print(*("\n".join(stored.lines(record)) for record in (first, *others)), sep="\n\n")
    return True


def verify(path: Path, as_json: bool) -> bool:
    records = _records_of(path, is_thorough=True)
    if reasons := [record["no_samples"] for record in records if not record["samples"]]:
        raise PatchError(f"trt_patches: {path} has no samples to verify: {reasons[0]}")
    with contextlib.redirect_stdout(sys.stderr):
        found = _problems(path, records)
    if as_json:
        print(json.dumps([{"inputs": name, "problems": some} for name, some in found], indent=2))
    else:
        print(*(f"{name}: {'; '.join(some) or 'ok'}" for name, some in found), sep="\n")
    return not any(some for _, some in found)


def _problems(path: Path, records: list[stored.Record]) -> list[tuple[str, list[str]]]:
    """Each sample is called often enough to be replayed as a CUDA graph too."""
    import torch

    from . import samples

    if any(record["engines"] for record in records):
        _require_a_gpu(path, records[0], torch.cuda.is_available())
        importlib.import_module("torch_tensorrt")
    program = torch.export.load(path)
    whole, found = program.module(), []
    for record, module in zip(records, getattr(whole, "parts", [whole]), strict=True):
        call = module, program.call_spec.in_spec, record["writes"] or ()
        for sample in record["samples"]:
            try:
                problems = [each for _ in range(3) for each in samples.problems(sample, *call)]
            except Exception as error:
                problems = [f"it raised {one_line(error)}"]
            found.append((sample["inputs"], list(dict.fromkeys(problems))))
    return found


def _require_a_gpu(path: Path, record: stored.Record, has_one: bool) -> None:
    if not has_one:
        gpu = record["environment"]["gpu"] or "that it was built for"
        raise PatchError(f"trt_patches: {path} needs the GPU {gpu}, and this process has none")

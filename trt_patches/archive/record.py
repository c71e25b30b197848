"""The record of a saved program: one JSON entry among the archive's extra files."""

from __future__ import annotations

import base64
import contextlib
import io
import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from trt_patches.environment import summary
from trt_patches.errors import PatchError

ENTRY = "trt_patches.json"
FORMAT = 1
_PARTS = "trt_patches_parts"
_ZIP = b"PK\x03\x04"
_BINDING = {"gpu": "GPU", "backend": "backend", "tensorrt": "TensorRT"}
_BINDING |= {"torch_tensorrt": "Torch-TensorRT"}

Record = dict[str, Any]


def packed(data: bytes) -> str:
    """PyTorch reads extra files as text."""
    return base64.b64encode(zlib.compress(data)).decode()


def unpacked(text: str) -> bytes:
    return zlib.decompress(base64.b64decode(text))


def name_of(file: Any) -> str:
    return os.fspath(file) if isinstance(file, (str, os.PathLike)) else "the saved program"


@contextlib.contextmanager
def _opened(file: Any) -> Iterator[IO[bytes]]:
    if isinstance(file, (str, os.PathLike)):
        with open(file, "rb") as stream:
            yield stream
        return
    position = file.tell()
    try:
        yield file
    finally:
        file.seek(position)


def read(file: Any, is_thorough: bool = False) -> Record | None:
    """None if the file has no record. `is_thorough` also tests every entry against its checksum."""
    with _opened(file) as stream:
        if stream.read(len(_ZIP)) != _ZIP:
            return None
        try:
            archive = zipfile.ZipFile(stream)
            if min((entry.header_offset for entry in archive.infolist()), default=1):
                raise zipfile.BadZipFile("its table of contents is missing")  # this is an inner one
            entries = [name for name in archive.namelist() if name.endswith(f"/extra/{ENTRY}")]
            if entries and is_thorough and (damaged := archive.testzip()):
                raise zipfile.BadZipFile(f"{damaged} does not match its checksum")
            record: Record | None = json.loads(archive.read(entries[0])) if entries else None
        except (zipfile.BadZipFile, ValueError) as error:
            raise PatchError(
                f"trt_patches: {name_of(file)} is cut short or damaged ({error}). Copy it again"
            ) from error
    if record and record["format"] > FORMAT:
        raise PatchError(
            f"trt_patches: {name_of(file)} has a record of format {record['format']}, from "
            f"trt_patches {record['environment']['trt_patches']}. This release reads formats up to "
            f"{FORMAT}, so upgrade it"
        )
    return record


def add_parts(file: Path, others: Sequence[Path]) -> None:
    """Puts the saved programs for the other parts of a range inside that of the first."""
    with zipfile.ZipFile(file, "a") as archive:
        root = archive.namelist()[0].partition("/")[0]
        for number, other in enumerate(others, 1):
            archive.write(other, f"{root}/{_PARTS}/{number}.pt2")


def other_parts(file: Any) -> Iterator[IO[bytes]]:
    """The files that `add_parts` has put in."""
    with _opened(file) as stream, zipfile.ZipFile(stream) as archive:
        for name in archive.namelist():
            if name.split("/")[1:-1] == [_PARTS]:
                yield io.BytesIO(archive.read(name))


def differences(record: Record, here: Mapping[str, Any]) -> list[str]:
    """Those between where it was saved and this process that can keep an engine from loading."""
    there = record["environment"]
    return [
        f"it is for the {label} {there[key] or 'none'}, and this process has {here[key] or 'none'}"
        for key, label in _BINDING.items()
        if there[key] != here[key]
    ]


def brief(record: Record) -> Record:
    """Without the bytes of samples and kernels."""
    return record | {
        "samples": [sample["inputs"] for sample in record["samples"]],
        "kernel_caches": [len(unpacked(cache)) for cache in record["kernel_caches"]],
    }


def lines(record: Record) -> Iterator[str]:
    compiled, short = record["compile"], brief(record)
    yield f"saved with {summary(record['environment'])}"
    yield from (f"input: {each}" for each in record["inputs"])
    yield f"engines: {len(record['engines'])}"
    yield from (f"in PyTorch: {call}: {why}" for call, why in compiled.get("pytorch_nodes", ()))
    yield f"changed by: {', '.join(compiled.get('changed_by', ())) or 'no patch'}"
    yield f"active patches: {', '.join(record['patches'])}"
    checked = compiled.get("self_check", {}).get("checked", ())
    yield f"self-check: {'; '.join(checked) or 'it did not run'}"
    yield from (f"sample: {sample}" for sample in short["samples"])
    yield f"kernel caches: {sum(short['kernel_caches'])} bytes"

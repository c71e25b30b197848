"""Values of options, as people write them."""

from __future__ import annotations

import re
from typing import Any

_PRECISIONS = {
    "fp32": "float float32 f32 fp32 single tf32 32 kfloat",
    "fp16": "half float16 f16 fp16 16 khalf",
    "bf16": "bfloat16 bf16 bfloat kbf16",
    "int8": "int8 i8 char qint8 kint8",
    "fp8": "fp8 f8 float8 float8e4m3fn",
    "fp4": "fp4 f4 float4 float4e2m1fnx2",
    "other": "double float64 f64 fp64 int int32 i32 long int64 i64 bool b uint8 u8",
}
_BY_SPELLING = {word: name for name, words in _PRECISIONS.items() for word in words.split()}
_TRUTH = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0", "none", ""), False
)


def several(value: Any) -> list[Any]:
    """The items of a collection or of a comma-separated string, or the value alone."""
    if isinstance(value, str):
        return [word for word in re.split(r"[,\s]+", value) if word]
    if isinstance(value, (set, frozenset, list, tuple)):
        return list(value)
    return [] if value is None else [value]


def flag(option: str, value: Any) -> bool:
    try:
        return _TRUTH[str(value).strip().lower()]
    except KeyError:
        raise ValueError(f"{option} must be True or False, not {value!r}") from None


def precisions(option: str, value: Any) -> set[str]:
    """Torch, Torch-TensorRT, TensorRT and NumPy types and strings, as "fp16" and the like."""
    found = set()
    for item in several(value):
        text = str(getattr(item, "name", getattr(item, "__name__", item)))
        word = re.sub(r"[^a-z0-9]", "", text.rpartition(".")[2].lower())
        if word not in _BY_SPELLING:
            raise ValueError(
                f"{option} has {item!r}, which is not fp32, fp16, bf16, int8, fp8 or fp4"
            )
        found.add(_BY_SPELLING[word])
    return found

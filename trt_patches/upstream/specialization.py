"""The kernels that TensorRT-RTX compiles for the sizes of a call."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from .versions import is_rtx


@contextlib.contextmanager
def without_delay(engine_modules: Iterable[Any]) -> Iterator[None]:
    """By default they are made in the background, and general kernels serve the first calls."""
    with contextlib.ExitStack() as stack:
        for module in engine_modules:
            settings: Any = getattr(module, "runtime_settings", None)  # from 2.13
            if (
                is_rtx()
                and settings
                and settings.dynamic_shapes_kernel_specialization_strategy == "lazy"
            ):
                stack.callback(setattr, module, "runtime_settings", settings)
                module.runtime_settings = settings.merge(
                    dynamic_shapes_kernel_specialization_strategy="eager"
                )
        yield

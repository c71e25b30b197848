"""Changes to another library that can be undone exactly."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import CodeType, FunctionType
from typing import Any

Wrapper = Callable[..., Any]  # called as wrapper(inner, *args, **kwargs)

_lock = threading.RLock()
_intercepted: dict[FunctionType, _Interception] = {}


class Edits(ExitStack):
    """The changes of one patch. `close()` undoes them, last first."""

    def __init__(self, rank: int = 0, name: str = "") -> None:
        super().__init__()
        self._rank, self.name = rank, name

    def intercept(self, function: Any, wrapper: Wrapper, outermost: bool = False) -> None:
        """Sends every call of `function` through `wrapper`.

        The function object itself is changed, so references taken earlier by `from x import f`
        are covered too. Wrappers of lower rank run outermost, and one wrapper that several
        patches ask for runs once.
        """
        if not isinstance(function, FunctionType):
            raise TypeError(f"{function!r} is not a plain function")
        entry = (-sys.maxsize if outermost else self._rank, wrapper)
        with _lock:
            if function not in _intercepted:
                _intercepted[function] = _Interception(function)
            _intercepted[function].add(entry)
        self.callback(_release, function, entry)

    def set(self, owner: Any, name: str, value: Any) -> None:
        self.callback(setattr, owner, name, vars(owner).get(name) or getattr(owner, name))
        setattr(owner, name, value)


def _release(function: FunctionType, entry: tuple[int, Wrapper]) -> None:
    with _lock:
        interception = _intercepted[function]
        interception.remove(entry)
        if not interception.entries:
            _intercepted.pop(function).restore()


class _Interception:
    def __init__(self, function: FunctionType) -> None:
        self.function = function
        self.entries: list[tuple[int, Wrapper]] = []
        self.attributes = dict(vars(function))
        self.original = FunctionType(
            function.__code__,
            function.__globals__,
            function.__name__,
            function.__defaults__,
            function.__closure__,
        )
        self.original.__kwdefaults__ = function.__kwdefaults__
        self.chain: Callable[..., Any] = self.original
        # In this order, a call from another thread works at each step.
        vars(function)["__signature__"] = inspect.signature(function)
        vars(function).setdefault("__wrapped__", self.original)
        function.__kwdefaults__ = {**(function.__kwdefaults__ or {}), "_interception": self}
        function.__code__ = _trampoline(len(function.__closure__ or ()))

    def add(self, entry: tuple[int, Wrapper]) -> None:
        self.entries.append(entry)
        self._link()

    def remove(self, entry: tuple[int, Wrapper]) -> None:
        self.entries.remove(entry)
        self._link()

    def restore(self) -> None:
        self.function.__code__ = self.original.__code__
        self.function.__kwdefaults__ = self.original.__kwdefaults__
        for name in {"__signature__", "__wrapped__"} - set(self.attributes):
            del vars(self.function)[name]

    def _link(self) -> None:
        ordered = dict.fromkeys(wrapper for _, wrapper in sorted(self.entries, key=lambda e: e[0]))
        chain: Callable[..., Any] = self.original
        for wrapper in reversed(ordered):
            chain = functools.partial(wrapper, chain)
        self.chain = chain


@functools.cache
def _trampoline(cells: int) -> CodeType:
    """Code that only forwards a call. Python wants as many free variables as it replaces."""
    names = "".join(f"cell{i}, " for i in range(cells))
    scope: dict[str, Any] = {}
    source = (
        f"def enclose({names}):\n"
        "    def intercepted(*args, _interception, **kwargs):\n"
        f"        if False: ({names})\n"
        "        return _interception.chain(*args, **kwargs)\n"
        "    return intercepted\n"
    )
    exec(compile(source, "<trt_patches>", "exec"), scope)
    code: CodeType = scope["enclose"](*range(cells)).__code__
    return code

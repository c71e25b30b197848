"""The places in which a model can keep something from one call to the next."""

from __future__ import annotations

import contextlib
import io
import logging
import pickle
import random
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from trt_patches.upstream.pytorch import hook_tables

from .objects import is_plain

_OF_ANY_MODULE = frozenset(vars(torch.nn.Module())) - {"training"}
_LIBRARIES = {"torch", "torch_tensorrt", "trt_patches", "numpy", "sympy", *sys.stdlib_module_names}
_LARGEST_ARRAY = 2**26  # in bytes, since it is copied to be compared
_COMPARED_BY_VALUE = bool, int, float, str, bytes, frozenset
_STREAMS = Iterator, random.Random, np.random.Generator, np.random.RandomState
_OPAQUE = *_COMPARED_BY_VALUE, type, ModuleType, torch.Tensor, logging.Logger


@dataclass(frozen=True, eq=False, slots=True)
class _Variable:
    """An entry of a module's globals, or an attribute of a class, a closure's cell or a slot."""

    owner: Any
    key: str

    def items(self) -> dict[Any, Any]:
        with contextlib.suppress(KeyError, AttributeError, ValueError):  # if it is unset
            if isinstance(self.owner, type):
                return {"": vars(self.owner)[self.key]}
            is_table = type(self.owner) is dict
            return {"": self.owner[self.key] if is_table else getattr(self.owner, self.key)}
        return {}

    def update(self, items: dict[Any, Any]) -> None:
        if type(self.owner) is dict:
            put_back(self.owner, {self.key: items[""]} if items else {}, [self.key])
        elif items:
            setattr(self.owner, self.key, items[""])
        else:
            delattr(self.owner, self.key)


class _Generators:
    """Python's and NumPy's own sources of random numbers, whose draws export makes constants."""

    @property
    def state(self) -> bytes:
        return pickle.dumps((random.getstate(), np.random.get_state()))

    @state.setter
    def state(self, state: bytes) -> None:
        pythons, numpys = pickle.loads(state)
        random.setstate(pythons)
        np.random.set_state(numpys)


Places = list[tuple[str, Any]]  # containers, each with its name


def items_of(container: Any) -> dict[Any, Any]:
    if isinstance(container, dict):
        skipped = _OF_ANY_MODULE if dict.__contains__(container, "_modules") else ()
        return {key: value for key, value in [*dict.items(container)] if key not in skipped}
    if isinstance(container, _Variable):
        return container.items()
    if isinstance(container, np.ndarray):
        return {"": container.tobytes()}
    if isinstance(container, set):
        return {"": frozenset(container)}
    if isinstance(container, _STREAMS):  # It does not show where it is, so it counts as changed.
        return {"": object()}
    return dict(enumerate(container))


def contents(places: Places) -> list[tuple[str, Any, dict[Any, Any]]]:
    """Each with what it holds now."""
    return [(name, container, items_of(container)) for name, container in places]


def differ(old: Any, new: Any) -> bool:
    return old is not new and not (type(old) is type(new) in _COMPARED_BY_VALUE and old == new)


def changed_keys(old: dict[Any, Any], new: dict[Any, Any]) -> list[Any]:
    return [key for key in {**old, **new} if differ(old.get(key), new.get(key))]


def put_back(container: Any, items: dict[Any, Any], keys: list[Any]) -> None:
    """Gives the container those of the items, and takes away the keys that are not among them."""
    if not keys or isinstance(container, _STREAMS):
        return
    if isinstance(container, (list, deque)):
        container.clear()
        container.extend(items.values())
    elif isinstance(container, set):
        container.clear()
        container.update(items[""])
    elif isinstance(container, np.ndarray):
        container[...] = np.frombuffer(items[""], container.dtype).reshape(container.shape)
    elif isinstance(container, _Variable):
        container.update(items)
    else:
        for key in keys:
            if key in items:
                container[key] = items[key]
            elif key in container:
                del container[key]


def joined(owner: str, key: Any) -> str:
    return f"{owner}.{key}".strip(".")


def own_places(model: torch.nn.Module) -> Places:
    """Those that a copy of the model has anew, with its modules' own dicts."""
    return inside((joined("self", name), vars(module)) for name, module in model.named_modules())


def shared_places(model: torch.nn.Module) -> Places:
    """The globals, closures and class attributes that its code names, which all copies share."""
    modules, code = [*model.modules()], _Code(model)
    values = [*modules, *(hook for table in hook_tables(modules) for hook in table.values())]
    values += _values(own_places(model))
    found: Places = []
    while values:
        places = inside(code.new_variables(values), code.is_its_object)
        found += places
        values = _values(places)
    return found + [("random", _Variable(_Generators(), "state"))] * code.may_draw


class _Code:
    """The user's code and that of the model's classes, as far as `forward` may reach it."""

    def __init__(self, model: torch.nn.Module) -> None:
        kinds = (kind for module in model.modules() for kind in type(module).__mro__)
        self._packages = {_package(kind.__module__) for kind in kinds}
        self._names = {"forward", "__call__"}
        self._owners: set[Any] = set()  # the classes and Python modules in which those are sought
        self._seen: set[tuple[int, str]] = set()

    @property
    def may_draw(self) -> bool:
        return not self._names.isdisjoint((*random.__all__, *np.random.__all__))

    def is_its_object(self, value: Any) -> bool:
        """A library's object, such as a queue, is left alone, since other threads use it too."""
        is_simple = isinstance(value, SimpleNamespace) or self._has(type(value).__module__)
        return is_simple and not isinstance(value, torch.nn.Module)

    def new_variables(self, values: list[Any]) -> Places:
        found: list[tuple[str, Any, str]] = []
        for value in values:
            if isinstance(value, ModuleType):
                self._owners.update([value] * self._has(vars(value).get("__name__")))
            kinds = (value if isinstance(value, type) else type(value)).__mro__
            self._owners.update(kind for kind in kinds if self._has(kind.__module__))
            for function in self._functions(value):
                self._names |= (used := _names(function.__code__))
                found += [(name, function.__globals__, name) for name in used]
                cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
                found += [
                    (function.__name__, function, key) for key in ("__defaults__", "__dict__")
                ]
                found += [(name, cell, "cell_contents") for name, cell in cells]
        for owner in self._owners:
            table = vars(owner) if isinstance(owner, ModuleType) else owner
            used = self._names.intersection(vars(owner))
            found += [(f"{owner.__name__}.{name}", table, name) for name in used]
        new = {(id(owner), key): (name, _Variable(owner, key)) for name, owner, key in found}
        unseen = new.keys() - self._seen
        self._seen |= unseen
        return [new[at] for at in unseen]

    def _functions(self, value: Any) -> list[FunctionType]:
        """They may be behind a method, a property or a library's decorator."""
        if isinstance(value, (MethodType, staticmethod, classmethod)):
            return self._functions(value.__func__)
        if isinstance(value, property):
            return self._functions(value.fget) + self._functions(value.fset)
        if not isinstance(value, FunctionType):
            return []
        is_its = self._has(value.__globals__.get("__name__"))
        return [value] if is_its else self._functions(vars(value).get("__wrapped__"))

    def _has(self, module: Any) -> bool:
        if (package := _package(module)) in _LIBRARIES:
            return False
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        return package in self._packages or not re.search("(site|dist)-packages", file)


def _is_models_object(value: Any) -> bool:
    is_users = _package(type(value).__module__) not in _LIBRARIES
    return is_users or is_plain(value) or isinstance(value, torch.nn.Module)


def inside(
    values: Iterable[tuple[Any, Any]], opens: Callable[[Any], bool] = _is_models_object
) -> Places:
    """The containers among those named values, inside them, and in the objects that it opens."""
    found: Places = []
    seen: dict[int, Any] = {}
    waiting = deque(values)
    while waiting:
        name, value = waiting.popleft()
        if isinstance(value, _OPAQUE) or id(value) in seen:
            continue
        seen[id(value)] = value
        if _is_container(value) or (opens is _is_models_object and _is_a_stream(value)):
            found.append((name, value))
            waiting.extend((joined(name, key), item) for key, item in items_of(value).items())
        if opens(value):
            slots = getattr(type(value), "__slots__", ())
            waiting.extend((joined(name, key), _Variable(value, key)) for key in slots)
            waiting.append((name, getattr(value, "__dict__", None)))
    return found


def _is_container(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        is_plain_data = value.flags.writeable and not value.dtype.hasobject
        return is_plain_data and 0 < value.nbytes <= _LARGEST_ARRAY
    return isinstance(value, (dict, list, tuple, deque, set, _Variable))


def _is_a_stream(value: Any) -> bool:
    return isinstance(value, _STREAMS) and not isinstance(value, io.IOBase)


def _package(module: Any) -> str:
    return str(module).partition(".")[0]


def _values(places: Places) -> list[Any]:
    return [value for _, container in places for value in items_of(container).values()]


def _names(code: CodeType) -> set[str]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)

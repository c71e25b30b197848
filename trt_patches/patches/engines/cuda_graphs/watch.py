"""Notices the changes to a module that its graphs would miss."""

from __future__ import annotations

import operator
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from trt_patches.patching.hooks import PreHook, StateHook
from trt_patches.pipeline.outline import engine_calls
from trt_patches.upstream import cudagraphs, pytorch


class Watch:
    def __init__(self, module: GraphModule) -> None:
        self.engines = [engine for _, engine in engine_calls(module)]
        parts = list(module.modules())
        self._attributes = [*map(vars, parts)]
        self._was_wrapped = self._is_wrapped()
        self._hooks = pytorch.hook_tables(parts)
        self.state_hooks = [hook for hook in self._all_hooks() if isinstance(hook, StateHook)]
        tables = [*self._hooks, *pytorch.member_tables(parts)]
        self._tables = [table.values() for table in tables if table]
        self._empty_tables = [table for table in tables if not table]
        graphs = [part for part in parts if isinstance(part, GraphModule)]
        entries = [(vars(e), name) for e in self.engines for name in cudagraphs.ENGINE_STATE]
        entries += [(vars(type(graph)), "forward") for graph in graphs]
        read = [entry for graph in graphs for entry in pytorch.attribute_entries(graph)]
        kept = [(table, name) for table, name in (*entries, *read) if name in table]
        self._owners, self._names = zip(*kept, strict=True)
        tensors = (table[name] for table, name in read if isinstance(table[name], Tensor))
        self.state = [tensor for tensor in tensors if tensor.layout == torch.strided]
        self._members, self._addresses = self._look(), [*map(Tensor.data_ptr, self.state)]

        self._counters = [*filter(None, map(cudagraphs.context_counter, self.engines))]
        self._counts = [count() for count in self._counters]

    def _all_hooks(self) -> list[Any]:
        return [hook for table in self._hooks for hook in table.values()]

    def _is_wrapped(self) -> bool:
        """Whether a module's `forward` has been replaced on the instance, as accelerate does."""
        return any(map(operator.contains, self._attributes, repeat("forward")))

    def _look(self) -> list[Any]:
        return [
            *map(operator.getitem, self._owners, self._names),
            *chain(*self._tables),
            *map(pytorch.replaced_call, self.engines),
        ]

    def keeps_its_memory(self) -> bool:
        """Whether a graph could still be launched, since this holds what has been replaced."""
        return [*map(Tensor.data_ptr, self.state)] == self._addresses

    def is_unchanged(self) -> bool:
        members = self._look()
        return (
            len(members) == len(self._members)
            and not any(self._empty_tables)
            and all(map(operator.is_, members, self._members))
            and self.keeps_its_memory()
            and [count() for count in self._counters] == self._counts
            and self._is_wrapped() == self._was_wrapped
        )

    def has_foreign_hooks(self) -> bool:
        """Our hooks and export's only check what a graph's key holds, or rebuild the result."""
        hooks = self._all_hooks()
        are_known = all(isinstance(h, PreHook) or pytorch.is_exports_check(h) for h in hooks)
        return self._was_wrapped or not are_known

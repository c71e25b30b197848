"""Decides for each call whether to run it as it is, to capture it or to replay its graph.

A capture runs no kernel and follows a real call, so no write is ever made twice or for nothing.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.fx import GraphModule

from trt_patches.errors import LOG, is_out_of_memory, one_line, warn
from trt_patches.fx.marks import WRITES
from trt_patches.patching.hooks import PreHook
from trt_patches.pipeline.outline import dynamic_engines
from trt_patches.upstream import cudagraphs, pytorch, specialization
from trt_patches.upstream.compiled import gpu_of
from trt_patches.upstream.contexts import takes_other_contexts
from trt_patches.upstream.turns import Turn, turn_at

from .calls import Call, Kind, call_of
from .capture import UNANSWERED, Arena, Capture, using
from .obstacles import is_harmless, obstacle
from .watch import Watch

_MOST_KINDS = 16  # that have graphs at one time
_MOST_ADDRESSES = 64  # sets of them that have graphs, in one kind
_MOST_COUNTED = 1024  # kinds, and sets of addresses in one kind
# Copying this many bytes takes about as long as the call of an engine, and as one more launch.
_BYTES_FOR_A_CALL, _BYTES_FOR_A_LAUNCH = 2**23, 2**18
_USUAL_LAUNCHES = 256  # until a capture has counted them
# The replays that pay for a capture, and for one with execution contexts of its own.
_PAYS, _PAYS_FOR_CONTEXTS = 8, 1000
_LAST_RENEWAL = 100  # seconds after a first capture, by when its kernels have been specialized

# By an engine's turn, the replayer that made its last call, and so set its context's sizes.
last_callers: WeakKeyDictionary[Turn, int] = WeakKeyDictionary()


class Replayer(PreHook):
    """Stands in for the call of a compiled module."""

    is_active = False  # whether the patch is applied

    def __init__(self, module: GraphModule) -> None:
        self._module, self._plain = module, pytorch.plain_call(module)
        self._is_asked_for, self._engines_capture = cudagraphs.mode_queries()
        self._lock = threading.RLock()
        self._watch: Watch | None = None
        self._was_asked_for = self._is_blocked = False
        self._is_pure = False  # whether an outdated graph of it could be launched with no harm
        self._captured: OrderedDict[Kind, None] = OrderedDict()  # the last used comes last
        self._arena: Arena | None = None
        self._stream: Any = None  # on which the last call ran

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_active or pytorch.is_intercepted() or torch.is_autocast_enabled():
            return self._plain(*args, **kwargs)
        with self._lock:
            watch = self._watch
            if watch and self._is_pure and watch.keeps_its_memory():
                result = self._replay_at_once(args, kwargs, watch)
                if result is not UNANSWERED:
                    return result
            if not (watch and watch.is_unchanged()):
                watch = self._start_over()
            elif self._was_asked_for != self._is_asked_for():
                self._judge(watch)
            if not self._is_blocked:
                for hook in watch.state_hooks:
                    hook(self._module, args)
                if not self._turns and pytorch.current_gpu() == self._gpu:
                    return self._call(args, kwargs, watch.state)
                with contextlib.ExitStack() as stack:
                    if pytorch.current_gpu() != self._gpu:
                        stack.enter_context(torch.cuda.device(self._gpu))
                    for turn in self._turns:
                        stack.enter_context(turn)
                    return self._call(args, kwargs, watch.state)
        return self._plain(*args, **kwargs)

    def _replay_at_once(self, args: Any, kwargs: Any, watch: Watch) -> Any:
        """Looks for changes to the module while the GPU works. After one, the result is dropped."""
        call = call_of(args, kwargs)
        kind = self._kinds.get(call.key)
        if kind is None or kind.lost_weights or time.monotonic() >= kind.renewal:
            return UNANSWERED
        capture = kind.captures.get(kind.addresses(call.inputs))
        is_elsewhere = pytorch.current_gpu() != self._gpu
        if capture is None or is_elsewhere or torch.cuda.is_current_stream_capturing():
            return UNANSWERED
        result = capture.replay(call.inputs, watch.state, self._follow_the_last_call())
        if result is UNANSWERED or not watch.is_unchanged() or self._is_asked_for():
            return UNANSWERED
        for hook in watch.state_hooks:
            hook(self._module, args)
        return self._replayed(kind, args, result)

    def _start_over(self) -> Watch:
        while self._captured:
            self._drop()
        self._watch = watch = Watch(self._module)
        self._kinds: dict[Any, Kind] = {}
        self._patience, self._launches = 2, _USUAL_LAUNCHES
        self._judge(watch)
        return watch

    def _judge(self, watch: Watch) -> None:
        self._was_asked_for = self._is_asked_for()
        reason = "it has hooks" if watch.has_foreign_hooks() else None
        reason = reason or obstacle(self._module, self._was_asked_for)
        self._is_blocked, self._is_pure = bool(reason), False
        if reason:
            LOG.info("a module runs without a CUDA graph, since %s", reason)
            return
        dynamic = dynamic_engines(self._module)
        self._gpu = gpu_of(watch.engines[0])
        self._has_own_contexts = all(map(takes_other_contexts, watch.engines))
        self._resized = [] if self._has_own_contexts else [*map(turn_at, dynamic)]
        # Calls that go around the replayer use the same contexts as such graphs.
        self._turns = [] if self._has_own_contexts else [*map(turn_at, watch.engines)]
        self._changes_kernels = len(specialization.kinds_of(dynamic)) > 1
        # A module for which the user asks for graphs may have custom operators.
        is_known = self._has_own_contexts and not self._was_asked_for
        self._is_pure = is_known and is_harmless(self._module)

    def _call(self, args: Any, kwargs: Any, state: Sequence[Tensor]) -> Any:
        if torch.cuda.is_current_stream_capturing():
            return self._plain(*args, **kwargs)
        stream, call = self._follow_the_last_call(), call_of(args, kwargs)
        if call.key is None or (self._engines_capture() and not self._has_own_contexts):
            return self._plain(*args, **kwargs)
        kind = self._kinds.get(call.key)
        if self._resized and self._captured and not self._keeps_its_sizes(kind):
            self._drop()
        if kind is None or kind.lost_weights:
            return self._meet(call, args, kwargs)
        capture = kind.captures.get(addresses := kind.addresses(call.inputs))
        is_due = time.monotonic() >= kind.renewal if capture else self._counts(kind, addresses)
        if is_due and self._is_worth_it(kind):
            return self._run_and_capture(call, kind, state)
        if capture is None or capture.would_hide_overlap(call.inputs):
            return self._run(args, kwargs)
        result = capture.replay(call.inputs, state, stream)
        is_refused = result is UNANSWERED
        return self._run(args, kwargs) if is_refused else self._replayed(kind, args, result)

    def _replayed(self, kind: Kind, args: Any, result: Any) -> Any:
        self._captured.move_to_end(kind)
        kind.replays += 1
        for hook in pytorch.result_hooks(self._module).values():
            changed = None if pytorch.is_exports_check(hook) else hook(self._module, args, result)
            result = result if changed is None else changed
        return result

    def _follow_the_last_call(self) -> int:
        handle = pytorch.current_stream_handle(self._gpu)
        if self._stream is None or handle != self._stream.cuda_stream:
            stream = torch.cuda.current_stream()
            if self._stream is not None:
                stream.wait_stream(self._stream)
            self._stream = stream
        return handle

    def _keeps_its_sizes(self, kind: Kind | None) -> bool:
        """Where an engine has only one execution context, a graph lasts until its sizes change."""
        callers = map(last_callers.get, self._resized)
        return kind in self._captured and all(caller == id(self) for caller in callers)

    def _run(self, args: Any, kwargs: Any) -> Any:
        result = self._plain(*args, **kwargs)
        last_callers.update(dict.fromkeys(self._resized, id(self)))
        return result

    def _meet(self, call: Call, args: Any, kwargs: Any) -> Any:
        result = self._run(args, kwargs)
        if len(self._kinds) >= _MOST_COUNTED:
            self._kinds = {key: kind for key, kind in self._kinds.items() if kind in self._captured}
        leaves = pytorch.inputs_in_order(self._module, args, kwargs)
        written = {id(leaves[place]) for place in self._module.meta.get(WRITES, ())}
        kind = self._kinds[call.key] = Kind(call, result, written, self._gpu)
        self._counts(kind, kind.addresses(call.inputs))
        return result

    def _counts(self, kind: Kind, addresses: Any) -> bool:
        """Counts a call that has no graph, and says whether it has come often enough for one."""
        if len(kind.seen) >= _MOST_COUNTED:
            kind.seen.clear()
        kind.seen[addresses] += 1
        return kind.seen[addresses] >= self._patience

    def _is_worth_it(self, kind: Kind) -> bool:
        affordable = _BYTES_FOR_A_CALL + _BYTES_FOR_A_LAUNCH * self._launches
        return kind.is_suitable and (kind.copied_bytes <= affordable or self._was_asked_for)

    def _run_and_capture(self, call: Call, kind: Kind, state: Sequence[Tensor]) -> Any:
        if kind not in self._captured and len(self._captured) == _MOST_KINDS:
            self._drop()
        self._captured[kind] = None
        with using(kind.contexts if self._has_own_contexts else None):
            result = self._run(*call.arguments(call.inputs))
            try:
                self._capture(call, kind, state)
            except TimeoutError:
                pass  # the next call tries again
            except Exception as error:
                self._give_up(kind, error)
        last_callers.update(dict.fromkeys(self._resized, id(self)))
        if kind in self._captured and not self._is_worth_it(kind):
            self._discard(kind)
        return result

    def _capture(self, call: Call, kind: Kind, state: Sequence[Tensor]) -> None:
        """TensorRT-RTX specializes kernels in the background, so graphs are renewed for a while."""

        def forward(values: Sequence[Any]) -> Any:
            args, kwargs = call.arguments(values)
            return self._module.forward(*args, **kwargs)

        if None in kind.contexts.values():
            raise RuntimeError("an engine cannot have another execution context")
        if (now := time.monotonic()) >= kind.renewal:
            kind.captures.clear()
        self._arena = self._arena or Arena(self._gpu)
        with self._arena.capturing():
            capture = Capture(forward, call.inputs, kind.copied, state)
        kind.captures[kind.addresses(call.inputs)], self._launches = capture, capture.launches
        if len(kind.captures) > _MOST_ADDRESSES:
            kind.captures.popitem(last=False)
            kind.seen.clear()
            self._patience *= 2
        kind.first_capture = min(kind.first_capture, now)
        age = now - kind.first_capture
        is_young = self._changes_kernels and age < _LAST_RENEWAL
        kind.renewal = now + max(1, age) if is_young else math.inf

    def _give_up(self, kind: Kind, error: Exception) -> None:
        kind.is_suitable = False
        self._discard(kind)
        cause = one_line(error.__context__ or error)
        LOG.info("a call runs without a CUDA graph: %s", cause)
        if is_out_of_memory(error):  # other sizes may fit
            return
        self._is_blocked, self._is_pure = True, False
        if self._was_asked_for:
            cudagraphs.capture_each_engine()
            self._was_asked_for = False
            warn(f"this module cannot be one CUDA graph, so each engine gets its own. {cause}")

    def _discard(self, kind: Kind) -> None:
        """Its memory is given back too, unless other graphs share it."""
        self._stream.synchronize()
        del self._captured[kind]
        kind.forget()
        self._arena = self._arena if self._captured else None

    def _drop(self) -> None:
        """Drops the kind that was used longest ago. If it did not pay, the next waits longer."""
        kind, _ = self._captured.popitem(last=False)
        self._stream.synchronize()
        has_paid = kind.replays >= (_PAYS_FOR_CONTEXTS if kind.contexts else _PAYS)
        self._patience = max(2, self._patience // 2) if has_paid else self._patience * 2
        kind.forget()
        for other in self._kinds.values():
            other.seen.clear()

"""Which captured writes wait for which. Every operator counts as one node of the CUDA graph."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from trt_patches.patches.engines.cuda_graphs import driver
from trt_patches.patches.engines.cuda_graphs.writes import SideBySide

aten = torch.ops.aten


class Stream(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ends, self.waits = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        accumulates = op is aten.index_put_.default and args[3:] == (True,)
        for _ in range((not op.is_view) + accumulates):
            self.waits.append(sorted(self.ends))
            self.ends = [len(self.waits) - 1]
        return op(*args, **kwargs or {})


def put(target, new, accumulate=False):
    aten.index_put_.default(target, [AT], new, accumulate)


AT = torch.tensor([1])
CALLS = {  # with the nodes that each of its nodes waits for, up to one that comes after it
    "layers of one cache": (
        lambda x, new: [put(layer, new) for layer in x],
        [[], [0], [0], [0], [1, 2, 3]],
    ),
    "one layer twice": (lambda x, new: [put(x[0], new), put(x[0], new)], [[], [0], [1], [2]]),
    "a read of what was written": (
        lambda x, new: [put(x[0], new), put(x[1], x[0, 1])],
        [[], [0], [1], [2]],
    ),
    "a write to what was read": (
        lambda x, new: [put(x[0], x[1, 1]), aten.copy_.default(x[1], new)],
        [[], [0], [1], [2]],
    ),
    "work in between": (
        lambda x, new: [put(x[0], new), put(x[1], new * 2)],
        [[], [0], [1], [2], [3]],
    ),
    "a write of two kernels": (
        lambda x, new: [put(x[0], new), put(x[1], new, True), put(x[2], new)],
        [[], [0], [0], [2], [1, 3], [4]],
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_write_waits_only_for_what_it_must(name, monkeypatch):
    (call, waits), stream = CALLS[name], Stream()
    monkeypatch.setattr(driver, "progress", lambda: (len(stream.waits), stream.ends))
    monkeypatch.setattr(driver, "follow", lambda nodes: setattr(stream, "ends", nodes))
    x, new = torch.zeros(3, 4, 2), torch.ones(2)
    with stream, SideBySide():
        call(x, new.neg())
        x.sum()
    assert stream.waits == waits

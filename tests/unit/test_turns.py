import copy
import gc
import weakref

from trt_patches.upstream.turns import turn_at


class Wrapper:
    """Its engine is unhashable, and its shallow copy is like an engine module's deep one."""

    target_device_id = 0

    def __init__(self, engine):
        self.engine = engine


def test_modules_share_a_turn_exactly_if_they_share_an_engine():
    first, other, *without = Wrapper([]), Wrapper([]), Wrapper(None), Wrapper(None)
    assert turn_at(first) is turn_at(copy.copy(first))
    assert len({turn_at(module) for module in (first, other, *without)}) == 4


def test_a_turn_lasts_as_long_as_its_modules():
    twin = copy.copy(first := Wrapper([]))
    turn = weakref.ref(turn_at(first))
    assert turn_at(twin) is turn()
    del first
    assert turn() is not None
    del twin
    gc.collect()
    assert turn() is None

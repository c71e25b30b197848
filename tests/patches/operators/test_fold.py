import pytest
import torch
import torch.nn.functional as F
from support.harness import check, loose, rand

# The kernel, the dilation, the padding and the stride.
WINDOWS = {
    "overlapping": (3, 1, 1, 2),
    "side by side": (2, 1, 0, 2),
    "with gaps and a rest": (2, 1, 0, 3),
    "unlike in the two axes": ((3, 2), (1, 3), (2, 0), (1, 2)),
}
SIZE = 7, 9


def columns(kind, *lead, dtype=torch.float32):
    return rand(*F.unfold(torch.empty(*lead, 2, *SIZE), *WINDOWS[kind]).shape, dtype=dtype)


@pytest.mark.parametrize("kind", WINDOWS)
def test_windows_are_added_up(kind):
    samples = [(columns(kind, batch),) for batch in (3, 1)]
    check(lambda x: F.fold(x, SIZE, *WINDOWS[kind]), samples, [{0: loose(1, 4)}])


def test_one_image_in_half_precision_with_an_infinity():
    x = columns("overlapping", dtype=torch.float16)
    x[4, 5] = torch.inf
    check(lambda x: F.fold(x, SIZE, *WINDOWS["overlapping"]), [(x,)])

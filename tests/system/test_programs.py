"""A sample of the generated programs. `tests/run.py programs` takes any seeds."""

import pytest
from support.harness import self_checking
from system.programs.judge import judge

# Each of these was once wrong, crashed the builder, or died at its first call.
MISCOMPILED = [47, 101, 115, 127, 318, 5019, 40002, 40078, 40795, 41302]


@pytest.mark.once
@pytest.mark.parametrize("seed", [*MISCOMPILED, 0])
@pytest.mark.sample(4)
def test_a_program_is_right_with_nothing_to_mend(seed):
    with self_checking():
        verdict, detail = judge(seed)
    assert verdict == "ok", detail

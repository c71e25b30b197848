"""Patched operators inside torch.cond, which 2.15 converts into the engine."""

import torch
import torch.nn.functional as F
from support.harness import check, dim, rand, upstream


def test_patched_operators_in_both_branches():
    def model(x):
        return torch.cond(
            x.sum() > 0,
            lambda t: torch.where(t > 0, t.long(), 2**40).to(t.dtype).cumsum(1),
            lambda t: F.layer_norm(t, (8,)).cumsum(0),
            (x.tanh(),),
        ).clone()

    samples = [(rand(n, 8) + shift,) for n, shift in ((4, 2), (7, -2))]
    converts = upstream.has("branch_interpreter")
    check(model, samples, [{0: dim()}], ours="cumsum" * converts, pytorch=[] if converts else None)

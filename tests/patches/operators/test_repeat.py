import torch
from support.harness import check, dim, rand
from support.samples import BOTH, GRIDS


def test_repeat():
    def model(x):
        return x.repeat(2, 1, x.shape[0], 3), x[:1].repeat(x.shape[1], 2, 1)

    check(model, GRIDS, BOTH, ours="repeat")


def test_eight_axes():
    check(lambda x: x.repeat([2] * 8) + 1, [(rand(*[2] * 8),)], ours="repeat")


def test_a_mask_repeated_over_dynamic_frames_and_joined():
    def model(mask, video):
        batch, _, frames, _, _ = video.shape
        return torch.cat([video, mask.unsqueeze(2).repeat(batch, 1, frames, 1, 1)], 1)

    samples = [(rand(1, 1, 4, 6), rand(1, 3, n, 4, 6)) for n in (8, 1, 16)]
    check(model, samples, [None, {2: dim("frames", 1, 16)}], ours="repeat")

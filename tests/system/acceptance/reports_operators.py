"""Small cases modelled on public bug reports about other operators and entry points."""

import torch
import torch.nn.functional as F
from support.harness import upstream
from torch import nn

from .kit import Case, case, dim, in_pytorch

TF32 = 5e-3  # for float32 products of unit size


def rand(*shape: int, dtype: torch.dtype = torch.float32, seed: int = 0) -> torch.Tensor:
    """Normal noise that is the same on every run."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


@case
def rep_hash_bucket_of_large_ids():
    """Large hashed ids are folded into a table by a remainder."""
    ids = torch.tensor(
        [[2**62 + 12345, 7_000_000_000_000_000_001, 2**45 + 3], [-(2**61) - 77, 2**24 + 1, 5]]
    )
    return Case(lambda x: x % 100_003, [(ids,), (ids // 3,)], atol=0)


@case
def rep_masks_multiplied():
    """Two boolean masks are combined with a product."""

    def model(scores, valid):
        return scores.masked_fill((scores > 0) * valid, 0.0)

    return Case(model, [(rand(4, 6), rand(4, 6, seed=1) > 0)])


@case
@in_pytorch("_to_copy", only_if=not upstream.at_least("2.15"))
def rep_frame_returned_as_bytes():
    """A float image leaves the model as channels-last bytes."""

    def model(x):
        return (x.clamp(0, 1) * 255).to(torch.uint8).permute(0, 2, 3, 1)

    return Case(model, [(rand(1, 3, 6, 8),)])


@case
def rep_topk_of_a_vector():
    """The best few of a flat list of scores."""
    return Case(lambda x: tuple(x.sigmoid().topk(5)), [(rand(40),), (rand(40, seed=1),)])


@case
def rep_adaptive_pool_dynamic_image():
    """Adaptive pooling to a fixed grid from images of any size."""
    samples = [(rand(1, 4, h, w),) for h, w in ((12, 18), (9, 31), (24, 8))]
    sizes = ({2: dim("height", 8, 32), 3: dim("width", 8, 32)},)
    return Case(lambda x: F.adaptive_avg_pool2d(x.relu(), (3, 3)), samples, sizes)


@case
def rep_resize_back_to_input_size():
    """A strided branch is resized to the dynamic size of the input and added to it."""

    class Branch(nn.Module):
        def __init__(self):
            super().__init__()
            self.down = nn.Conv2d(4, 4, 3, stride=2, padding=1)

        def forward(self, x):
            return x + F.interpolate(self.down(x), size=x.shape[2:])

    samples = [(rand(b, 4, h, w),) for b, h, w in ((2, 16, 20), (3, 9, 31), (4, 24, 10))]
    sizes = ({0: dim("batch", 2, 4), 2: dim("height", 8, 32), 3: dim("width", 8, 32)},)
    return Case(Branch(), samples, sizes, atol=TF32)


@case
def rep_scale_factor_with_aligned_corners():
    """Bilinear enlargement by a fractional factor, with aligned corners, of images of any size."""

    def model(x):
        return F.interpolate(x, scale_factor=1.5, mode="bilinear", align_corners=True)

    samples = [(rand(1, 3, h, w),) for h, w in ((12, 16), (9, 21))]
    return Case(model, samples, ({2: dim("height", 8, 32), 3: dim("width", 8, 32)},))


@case
def rep_builtin_self_attention():
    """The stock multi-head attention module without biases or returned weights."""

    class Attend(nn.Module):
        def __init__(self):
            super().__init__()
            self.heads = nn.MultiheadAttention(64, 4, bias=False, batch_first=True)

        def forward(self, x):
            return self.heads(x, x, x, need_weights=False)[0]

    return Case(Attend(), [(rand(1, 24, 64),)], frontend="top", atol=TF32)


@case
def rep_keys_widened_by_tensor_count():
    """Keys and values are widened by a repeat count held in a tensor, then attended to."""

    def model(q, k, v):
        count = torch.tensor(q.shape[-1], device=q.device) // torch.tensor(
            k.shape[-1], device=q.device
        )
        k, v = (t.repeat_interleave(count, -1, output_size=q.shape[-1]) for t in (k, v))
        return F.scaled_dot_product_attention(q, k, v)

    sample = tuple(
        rand(1, 2, 12, width, dtype=torch.half, seed=s) for s, width in enumerate((32, 16, 16))
    )
    return Case(model, [sample])


@case
def rep_bidirectional_lstm():
    """A stacked two-way LSTM, which returns a nested tuple, through the top-level entry point."""
    lstm = nn.LSTM(6, 8, num_layers=2, batch_first=True, bidirectional=True)
    return Case(lstm, [(rand(1, 3, 6),)], frontend="top", atol=TF32)


@case
def rep_split_by_dynamic_lengths():
    """Two lists are joined, scaled, split again at their dynamic lengths and normalised apart."""

    def model(a, b):
        parts = (torch.cat([a, b]) * 2).split([a.shape[0], b.shape[0]])
        return [part.softmax(0) for part in parts]

    samples = [(rand(m), rand(n, seed=1)) for m, n in ((9, 4), (2, 17), (30, 30))]
    return Case(model, samples, ({0: dim("first", 2, 32)}, {0: dim("second", 2, 32)}))


@case
@in_pytorch("_local_scalar_dense mul")
def rep_length_read_from_a_tensor():
    """A number read out of a tensor, of which nothing is known when compiling, feeds more
    arithmetic.
    """

    def model(x, lengths):
        return x.relu() * lengths.max().item() + 1

    return Case(model, [(rand(3, 5), torch.tensor(n)) for n in ([2, 5, 3], [40, 1, 7])])


@case
@in_pytorch("clone permute view _reshape_copy")
def rep_nine_axes():
    """Patches are regrouped through a view with more axes than TensorRT can hold."""

    def model(x):
        blocks = (x + 1).view(2, 2, 2, 3, 2, 2, 2, 2, 2)
        return blocks.permute(0, 3, 6, 4, 7, 2, 1, 5, 8).reshape(48, 16) * 2

    return Case(model, [(rand(4, 2, 12, 8),)])


@case
@in_pytorch("cond linear sin", only_if=not upstream.at_least("2.15"))
def rep_branch_on_a_tensor():
    """A branch chosen by the data, with weights in one arm and work on both sides of it."""

    class Gate(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix = nn.Linear(8, 8)

        def forward(self, x):
            return torch.cond(x.mean() > 0, self.mix, torch.sin, (x.tanh(),)) + 1

    return Case(Gate(), [(rand(3, 8) + shift,) for shift in (2, -2)], atol=TF32)


@case
def rep_plain_flag_among_inputs():
    """A Python boolean sits in a dictionary of inputs, and the result is nested too."""

    def model(x, extra):
        y = x + extra["shift"]
        return {"value": y.relu() if extra["clip"] else y, "rest": (None, y.sum(1))}

    return Case(model, [(rand(3, 4), {"shift": rand(4, seed=1), "clip": True})], frontend="top")


@case
@in_pytorch("_fft_c2r _fft_r2c complex view_as_real")
def rep_filter_in_frequency_space():
    """A feature map goes to frequency space, has its two parts scaled and comes back."""

    def model(x):
        spectrum = torch.fft.rfft2(x.relu(), norm="ortho")
        damped = torch.complex(spectrum.real * 0.5, spectrum.imag * 0.25)
        return x + torch.fft.irfft2(damped, s=x.shape[-2:], norm="ortho")

    return Case(model, [(rand(1, 4, 8, 8),)])


@case
def rep_small_remainder_int32():
    """A divisor above the square root of int32's range."""
    return Case(
        lambda x: x % 50_000, [(torch.tensor([5, -5, 49_999, 123_456], dtype=torch.int32),)], atol=0
    )


@case
@in_pytorch("_to_copy", only_if=not upstream.at_least("2.15"))
def rep_image_bytes_rearranged():
    """A uint8 image is cropped, reordered and padded before it is cast."""

    def model(image):
        return F.pad(image[1:, :, [2, 1, 0]].permute(2, 0, 1).flip(2)[None], (1, 1)).float() / 255

    return Case(model, [(torch.randint(0, 256, (7, 8, 3), dtype=torch.uint8),)])


@case
@in_pytorch("_fft_r2c abs complex hypot view_as_real")
def rep_power_spectrogram():
    """The front end of a speech model."""

    def model(wave, window):
        power = torch.stft(wave, 64, 16, window=window, return_complex=True)[..., :-1].abs() ** 2
        return power.clamp(min=1e-2).log10()

    return Case(model, [(rand(2, 1024), torch.hann_window(64))], atol=1e-2)

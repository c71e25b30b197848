"""Small cases modelled on public bug reports."""

import torch
import torch.nn.functional as F
from torch import nn

from .kit import Case, case, dim, in_pytorch


def rand(*shape: int, dtype: torch.dtype = torch.float32, seed: int = 0) -> torch.Tensor:
    """Normal noise that is the same on every run."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def distinct(count: int, below: int) -> torch.Tensor:
    """Shuffled indices with no repeats."""
    return torch.randperm(below, generator=torch.Generator().manual_seed(count))[:count].clone()


# ---- cumsum


@case
def rep_position_ids_from_padding():
    """Position ids counted over the tokens that are not padding, under torch.compile."""

    def model(tokens):
        real = (tokens != 1).to(torch.int32)
        return (real.cumsum(1).to(torch.int32) * real).to(torch.int64) + 1

    right_padded = torch.tensor([[5, 9, 4, 7, 1, 1, 1, 1]])
    return Case(model, [(right_padded,), (right_padded.flip(1),)], frontend="jit", atol=0)


@case
def rep_cumsum_large_integers():
    """Integer running totals stay exact beyond what float32 can count."""

    def lengths(rows):
        x = torch.ones(rows, 7, dtype=torch.int32)
        x[:, 0] = 2**25 + 1
        return (x,)

    return Case(
        lambda x: x.cumsum(1),
        [lengths(3), lengths(2), lengths(6)],
        ({0: dim("rows", 2, 8)},),
        atol=0,
    )


# ---- normalisation


@case
def rep_layer_norm_upcast_by_hand():
    """A layer norm the author forced to float32 stays float32 between half tensors."""

    def model(x):
        return F.layer_norm(x.to(torch.float32), (96,)).to(x.dtype) + 1

    return Case(model, [((rand(2, 6, 96) * 900 + 2000).half(),)])


@case
def rep_rms_norm_under_torch_compile():
    """The built-in RMS norm, whose decomposition adds epsilon in place, under torch.compile."""
    norm = nn.RMSNorm(48, eps=1e-6, dtype=torch.bfloat16)
    return Case(norm, [(rand(2, 7, 48, dtype=torch.bfloat16),)], frontend="jit")


# ---- index_put and its relatives


@case
def rep_mutated_buffer_is_returned():
    """A module returns the very buffer it has just written to."""

    class Memory(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", rand(6, 4, seed=9))

        def forward(self, x):
            self.rows[1:3] = x.tanh()
            return self.rows

    return Case(Memory(), [(rand(2, 4, seed=s),) for s in (1, 2)])


@case
def rep_cache_write_dynamic_batch():
    """An indexed write along time while the batch axis, which is not indexed, is dynamic."""

    def model(past, fresh, slots):
        past = past.clone()
        past[:, :, slots] = fresh
        return past

    batch = dim("batch", 2, 8)
    samples = [(rand(2, b, 12, 6), rand(2, b, 3, 6, seed=1), distinct(3, 12)) for b in (4, 2, 7)]
    return Case(model, samples, ({1: batch}, {1: batch}, None))


@case
def rep_index_add_dynamic_rows():
    """Expert outputs added back onto their tokens, with both row counts dynamic."""

    def model(tokens, owner, expert):
        return tokens.clone().index_add_(0, owner, expert)

    total, routed = dim("total", 2, 32), dim("routed", 2, 32)
    samples = [
        (rand(t, 16, dtype=torch.half), distinct(r, t), rand(r, 16, dtype=torch.half, seed=1))
        for t, r in ((10, 4), (3, 2), (25, 19))
    ]
    return Case(model, samples, ({0: total}, {0: routed}, {0: routed}))


@case
def rep_argmax_written_into_int64():
    """Argmax results, which TensorRT holds as int32, stored by index in an int64 tensor."""

    def model(history, slots, logits):
        return history.index_put((slots,), logits.argmax(-1))

    return Case(model, [(torch.full((9,), -1), distinct(4, 9), rand(4, 11))], atol=0)


@case
def rep_full_rank_mask_assignment():
    """Padding zeroed by assigning through a three-dimensional boolean mask."""

    def model(frames, lengths):
        steps = torch.arange(frames.shape[1], device=frames.device)
        padding = steps.view(1, -1, 1) >= lengths.view(-1, 1, 1)
        out = frames * 2
        out[padding.expand(frames.shape)] = 0
        return out

    frames = rand(3, 9, 8, dtype=torch.half)
    return Case(model, [(frames, torch.tensor(n)) for n in ([9, 4, 6], [9, 9, 9])], frontend="jit")


@case
def rep_masked_scatter_image_tokens():
    """Image features take the place of marked tokens in a text embedding."""

    def model(text, marked, image):
        return text.masked_scatter(marked[..., None].expand(text.shape), image)

    def sample(*places):
        marked = torch.zeros(1, 10, dtype=torch.bool)
        marked[0, list(places)] = True
        return rand(1, 10, 8, dtype=torch.half), marked, rand(3, 8, dtype=torch.half, seed=1)

    return Case(model, [sample(1, 2, 3), sample(0, 5, 9)])


# ---- scatter and slice assignment


@case
def rep_scatter_python_scalar():
    """A Python number scattered into a half tensor must not become float64."""
    where = torch.tensor([[4], [0], [2]])
    return Case(lambda x, i: x.scatter(1, i, 0.75), [(rand(3, 6, dtype=torch.half), where)])


@case
@in_pytorch("nonzero")
def rep_scatter_add_data_dependent_count():
    """A weighted histogram of however many entries pass a threshold."""

    def model(weights, labels):
        kept = (weights > 0).nonzero()[:, 0]
        return weights.new_zeros(4).scatter_add(0, labels[kept], weights[kept]) * 2

    return Case(model, [(rand(14, seed=s), torch.arange(14) % 4) for s in (1, 2)])


@case
def rep_interleaved_rotation_by_assignment():
    """Even and odd channels of an empty tensor filled by stepped slices, with dynamic length."""

    def model(x, angle):
        even, odd = x[..., ::2], x[..., 1::2]
        turned = torch.empty_like(x)
        turned[..., ::2] = even * angle.cos() - odd * angle.sin()
        turned[..., 1::2] = even * angle.sin() + odd * angle.cos()
        return turned

    length = dim("length", 2, 32)
    samples = [(rand(2, n, 12), rand(n, 6, seed=1)) for n in (7, 2, 20)]
    return Case(model, samples, ({1: length}, {0: length}))


# ---- dynamic slice, expand, repeat and arange


@case
def rep_video_rotary_table():
    """Rotary angles for time, rows and columns tiled over a dynamic number of frames."""

    def model(video):
        frames, rows, columns = video.shape[2:]
        ticks = torch.arange(24, device=video.device, dtype=torch.float32)
        rates = 100.0 ** -(torch.arange(0, 8, 2, device=video.device) / 8)
        by_time = (ticks[:frames, None] * rates).view(-1, 1, 1, 4).repeat(1, rows, columns, 1)
        by_row = (ticks[:rows, None] * rates).view(1, -1, 1, 4).repeat(frames, 1, columns, 1)
        by_column = (ticks[:columns, None] * rates).view(1, 1, -1, 4).repeat(frames, rows, 1, 1)
        angles = torch.cat([by_time, by_row, by_column], -1).reshape(-1, 12)
        return angles.cos(), angles.sin()

    return Case(model, [(rand(1, 2, t, 3, 5),) for t in (6, 2, 13)], ({2: dim("frames", 2, 16)},))


@case
def rep_learned_positions_sliced_and_repeated():
    """Learned position tables cut to a dynamic length and repeated over the other axis."""

    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.time = nn.Parameter(rand(20, 6, seed=1))
            self.space = nn.Parameter(rand(9, 6, seed=2))

        def forward(self, x):
            batch, frames, cells, _ = x.shape
            time = self.time[:frames].view(1, -1, 1, 6).repeat(batch, 1, cells, 1)
            space = self.space[:cells].view(1, 1, -1, 6).repeat(batch, frames, 1, 1)
            return x + time + space

    return Case(
        Positions(), [(rand(2, t, 4, 6),) for t in (5, 2, 14)], ({1: dim("frames", 2, 16)},)
    )


@case
def rep_query_expanded_over_history():
    """Expand keeps a dynamic batch with -1 while it stretches another axis to a dynamic length."""

    def model(query, history):
        wide = query[:, None].expand(-1, history.shape[1], -1)
        return torch.cat((wide, wide * history), 2)

    batch, length = dim("batch", 2, 16), dim("length", 2, 24)
    samples = [(rand(b, 5), rand(b, n, 5, seed=1)) for b, n in ((4, 7), (2, 2), (9, 20))]
    return Case(model, samples, ({0: batch}, {0: batch, 1: length}))


@case
def rep_slice_stop_beyond_dynamic_length():
    """A fixed slice end that lies beyond a dynamic length is clamped to that length."""
    # Export refuses a range that straddles the end, so every length stays below it.
    samples = [(rand(2, n),) for n in (10, 4, 25)]
    return Case(lambda x: x[:, 1:48] + 1, samples, ({1: dim("length", 3, 32)},))


@case
@in_pytorch("nonzero")
def rep_arange_data_dependent_start():
    """Positions that carry on from a count known only once the data is seen."""

    def model(seen):
        start = seen.nonzero().shape[0]
        return torch.arange(start, start + 5, device=seen.device) * 2

    return Case(model, [(torch.arange(12) < n,) for n in (4, 9)], atol=0)


@case
def rep_complex_rotary_then_scale():
    """A rotary embedding by complex multiplication, next to a multiplication by a Python float."""

    class Rotary(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("turns", torch.exp(1j * rand(7, 4, seed=1)))

        def forward(self, x):
            pairs = torch.view_as_complex(x.unflatten(-1, (4, 2)))
            return torch.view_as_real(pairs * self.turns).flatten(-2) * 0.35

    return Case(Rotary(), [(rand(2, 7, 8),)])


# ---- options


@case
def rep_half_requested_the_old_way():
    """A half model compiled with enabled_precisions, as scripts for older releases do."""

    def model(x, weight):
        return F.relu(F.linear(x, weight))

    samples = [(rand(4, 16, dtype=torch.half), rand(8, 16, dtype=torch.half, seed=1))]
    return Case(model, samples, options={"enabled_precisions": {torch.half}}, frontend="top")

"""The patched operators, one property of PyTorch's behaviour a case."""

import torch
import torch.nn.functional as F
from torch import nn

from .kit import Case, case, dim


@case
def cumsum_float32():
    return Case(lambda x: x.cumsum(1), [(torch.randn(4, 100),)])


@case
def cumsum_float16_long():
    return Case(lambda x: x.cumsum(-1), [(torch.rand(2, 4096).half(),)], atol=8.0)


@case
def cumsum_bfloat16():
    return Case(lambda x: x.cumsum(0), [(torch.randn(16, 3).bfloat16(),)])


@case
def cumsum_bool():
    return Case(lambda x: x.cumsum(1), [(torch.rand(3, 50) > 0.5,)])


@case
def cumsum_int32_widens():
    return Case(lambda x: x.cumsum(0), [(torch.full((6,), 2**30, dtype=torch.int32),)])


@case
def cumsum_int64_exact():
    return Case(lambda x: x.cumsum(1), [(torch.randint(2**40, 2**41, (2, 9)),)])


@case
def cumsum_dtype_argument():
    return Case(lambda x: x.cumsum(1, dtype=torch.float16), [(torch.rand(3, 50) > 0.5,)])


@case
def cumsum_dynamic_axis():
    return Case(
        lambda x: x.cumsum(0), [(torch.randn(n, 6),) for n in (7, 2, 16)], ({0: dim("n", 2, 64)},)
    )


@case
def cumsum_dynamic_other_axis_int():
    return Case(
        lambda x: (x > 0).long().cumsum(1),
        [(torch.randn(n, 6),) for n in (7, 2, 16)],
        ({0: dim("n", 2, 64)},),
    )


@case
def layer_norm_no_affine():
    return Case(
        lambda x: F.layer_norm(x, (6,)),
        [(torch.randn(n, 6),) for n in (7, 2, 16)],
        ({0: dim("n", 2, 64)},),
    )


@case
def layer_norm_two_axes_bfloat16():
    return Case(nn.LayerNorm((5, 8)).bfloat16(), [(torch.randn(3, 5, 8).bfloat16() * 50,)])


@case
def layer_norm_no_bias_dynamic():
    return Case(
        nn.LayerNorm(6, bias=False),
        [(torch.randn(n, 6),) for n in (7, 2, 16)],
        ({0: dim("n", 2, 64)},),
    )


@case
def layer_norm_weights_are_inputs():
    return Case(
        lambda x, w, b: F.layer_norm(x, (8,), w, b),
        [(torch.randn(3, 8), torch.randn(8), torch.randn(8))],
    )


@case
def layer_norm_mean_and_rstd_outputs():
    return Case(lambda x: torch.native_layer_norm(x, [8], None, None, 1e-5), [(torch.randn(3, 8),)])


@case
def layer_norm_dynamic_normalized_axis():
    return Case(
        lambda x: F.layer_norm(x, x.shape[1:]),
        [(torch.randn(3, n),) for n in (7, 2, 16)],
        ({1: dim("n", 2, 64)},),
    )


@case
def layer_norm_float32_large_mean():
    return Case(nn.LayerNorm(512), [(torch.randn(4, 512) + 3000,)], atol=0.01)


@case
def rms_norm_float16_large():
    return Case(nn.RMSNorm(512).half(), [((torch.randn(4, 512) * 3000).half(),)])


@case
def group_norm_float16_large():
    return Case(nn.GroupNorm(4, 16).half(), [((torch.randn(2, 16, 32, 32) * 3000).half(),)])


@case
def arange_dynamic_end():
    return Case(
        lambda x: torch.arange(x.shape[0], device=x.device),
        [(torch.randn(n, 6),) for n in (7, 2, 16)],
        ({0: dim("n", 2, 64)},),
    )


@case
def arange_dynamic_step_rounds_up():
    return Case(
        lambda x: torch.arange(0, x.shape[0], 3, device=x.device) + x[0, 0],
        [(torch.randn(n, 6),) for n in (7, 4, 15)],
        ({0: dim("n", 4, 64)},),
    )


@case
def arange_dynamic_negative_step():
    return Case(
        lambda x: torch.arange(x.shape[0] - 1, -1, -2, device=x.device) + x[0, 0],
        [(torch.randn(n, 6),) for n in (7, 4, 15)],
        ({0: dim("n", 4, 64)},),
    )


@case
def arange_dynamic_float_dtype():
    return Case(
        lambda x: torch.arange(x.shape[0], dtype=torch.float32, device=x.device),
        [(torch.randn(n, 6),) for n in (7, 2, 16)],
        ({0: dim("n", 2, 64)},),
    )


@case
def arange_dynamic_bfloat16():
    return Case(
        lambda x: torch.arange(x.shape[0], dtype=torch.bfloat16, device=x.device) * 2,
        [(torch.randn(n, 6),) for n in (7, 2, 16)],
        ({0: dim("n", 2, 64)},),
    )


@case
def arange_dynamic_fractional():
    return Case(
        lambda x: torch.arange(0.5, x.shape[0], 0.25, device=x.device) + x[0, 0],
        [(torch.randn(n, 6),) for n in (7, 2, 16)],
        ({0: dim("n", 2, 64)},),
    )


@case
def slice_dynamic_tail():
    return Case(
        lambda x: x[1:] * 2, [(torch.randn(n, 6),) for n in (7, 4, 16)], ({0: dim("n", 4, 64)},)
    )


@case
def slice_dynamic_negative_start():
    return Case(
        lambda x: x[-2:] * 2, [(torch.randn(n, 6),) for n in (7, 2, 16)], ({0: dim("n", 2, 64)},)
    )


@case
def slice_dynamic_step():
    return Case(
        lambda x: x[::2] * 2, [(torch.randn(n, 6),) for n in (7, 6, 16)], ({0: dim("n", 6, 64)},)
    )


@case
def slice_table_to_dynamic_length():
    return Case(
        lambda t, x: t[: x.shape[0]] + x,
        [(torch.randn(64, 6), torch.randn(n, 6)) for n in (7, 2, 64)],
        (None, {0: dim("n", 2, 64)}),
    )


@case
def slice_table_from_negative_dynamic_start():
    return Case(
        lambda t, x: t[-x.shape[0] :] + x,
        [(torch.randn(65, 6), torch.randn(n, 6)) for n in (7, 2, 64)],
        (None, {0: dim("n", 2, 64)}),
    )


@case
def slice_static_axis_negative_start_other_dynamic():
    return Case(
        lambda x: x[:, -4:-1] * 2,
        [(torch.randn(n, 6),) for n in (7, 2, 16)],
        ({0: dim("n", 2, 64)},),
    )


@case
def slice_end_past_dynamic_size():
    return Case(
        lambda x: x[:100] * 2, [(torch.randn(n, 6),) for n in (7, 2, 16)], ({0: dim("n", 2, 64)},)
    )


@case
def slice_interleaved_rotation():
    return Case(
        lambda x: torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2),
        [(torch.randn(n, 6),) for n in (7, 2, 16)],
        ({0: dim("n", 2, 64)},),
    )


@case
def slice_assign_dynamic():
    def f(x):
        y = x.clone()
        y[1:] = x[:-1] * 2
        return y

    return Case(f, [(torch.randn(n, 6),) for n in (7, 4, 16)], ({0: dim("n", 4, 64)},))


@case
def slice_last_token_dynamic_batch_and_length():
    return Case(
        lambda x: x[:, -1:, :] * 2,
        [(torch.randn(*s, 4),) for s in ((2, 7), (5, 3))],
        ({0: dim("b", 2, 8), 1: dim("n", 2, 16)},),
    )


@case
def expand_to_dynamic():
    return Case(
        lambda r, x: r.expand(x.shape[0], -1) * 2,
        [(torch.randn(1, 6), torch.randn(n, 6)) for n in (7, 2)],
        (None, {0: dim("n", 2, 64)}),
    )


@case
def expand_new_leading_dynamic():
    return Case(
        lambda x: x.expand(x.shape[0], -1, -1) * 2,
        [(torch.randn(n, 6),) for n in (7, 2, 16)],
        ({0: dim("n", 2, 64)},),
    )


@case
def expand_bool_mask():
    return Case(
        lambda x: (x[:, 0] > 0)[None, None, :].expand(2, x.shape[0], -1).clone(),
        [(torch.randn(n, 6),) for n in (7, 2, 16)],
        ({0: dim("n", 2, 64)},),
    )


@case
def expand_computed_size_one():
    return Case(
        lambda x: x[-1:].expand(x.shape[0], 6) + x,
        [(torch.randn(n, 6),) for n in (7, 2, 16)],
        ({0: dim("n", 2, 64)},),
    )


@case
def repeat_dynamic_count():
    return Case(
        lambda x: x[:1].repeat(x.shape[0], 2),
        [(torch.randn(n, 6),) for n in (7, 2, 16)],
        ({0: dim("n", 2, 64)},),
    )


@case
def index_put_rows():
    def f(x, i, v):
        y = x.clone()
        y[i] = v
        return y

    return Case(f, [(torch.randn(9, 4), torch.randperm(9)[:3], torch.randn(3, 4))])


@case
def index_put_negative_indices():
    def f(x, i, v):
        y = x.clone()
        y[i] = v
        return y

    return Case(f, [(torch.randn(9, 4), torch.tensor([-1, 2, -9]), torch.randn(3, 4))])


@case
def index_put_columns_square_values():
    def f(x, i, v):
        y = x.clone()
        y[:, i] = v
        return y

    return Case(f, [(torch.randn(3, 9), torch.randperm(9)[:3], torch.randn(3, 3))])


@case
def index_put_middle_axis():
    def f(x, i, v):
        y = x.clone()
        y[:, i] = v
        return y

    return Case(f, [(torch.randn(2, 9, 4), torch.randperm(9)[:3], torch.randn(2, 3, 4))])


@case
def index_put_separated_indices():
    def f(x, i, j, v):
        y = x.clone()
        y[i, :, j] = v
        return y

    return Case(
        f, [(torch.randn(5, 4, 6), torch.randperm(5)[:3], torch.randperm(6)[:3], torch.randn(3, 4))]
    )


@case
def index_put_broadcast_indices():
    def f(x, i, j, v):
        y = x.clone()
        y[i[:, None], j] = v
        return y

    return Case(
        f, [(torch.randn(5, 6), torch.randperm(5)[:2], torch.randperm(6)[:3], torch.randn(2, 3))]
    )


@case
def index_put_mask_scalar():
    def f(x):
        y = x.clone()
        y[x > 0] = 0.5
        return y

    return Case(f, [(torch.randn(n, 4),) for n in (5, 9)], ({0: dim("n", 2, 64)},))


@case
def index_put_mask_rows():
    def f(x, m, v):
        y = x.clone()
        y[m] = v
        return y

    return Case(
        f, [(torch.randn(6, 4), torch.tensor([1, 0, 0, 1, 1, 0]).bool(), torch.randn(3, 4))]
    )


@case
def index_put_dynamic_free_axis():
    def f(x, i, v):
        y = x.clone()
        y[:, i] = v
        return y

    return Case(
        f,
        [
            (torch.randn(b, 9, 4), torch.randperm(9)[:n], torch.randn(b, n, 4))
            for b, n in ((2, 3), (5, 9))
        ],
        ({0: (b := dim("b", 1, 8))}, {0: (n := dim("n", 1, 9))}, {0: b, 1: n}),
    )


@case
def index_put_int64_values():
    def f(x, i, v):
        y = x.clone()
        y[i] = v
        return y

    return Case(
        f,
        [
            (
                torch.randint(2**40, 2**41, (9, 4)),
                torch.randperm(9)[:3],
                torch.randint(2**40, 2**41, (3, 4)),
            )
        ],
    )


@case
def index_put_accumulate_duplicates():
    return Case(
        lambda x, i, v: x.index_put((i,), v, accumulate=True),
        [(torch.randn(5, 4), torch.tensor([0, 3, 0, 0, 3, 1]), torch.randn(6, 4))],
    )


@case
def index_add_duplicates():
    return Case(
        lambda x, i, v: x.clone().index_add_(1, i, v),
        [(torch.randn(2, 5, 4), torch.tensor([0, 3, 0, 4]), torch.randn(2, 4, 4))],
    )


@case
def index_copy_into_input():
    return Case(
        lambda c, i, v: c.index_copy_(2, i, v).sum(2),
        [(torch.randn(2, 3, 16, 4), torch.tensor([5, 6]), torch.randn(2, 3, 2, 4))],
    )

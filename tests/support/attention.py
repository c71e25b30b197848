from contextlib import contextmanager

import torch

from trt_patches.patching.edits import Edits

from .harness import GPU


@contextmanager
def as_on_a_gpu():
    """On the CPU, makes attention trace to the operator that a GPU picks."""
    if GPU:
        yield
        return
    stock = torch.nn.functional.scaled_dot_product_attention

    def kernel(q, k, v, bias, logsumexp, dropout_p=0.0, is_causal=False, scale=None):
        out = stock(q, k, v, bias, is_causal=is_causal, scale=scale)
        return out, q.new_empty(0), torch.tensor(0), torch.tensor(0)

    def attention(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
        mask = attn_mask
        if mask is None or q.dim() != 4 or options.get("enable_gqa") or is_causal:
            return stock(q, k, v, mask, dropout_p, is_causal, **options)
        if mask.dtype == torch.bool:
            mask = torch.where(mask, 0.0, -torch.inf).to(q.dtype)
        bias = mask.expand(*q.shape[:-1], k.shape[-2])
        return torch.ops.aten._scaled_dot_product_efficient_attention(
            q, k, v, bias, False, scale=options.get("scale")
        )[0]

    with Edits() as edits, torch.library._scoped_library("aten", "IMPL") as library:
        edits.set(torch.nn.functional, "scaled_dot_product_attention", attention)
        library.impl("_scaled_dot_product_efficient_attention", kernel, "CPU")
        yield

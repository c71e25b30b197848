import pytest
import torch.nn.functional as F
from support.harness import RELEASE, check, dim, rand

pytestmark = pytest.mark.skipif(RELEASE == "2.11", reason="it runs in PyTorch there")
LAYER = {"use_fp32_acc": False} if RELEASE == "2.12" else {}  # else it runs in PyTorch there too


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def sample(queries, keys, groups=4):
    return tuple(rand(2, h, n, 16).half() for h, n in ((4, queries), *[(groups, keys)] * 2))


@pytest.mark.parametrize(("queries", "keys", "groups"), [(3, 6, 4), (6, 3, 4), (1, 9, 2)])
def test_the_first_query_sees_only_the_first_key(queries, keys, groups):
    check(causal, [sample(queries, keys, groups)], **LAYER)


def test_lengths_that_are_equal_only_in_the_example():
    sizes = [{2: dim("queries")}, *[{2: dim("keys")}] * 2]
    check(causal, [sample(5, 5), sample(2, 7), sample(7, 2)], sizes, **LAYER)


def test_the_record_names_it_only_where_it_acts():
    compiled = check(causal, [sample(5, 5)])
    assert "causal_mask" not in compiled.meta["trt_patches"]["changed_by"]

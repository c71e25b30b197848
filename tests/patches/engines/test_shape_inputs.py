import pytest
from support.harness import check, loose, rand, seen

IN_PYTORCH = {"torch_executed_ops": {"torch.ops.aten.sym_size.int"}}


@pytest.mark.gpu
def test_an_engine_with_four_sizes_among_its_inputs():
    samples = [(rand(*shape),) for shape in ((2, 3, 4, 5), (7, 5, 2, 3), (3, 2, 5, 7))]
    sizes = [dict.fromkeys(range(4), loose(2, 8))]
    check(lambda x: (x * 2).reshape(x.shape[::-1]), samples, sizes, **IN_PYTORCH)
    assert seen.layers

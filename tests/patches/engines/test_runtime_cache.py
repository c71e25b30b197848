import gc
import io

import pytest
from support.harness import as_module, compile_model, export, on_device, rand, upstream

pytestmark = pytest.mark.skipif(not upstream.at_least("2.13"), reason="has no such cache")


def operators_traced_around(interruption):
    def model(x):
        y = x * 2
        interruption()
        return y + 1

    program = export(as_module(model), on_device([rand(3)]))
    assert not program.constants
    return [str(node.target) for node in program.graph.nodes if node.op == "call_function"]


def test_saving_is_no_part_of_a_trace():
    cache = upstream.hook("runtime_cache")()
    found = operators_traced_around(lambda: cache.save_to_stream(io.BytesIO()))
    assert found == ["aten.mul.Tensor", "aten.add.Tensor"]


@pytest.mark.gpu
def test_an_engine_is_collected_during_an_export():
    earlier = [compile_model(lambda x: x.softmax(1), (rand(4, 8),))]
    earlier[0](*on_device([rand(4, 8)]))
    found = operators_traced_around(lambda: (earlier.clear(), gc.collect()))
    assert found == ["aten.mul.Tensor", "aten.add.Tensor"]

import torch
from support.evaluator import Evaluator, kind_of, layers_of
from support.harness import GPU, check, dim, rand, seen


def test_layers_that_a_loop_names_alike():
    samples = [(rand(3, 4),), (rand(5, 6),)]
    compiled = check(lambda x: x.roll((1, 2), (0, 1)), samples, [{0: dim("a"), 1: dim("b")}])
    assert any("~2" in layer.name for layer in seen.layers)
    if not GPU:  # each constant is recorded for refit with its own value
        [engine] = [part for part in compiled.modules() if isinstance(part, Evaluator)]
        recorded = engine.interpreter.ctx.weight_refit_map
        constants = [x for x in layers_of(engine.net) if kind_of(x) == "CONSTANT" and "~" in x.name]
        assert constants
        for layer in constants:
            value = torch.as_tensor(recorded[f"{layer.name} CONSTANT"])
            assert value.flatten().tolist() == layer.weights.tolist()

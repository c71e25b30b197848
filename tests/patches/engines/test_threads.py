from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.harness import (
    DEVICE,
    OPTIONS,
    as_module,
    compile_model,
    dim,
    export,
    rand,
    torch_tensorrt,
)


@pytest.mark.gpu
@pytest.mark.parametrize("own_streams", [False, True])
def test_four_threads_at_changing_sizes(own_streams):
    def model(x):
        return (x + 1).cumsum(1).flip(1).cumsum(0)

    compiled = compile_model(model, (torch.zeros(64, 256).int(),), [{0: dim("n", 2, 512)}])

    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream() if own_streams else None):
            inputs = [
                torch.full((2 + (seed + n) % 7 * 80, 256), n + seed, device="cuda").int()
                for n in range(150)
            ]
            results = list(map(compiled, inputs))
            return all(map(torch.equal, results, map(model, inputs)))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


def test_threads_take_turns_at_compiling():
    x = rand(4, 4).to(DEVICE)
    programs = [export(as_module(lambda x, n=n: x.cumsum(0) * n), (x,)) for n in range(2, 5)]
    models = [*programs, *(torch.nn.Linear(4, 4).to(DEVICE) for _ in range(3))]
    with ThreadPoolExecutor(3) as pool:
        done = list(pool.map(lambda m: torch_tensorrt.compile(m, inputs=[x], **OPTIONS), models))
    for model, compiled in zip([*(p.module() for p in programs), *models[3:]], done, strict=True):
        torch.testing.assert_close(compiled(x), model(x), rtol=0, atol=0.01)

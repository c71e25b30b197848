from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.harness import compile_model, dim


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

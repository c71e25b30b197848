"""A 1B Llama generating, beside transformers with Inductor: python -m benchmarks.generation

Each contender compiles in a process of its own, all at once. They are then timed one at a time.
"""

from __future__ import annotations

import atexit
import contextlib
import logging
import statistics
import warnings
from collections.abc import Callable

import torch

from trt_patches.environment import environment, summary

from . import services, workers
from .timing import wall

BATCHES, PROMPT, NEW = (1, 8), 512, 128
_ready: list[Callable[[int], object]] = []  # in a worker: it generates that many tokens
_kept = contextlib.ExitStack()
atexit.register(_kept.close)


@torch.no_grad()
def _build(contender: str, batch: int) -> str:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = services.llama()
    prompts = torch.randint(5, 1000, (batch, PROMPT)).tolist()
    if contender == "patched":
        from examples import decoder, greedy
        from trt_patches.pipeline.outline import dynamic_engines
        from trt_patches.upstream.specialization import SPECIALIZED, kernels

        module = decoder.compile_decoder(model, batch, PROMPT, PROMPT + NEW)
        _kept.enter_context(kernels(dynamic_engines(module), SPECIALIZED))  # as in a warm service
        _ready.append(lambda n: [ids.tolist() for ids in greedy.continuations(module, prompts, n)])
    else:  # with a static cache, `generate` compiles its step with `reduce-overhead`
        from transformers import StaticCache

        cache = StaticCache(model.config, max_cache_len=PROMPT + NEW)

        def generate(count: int) -> object:
            cache.reset()
            lengths = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
            ids = torch.tensor(prompts, device="cuda")
            return model.generate(ids, past_key_values=cache, pad_token_id=0, **lengths).tolist()

        _ready.append(generate)
    for count in (NEW, NEW, 1, 1, 1):
        _ready[0](count)
    return summary(environment())


@torch.no_grad()
def _time() -> tuple[float, float]:
    """Milliseconds to the first token, and then the tokens a second in each row."""
    first = statistics.median(wall(lambda: _ready[0](1)) for _ in range(9))
    whole = statistics.median(wall(lambda: _ready[0](NEW)) for _ in range(3))
    return first / 1e3, (NEW - 1) / (whole - first) * 1e6


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("the benchmarks need a GPU")
    jobs = [(contender, batch) for batch in BATCHES for contender in ("inductor", "patched")]
    with workers.built(_build, jobs) as (processes, _):
        for (contender, batch), (pool, build) in zip(jobs, processes, strict=True):
            releases, (first, rate) = build.result(), pool.submit(_time).result()
            figures = f"first token {first:.1f} ms, {rate * batch:.0f} tokens a second"
            print(f"batch {batch}, {contender}: {figures}", flush=True)
        print(releases)


if __name__ == "__main__":
    main()

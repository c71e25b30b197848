"""Runs every case unpatched ("stock") and patched, and prints the verdicts."""

from __future__ import annotations

import json
import sys
from contextlib import closing
from dataclasses import asdict, dataclass

from trt_patches.environment import summary

from .verdict import Verdict
from .worker import Worker

_NOT_RUN = "No GPU: the engines were built but NOT RUN, so wrong values cannot show here."
_ROW = "{:>5}  {:36}{:20}{:10}{}"


@dataclass(frozen=True)
class _Result:
    case: str
    patch: str
    stock: Verdict
    patched: Verdict


def check(as_json: bool, limit: float, only: str) -> bool:
    """Whether every patched case passed."""

    def say(text: str) -> None:
        print(text, file=sys.stderr if as_json else sys.stdout, flush=True)

    say("Starting Torch-TensorRT twice, stock and patched...")
    with closing(Worker(False, limit)) as stock, closing(Worker(True, limit)) as patched:
        greeting = patched.greeting()
        setting, cases = greeting["environment"], enumerate(greeting["cases"])
        chosen = [(n, case) for n, case in cases if only.lower() in " ".join(case).lower()]
        if not chosen:
            raise ValueError(f"no case or patch has {only!r} in its name")
        say(summary(setting) + "\n")
        say(_ROW.format("", "case", "patch", "stock", "patched"))
        results = []
        for count, (number, (name, patch)) in enumerate(chosen, 1):
            stock.submit(number)
            patched.submit(number)
            after, before = patched.verdict(), stock.verdict()
            results.append(_Result(name, patch, before, after))
            outcome = after.verdict if after.passed else f"{after.verdict}: {after.detail}"
            say(_ROW.format(f"{count}/{len(chosen)}", name, patch, before.verdict, outcome))

    ran, ok = setting["gpu"] is not None, all(result.patched.passed for result in results)
    passed = sum(r.stock.passed for r in results), sum(r.patched.passed for r in results)
    say("\n{}, of {}: stock {}, patched {}.".format("Right" if ran else "Built", count, *passed))
    if not ran:
        say(_NOT_RUN)
    if as_json:
        rows = [asdict(result) for result in results]
        report = {"ok": ok, "engines_run": ran, "environment": setting, "cases": rows}
        print(json.dumps(report, indent=2))
    return ok

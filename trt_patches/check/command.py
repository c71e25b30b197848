"""Runs every case on both sides and prints the verdicts."""

from __future__ import annotations

import json
import sys
from contextlib import closing
from dataclasses import asdict

from ..environment import summary
from .worker import Worker

_NOT_RUN = "No GPU: the engines were built but NOT RUN, so wrong values cannot show here."


def check(as_json: bool, limit: float, only: str) -> bool:
    """Whether every patched case passed."""

    def say(text: str) -> None:
        print(text, file=sys.stderr if as_json else sys.stdout, flush=True)

    say("Starting Torch-TensorRT twice, stock and patched...")
    with closing(Worker(False, limit)) as stock, closing(Worker(True, limit)) as patched:
        greeting = patched.greeting()
        chosen = [
            (n, *case)
            for n, case in enumerate(greeting["cases"])
            if only.lower() in " ".join(case).lower()
        ]
        if not chosen:
            raise ValueError(f"no case or patch has {only!r} in its name")
        say(
            f"{summary(greeting['environment'])}\n\n{'':7}{'case':32}{'patch':18}{'stock':10}patched"
        )
        results = []
        for count, (number, name, patch) in enumerate(chosen, 1):
            stock.submit(number)
            patched.submit(number)
            after, before = patched.verdict(), stock.verdict()
            results.append((name, patch, before, after))
            detail = "" if after.passed else f": {after.detail}"
            say(
                f"{count:2}/{len(chosen):<4}{name:32}{patch:18}{before.verdict:10}{after.verdict}{detail}"
            )

    ran = greeting["environment"]["gpu"] is not None
    passed = [sum(result[side].passed for result in results) for side in (2, 3)]
    say(
        f"\n{'Right' if ran else 'Built'}, of {len(results)}: stock {passed[0]}, patched {passed[1]}."
    )
    if not ran:
        say(_NOT_RUN)
    ok = passed[1] == len(results)
    if as_json:
        rows = [
            {"case": n, "patch": p, "stock": asdict(a), "patched": asdict(b)}
            for n, p, a, b in results
        ]
        print(
            json.dumps(
                {
                    "ok": ok,
                    "engines_run": ran,
                    "environment": greeting["environment"],
                    "cases": rows,
                },
                indent=2,
            )
        )
    return ok

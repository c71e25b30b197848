"""Runs the acceptance cases, the zoo, the catalogues, the operator sweep or generated programs.

With a GPU the engines run; without one they are built and evaluated. Exits with 1 if any is wrong
or in error, if none is ok, or if a case leaves more to PyTorch than it states.
One that is right is `mended` if `self_check` had to act, and `unchecked` if it had to
skip a size.
"""

import argparse
import collections
import functools
import json
import logging.handlers
import os
import random
import re
import sys
import time
import warnings
from pathlib import Path

sys.path.insert(1, str(Path(__file__).parent.parent))

from support.harness import GPU, self_checking
from support.pool import run_all
from system.acceptance import judge as acceptance
from system.programs import judge as programs
from system.programs.generator import Program

import trt_patches
from trt_patches.errors import LOG


def work(args, job):
    warnings.filterwarnings("error", ".*after a failure", trt_patches.PatchWarning)
    if args.stock:
        trt_patches.revert()
    elif args.suite == "operators" and not GPU:  # the evaluator is too slow for the ranges' ends
        trt_patches.apply(skip="self_check")
    log = logging.handlers.BufferingHandler(sys.maxsize)
    LOG.handlers = [log]
    LOG.setLevel(logging.INFO)
    with self_checking(), warnings.catch_warnings(record=True) as caught:
        verdict, detail = judge_of(args)(job)
    said = [*(str(warning.message) for warning in caught), *(r.getMessage() for r in log.buffer)]
    for sign, other in (("an engine disagreed", "mended"), ("self_check skipped", "unchecked")):
        if verdict in ("ok", "fallback") and (lines := [line for line in said if sign in line]):
            return other, "; ".join(lines)
    return verdict, detail


def judge_of(args):
    if args.suite == "operators":
        from system import sweep  # OpInfo is slow to import

        return functools.partial(sweep.judge, seed=args.seed)
    if args.suite == "catalogues":
        from system import catalogue

        return functools.partial(catalogue.judge, verifies=args.verify)
    if args.suite == "programs":
        return programs.judge
    return functools.partial(acceptance.judge, verifies=args.verify, exported=args.exported)


def seeds(text):
    """Such as 0:300,512."""
    spans = (part.partition(":") for part in text.split(","))
    return [
        str(n) for first, _, end in spans for n in range(int(first), int(end or int(first) + 1))
    ]


def jobs_of(suite):
    if suite == "operators":
        from system import sweep

        return sweep.rows()
    if suite == "catalogues":
        from system import catalogue

        return catalogue.names()
    files = [file for file in acceptance.FILES if file.startswith("zoo") == (suite == "zoo")]
    slow = ("serve_", "model_")
    return sorted(acceptance.names(*files), key=lambda name: not name.startswith(slow))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=["cases", "zoo", "catalogues", "operators", "programs"])
    parser.add_argument("-k", default="", metavar="REGEX", help="only those whose name matches")
    parser.add_argument("-j", type=int, default=os.cpu_count(), metavar="WORKERS")
    parser.add_argument("--stock", action="store_true", help="with the patches reverted")
    parser.add_argument("--verify", action="store_true", help="count false alarms of verify too")
    parser.add_argument("--exported", action="store_true", help="the zoo by dynamo.compile")
    parser.add_argument("--seed", type=int, default=0, help="picks OpInfo's samples")
    parser.add_argument("--seeds", type=seeds, default="0:300", help="of programs, as in 0:9,47")
    parser.add_argument("--show", action="store_true", help="print those programs, and run none")
    parser.add_argument("--seconds", type=float, help="start none after this long")
    parser.add_argument("--json", type=Path, help="each verdict is added to this file")
    parser.add_argument("--retry", action="store_true", help="skip what is ok in that file")
    args = parser.parse_args()
    if args.show:
        return print(*(Program(int(seed)).source() for seed in args.seeds), sep="\n")

    results = json.loads(args.json.read_text()) if args.json and args.json.exists() else {}
    done = {job for job, (verdict, _) in results.items() if args.retry and verdict == "ok"}
    jobs = args.seeds if args.suite == "programs" else jobs_of(args.suite)
    jobs = [job for job in jobs if re.search(args.k, job) and job not in done]
    if args.seconds:  # so that what has run by then is a fair sample
        random.Random(args.seed).shuffle(jobs)
    counts = collections.Counter()

    def record(job, verdict, detail):
        results[job] = verdict, detail
        counts[verdict] += 1
        if args.json:
            args.json.write_text(json.dumps(dict(results), indent=0, sort_keys=True))
        if verdict not in ("ok", "unexportable"):
            print(f"{verdict:9}{job}: {detail[:400]}", flush=True)

    function = functools.partial(work, args)
    most = 600 if args.suite == "catalogues" else 180  # seconds for one job
    run_all(function, jobs, record, args.j, most, time.monotonic() + (args.seconds or 1e9))
    print(f"{counts.total()} of {len(jobs)} ran: {dict(counts)}")
    failures = ["wrong", "error", "alarm", *["fallback"] * (args.suite in ("cases", "zoo"))]
    return any(counts[verdict] for verdict in failures) or not counts["ok"]


if __name__ == "__main__":
    sys.exit(main())

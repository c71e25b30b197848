"""Runs the acceptance cases, the zoo or the operator sweep in parallel, and counts the verdicts.

With a GPU the engines run; without one they are built and evaluated. Exits with 1 if any is wrong
or in error.
"""

import argparse
import collections
import functools
import json
import os
import random
import re
import sys
import time
import warnings
from pathlib import Path

sys.path.insert(1, str(Path(__file__).parent.parent))

from support.pool import run_all
from system.acceptance import judge as acceptance

import trt_patches


def work(args, job):
    warnings.filterwarnings("error", ".*after a failure", trt_patches.PatchWarning)
    if args.stock:
        trt_patches.revert()
    if args.suite != "operators":
        return acceptance.judge(job, args.verify, args.exported)
    from system import sweep  # OpInfo is slow to import

    return sweep.judge(job, args.seed)


def jobs_of(suite):
    if suite == "operators":
        from system import sweep

        return sweep.rows()
    files = ["zoo"] if suite == "zoo" else [file for file in acceptance.FILES if file != "zoo"]
    slow = ("serve_", "model_")
    return sorted(acceptance.names(*files), key=lambda name: not name.startswith(slow))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=["cases", "zoo", "operators"])
    parser.add_argument("-k", default="", metavar="REGEX", help="only those whose name matches")
    parser.add_argument("-j", type=int, default=os.cpu_count(), metavar="WORKERS")
    parser.add_argument("--stock", action="store_true", help="with the patches reverted")
    parser.add_argument("--verify", action="store_true", help="count false alarms of verify too")
    parser.add_argument("--exported", action="store_true", help="the zoo by dynamo.compile")
    parser.add_argument("--seed", type=int, default=0, help="picks OpInfo's samples")
    parser.add_argument("--seconds", type=float, help="start none after this long")
    parser.add_argument("--json", type=Path, help="each verdict is added to this file")
    parser.add_argument("--retry", action="store_true", help="skip what is ok in that file")
    args = parser.parse_args()

    results = json.loads(args.json.read_text()) if args.json and args.json.exists() else {}
    done = {job for job, (verdict, _) in results.items() if args.retry and verdict == "ok"}
    jobs = [job for job in jobs_of(args.suite) if re.search(args.k, job) and job not in done]
    if args.seconds:  # so that what has run by then is a fair sample
        random.Random(args.seed).shuffle(jobs)
    counts = collections.Counter()

    def record(job, verdict, detail):
        results[job] = verdict, detail
        counts[verdict] += 1
        if args.json:
            args.json.write_text(json.dumps(dict(results), indent=0, sort_keys=True))
        if verdict not in ("ok", "unexportable"):
            print(f"{verdict:9}{job}: {detail}", flush=True)

    function = functools.partial(work, args)
    run_all(function, jobs, record, args.j, 180, time.monotonic() + (args.seconds or 1e9))
    print(f"{counts.total()} of {len(jobs)} ran: {dict(counts)}")
    return bool(counts["wrong"] or counts["error"] or counts["alarm"] or not jobs)


if __name__ == "__main__":
    sys.exit(main())

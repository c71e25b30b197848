"""python -m trt_patches {check,status,verify}"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import json
import sys
from dataclasses import asdict
from pathlib import Path

from . import state
from .archive import commands as saved
from .check.command import check
from .check.worker import CannotStart
from .environment import environment, summary
from .errors import PatchError, one_line
from .patching.edits import Edits

_INSTALL = "Install this package with its extra `rtx` or `tensorrt`."


def _status(as_json: bool) -> bool:
    problem = None
    with Edits() as edits, contextlib.redirect_stdout(sys.stderr):
        try:
            if not importlib.import_module("torch").cuda.is_available():
                importlib.import_module(".upstream.offline", __package__).answer_device_queries(
                    edits
                )
            importlib.import_module("torch_tensorrt")
        except PatchError as error:
            problem = str(error)
        except Exception as error:
            problem = f"Torch-TensorRT cannot be imported: {one_line(error)}. {_INSTALL}"
    patches = state.status()
    if as_json:
        rows = [asdict(patch) for patch in patches]
        print(
            json.dumps(
                {"environment": environment(), "problem": problem, "patches": rows}, indent=2
            )
        )
    else:
        print(summary(environment()), *filter(None, [problem]), "", sep="\n")
        print(*(f"{p.name:20}{p.state:9}{p.reason}" for p in patches), sep="\n")
    return all(patch.state != "failed" for patch in patches)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < 1e6:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text} is not a positive number of seconds")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m trt_patches")
    commands = parser.add_subparsers(dest="command", required=True)
    checking = commands.add_parser(
        "check", help="compile a model for each fault, stock and patched"
    )
    checking.add_argument(
        "-k", default="", metavar="TEXT", help="only cases or patches with this in their name"
    )
    checking.add_argument(
        "--timeout",
        type=_seconds,
        default=60,
        metavar="SECONDS",
        help="for each compile (default: 60)",
    )
    status = commands.add_parser("status", help="print releases and patches, or a file's record")
    status.add_argument("file", nargs="?", type=Path, metavar="FILE", help="a saved program")
    verifying = commands.add_parser("verify", help="run the samples in a saved program")
    verifying.add_argument("file", type=Path, metavar="FILE")
    for command in (checking, status, verifying):
        command.add_argument("--json", action="store_true", help="print JSON")
    args = parser.parse_args()
    try:
        if args.command == "check":
            ok = check(args.json, args.timeout, args.k)
        elif args.command == "verify":
            ok = saved.verify(args.file, args.json)
        else:
            ok = saved.status(args.file, args.json) if args.file else _status(args.json)
    except (PatchError, OSError) as error:
        parser.exit(2, f"{error}\n")
    except CannotStart as error:
        parser.exit(2, f"Torch-TensorRT cannot be started: {error}. {_INSTALL}\n")
    except ValueError as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        return 130
    return 0 if ok else 1


if __name__ == "__main__":
    sys.exit(main())

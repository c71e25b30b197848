"""The seeds of a test run. Only the sample of the acceptance cases and the zoo ever changes."""

import os
import subprocess
import zlib
from pathlib import Path

_commit = subprocess.run(
    ["git", "rev-parse", "--short=12", "HEAD"],
    cwd=Path(__file__).parent,
    capture_output=True,
    text=True,
)
SEED = os.environ.get("SAMPLE_SEED") or _commit.stdout.strip() or "0"


def seed_of(name):
    """It is not the tests' own seed, or a constant would equal the first input that they draw."""
    return zlib.crc32(name.encode())

"""The seed from which the default run draws its sample of the acceptance cases and the zoo."""

import os
import subprocess
from pathlib import Path

_commit = subprocess.run(
    ["git", "rev-parse", "--short=12", "HEAD"],
    cwd=Path(__file__).parent,
    capture_output=True,
    text=True,
)
SEED = os.environ.get("SAMPLE_SEED") or _commit.stdout.strip() or "0"

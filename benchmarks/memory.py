"""The GPU memory of each process, as the driver sees it."""

from __future__ import annotations

import contextlib
import subprocess
import threading
from collections import Counter
from collections.abc import Iterator


@contextlib.contextmanager
def peaks() -> Iterator[Counter[int]]:
    """The most GPU memory of each process, in MiB, as the driver sees it every 20 ms."""
    most: Counter[int] = Counter()
    query = "nvidia-smi --query-compute-apps=pid,used_memory --format=csv,noheader,nounits -lms 20"

    def read() -> None:
        for line in watch.stdout or ():
            pid, used = map(int, line.split(","))
            most[pid] = max(most[pid], used)

    with subprocess.Popen(query.split(), stdout=subprocess.PIPE, text=True) as watch:
        (reader := threading.Thread(target=read)).start()
        try:
            yield most
        finally:
            watch.terminate()
            reader.join()

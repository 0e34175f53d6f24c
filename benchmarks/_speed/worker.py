"""One engine with one workload, in a process of its own.

It answers once it has its files. The first line of input starts it, and each other asks for a
round.
"""

import importlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from _speed.rounds import Call, seconds_per_call
from _speed.workloads import ENGINES, WORKLOADS

_WARM_UP_CALLS = 4


class _FileMadeError(Exception):
    """Making a file leaves compiled code and memory behind, so a fresh process must take over."""


class Setting(NamedTuple):
    threads: int
    data: Path
    folder: Path  # for files that a later process can use again
    model: str

    def kept(self, name: str, write: Callable[[Path], object]) -> Path:
        """A file of this model. `write` gets a path in an empty folder, if the file is missing."""
        if (file := self.folder / f"{self.model}-{name}").exists():
            return file
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            write(new := Path(scratch, name))
            new.replace(file)
        raise _FileMadeError


class Ready(NamedTuple):
    """`start` compiles or loads, and gives the call to time."""

    version: str
    start: Callable[[], Call]


def reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def peak_bytes() -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))


def main() -> None:
    engine, workload, data, folder = sys.argv[1:]
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries print too

    def answer(**fields: Any) -> None:
        print(json.dumps(fields), file=answers)

    place, *options = ENGINES[engine].split()
    module, name = place.split(".")
    build = getattr(importlib.import_module(f"_speed.{module}"), name)
    model = workload.partition(",")[0]
    setting = Setting(len(os.sched_getaffinity(0)), Path(data), Path(folder), model)
    try:
        ready = build(WORKLOADS[workload], setting, *options)
    except _FileMadeError:
        answer(version=None)
        return
    answer(version=ready.version)
    if not sys.stdin.readline():
        return
    reset_peak()
    start = time.perf_counter()
    call = ready.start()
    call()
    first_call = time.perf_counter() - start
    for _ in range(_WARM_UP_CALLS):
        call()
    answer(first_call=first_call)
    for _ in sys.stdin:
        answer(seconds=seconds_per_call(call), peak=peak_bytes())


if __name__ == "__main__":
    main()

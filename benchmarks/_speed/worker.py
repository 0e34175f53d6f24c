"""One engine with one workload, in a process of its own. Each line of input asks for a round."""

import importlib
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from _speed.workloads import ENGINES, WORKLOADS

_ROUND_SECONDS = 0.02


class Setting(NamedTuple):
    threads: int
    data: Path
    folder: Path  # for files that a later process can use again


class Ready(NamedTuple):
    """`start` compiles or loads, and gives the call to time."""

    version: str
    start: Callable[[], Callable[[], object]]


def seconds_per_call(call: Callable[[], object]) -> float:
    call()  # the engine before has emptied the caches
    times: list[float] = []
    while sum(times) < _ROUND_SECONDS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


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

    module, name = ENGINES[engine].split(".")
    setting = Setting(len(os.sched_getaffinity(0)), Path(data), Path(folder))
    ready = getattr(importlib.import_module(f"_speed.{module}"), name)(WORKLOADS[workload], setting)
    reset_peak()  # the peak leaves out quantizing
    start = time.perf_counter()
    call = ready.start()
    call()
    answer(version=ready.version, first_call=time.perf_counter() - start)
    for _ in sys.stdin:
        answer(seconds=seconds_per_call(call), peak=peak_bytes())


if __name__ == "__main__":
    main()

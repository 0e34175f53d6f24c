"""Timing that is fair between peers: the same cores, and alternating rounds."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path


def pin(cores: int) -> None:
    """Keep this process on `cores` cores. Call it before any library starts its threads."""
    if not hasattr(os, "sched_setaffinity"):
        raise SystemExit("this benchmark pins cores, which needs Linux")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])


def processor() -> str:
    """With its family and model, since a virtual machine may give little more than the brand."""
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    fields = {key.strip(): value.strip() for key, _, value in lines}
    name, flags = fields.get("model name", platform.machine()), fields.get("flags", "").split()
    if "cpu family" in fields:
        name += f" (family {fields['cpu family']}, model {fields['model']})"
    has_vnni = any(flag.endswith("vnni") for flag in flags)
    units = "with AMX" if "amx_int8" in flags else "with VNNI" if has_vnni else "without VNNI"
    return f"{name} {units}"


def median_ms(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each call's median time. An untimed call comes first in each turn, to warm the caches."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            call()
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: 1000 * statistics.median(seconds) for name, seconds in times.items()}

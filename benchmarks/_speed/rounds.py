"""How one round times a call."""

import statistics
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from _speed.workloads import NEW_TOKENS, Language

_ROUND_SECONDS = 0.02

Call = Callable[[], object]


class EachToken(NamedTuple):
    """Two texts after one prompt. What the longer takes beyond the shorter is for its tokens."""

    generate: Callable[[int], object]

    def __call__(self) -> object:
        return self.generate(2)  # the first token comes from the prompt alone

    def seconds(self) -> float:
        return (seconds_of(lambda: self.generate(2 + NEW_TOKENS)) - seconds_of(self)) / NEW_TOKENS


def generating(workload: Language, generate: Callable[[int], object]) -> Call:
    """The call to time, from a function that reads the prompt and gives so many new tokens."""
    return EachToken(generate) if workload.job == "token" else lambda: generate(1)


def seconds_of(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def seconds_per_call(call: Call) -> float:
    call()  # the engine before has emptied the caches
    if isinstance(call, EachToken):
        return call.seconds()
    times: list[float] = []
    while sum(times) < _ROUND_SECONDS:
        times.append(seconds_of(call))
    return statistics.median(times)


def quickest(calls: Iterable[Call]) -> Call:
    """The best of a peer's settings, which take turns."""
    calls = list(calls)
    rounds = [[seconds_per_call(call) for call in calls] for _ in range(5)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    return calls[medians.index(min(medians))]

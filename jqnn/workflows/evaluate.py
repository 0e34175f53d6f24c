"""Measuring a quantized model against its float original."""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jqnn.core import checks
from jqnn.core.compare import sqnr_db
from jqnn.graph.qmodel import QModel
from jqnn.graph.trace import Traceable, weight_bytes

Arrays = tuple[np.ndarray, ...]
_TIMING_SECONDS = 2.0


@dataclasses.dataclass(frozen=True)
class Evaluation:
    agreement: float | None  # the share of equal top-1 choices; None if the outputs are not scores
    sqnr_db: float
    float_bytes: int
    batch_size: int
    float_ms: float  # for one batch
    quantized_ms: float


def evaluate(model: Traceable, qmodel: QModel, batches: Iterable[Arrays], size: int) -> Evaluation:
    """Agreement and SQNR over all the batches, and the time of each model on the first."""
    weights, apply = jax.device_put(list(model.weights)), jax.jit(model.apply)
    calls: tuple[Callable[..., Any], ...] = (lambda *args: apply(weights, *args), qmodel)
    signal = noise = 0.0
    equal = choices = 0
    first: Arrays = ()
    for args, count in _filled(batches, size):
        first = first or args
        expected, found = (_leading(jax.tree.leaves(call(*args)), count, size) for call in calls)
        for a, b in zip(expected, found, strict=True):
            if checks.is_float(a):
                signal += np.square(a, dtype=np.float64).sum()
                noise += np.square(a.astype(np.float64) - b.astype(np.float64)).sum()
        a, b = expected[0], found[0]
        if checks.is_float(a) and a.ndim > 1 and a.shape[-1] > 1:
            equal += int((a.argmax(-1) == b.argmax(-1)).sum())
            choices += math.prod(a.shape[:-1])
    float_ms, quantized_ms = _median_ms(calls, jax.device_put(first))
    agreement = equal / choices if choices else None
    # A function may close over weights, which only tracing finds.
    held = weight_bytes(model, first)
    return Evaluation(agreement, sqnr_db(signal, noise), held, size, float_ms, quantized_ms)


def predict(model: Callable[..., Any], batches: Iterable[Arrays], size: int) -> Any:
    """The model's outputs for all the batches, joined."""
    parts = []
    for args, count in _filled(batches, size):
        leaves, structure = jax.tree.flatten(model(*args))
        parts.append([np.atleast_1d(y) for y in _leading(leaves, count, size)])
    return jax.tree.unflatten(structure, map(np.concatenate, zip(*parts, strict=True)))


def _filled(batches: Iterable[Arrays], size: int) -> Iterator[tuple[Arrays, int]]:
    """A short batch repeats its last example, so that nothing has to compile again."""
    for args in batches:
        count = len(args[0])
        yield tuple(x[np.minimum(np.arange(size), count - 1)] for x in args), count


def _leading(outputs: list[Any], count: int, size: int) -> list[np.ndarray]:
    return [np.asarray(y)[:count] if y.shape[:1] == (size,) else np.asarray(y) for y in outputs]


def _median_ms(calls: Iterable[Callable[..., Any]], args: Any) -> list[float]:
    """Calls take turns, so that a busy machine slows them alike."""
    times: dict[Callable[..., Any], list[float]] = {call: [] for call in calls}
    deadline = time.perf_counter() + _TIMING_SECONDS
    for turn in range(200):
        if turn >= 3 and time.perf_counter() > deadline:
            break
        for call, seconds in times.items():
            start = time.perf_counter()
            jax.block_until_ready(call(*args))
            seconds.append(time.perf_counter() - start)
    return [1000 * statistics.median(seconds) for seconds in times.values()]

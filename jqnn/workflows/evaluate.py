"""Measuring a quantized model against its float original."""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jqnn.core import checks
from jqnn.core.compare import sqnr_db
from jqnn.graph.qmodel import QModel
from jqnn.graph.trace import Traceable, weight_bytes

Arrays = tuple[np.ndarray, ...]
Axes = list[int | None]
_TIMING_SECONDS = 2.0


@dataclasses.dataclass(frozen=True)
class Evaluation:
    agreement: float | None  # the share of equal top-1 choices; None if the outputs are not scores
    sqnr_db: float
    float_bytes: int
    batch_size: int
    float_ms: float  # for one batch
    quantized_ms: float


def fidelity_sums(
    expected: Sequence[Any], found: Sequence[Any], real: Callable[[Any], Any]
) -> list[Any]:
    """Signal, noise, equal top-1 choices and all choices. `real` gives NumPy's floats or JAX's."""
    pairs = [(a, b) for a, b in zip(expected, found, strict=True) if _holds_numbers(a)]
    # Indices and labels count only if there is nothing else to go by.
    reals = [(a, b) for a, b in pairs if checks.is_float(a)]
    signal = noise = equal = choices = 0
    for a, b in ((real(a), real(b)) for a, b in reals or pairs):
        # A masked logit is neither signal nor noise.
        xp = a.__array_namespace__()
        signal += xp.square(xp.where(xp.isinf(a), 0, a)).sum()
        noise += xp.square(xp.where(a == b, 0, a) - xp.where(a == b, 0, b)).sum()
    for a, b in reals[:1]:
        if a.ndim > 1 and a.shape[-1] > 1:
            equal, choices = (a.argmax(-1) == b.argmax(-1)).sum(), math.prod(a.shape[:-1])
    return [signal, noise, equal, choices]


class Fidelity:
    """How near a model's outputs are to the float model's, over any number of batches."""

    def __init__(self) -> None:
        self._sums = np.zeros(4)

    def add(self, expected: Sequence[np.ndarray], found: Sequence[np.ndarray]) -> None:
        self._sums += fidelity_sums(expected, found, lambda x: np.asarray(x, np.float64))

    @property
    def sqnr_db(self) -> float:
        return sqnr_db(*self._sums[:2])

    @property
    def agreement(self) -> float | None:
        """The share of equal top-1 choices along the last axis of the first float output."""
        equal, choices = self._sums[2:].tolist()
        return equal / choices if choices else None


def _holds_numbers(x: np.ndarray) -> bool:
    return checks.is_float(x) or checks.is_integer(x) or x.dtype == bool


def evaluate(model: Traceable, qmodel: QModel, batches: Iterable[Arrays], size: int) -> Evaluation:
    """Agreement and SQNR over all the batches, and the time of each model on the first."""
    weights, apply = jax.device_put(list(model.weights)), jax.jit(model.apply)
    calls: tuple[Callable[..., Any], ...] = (lambda *args: apply(weights, *args), qmodel)
    fidelity = Fidelity()
    first: Arrays = ()
    for args, count, axes in _filled(qmodel, batches, size):
        first = first or args
        expected, found = (_trimmed(jax.tree.leaves(call(*args)), count, axes) for call in calls)
        fidelity.add(expected, found)
    float_ms, quantized_ms = _median_ms(calls, jax.device_put(first))
    # A function may close over weights, which only tracing finds.
    held = weight_bytes(model, first)
    return Evaluation(fidelity.agreement, fidelity.sqnr_db, held, size, float_ms, quantized_ms)


def predict(model: Callable[..., Any], batches: Iterable[Arrays], size: int) -> Any:
    """The model's outputs for all the batches, joined."""
    parts: list[list[np.ndarray]] = []
    for args, count, axes in _filled(model, batches, size):
        if parts and None in axes:
            raise ValueError(
                f"output {axes.index(None)} of the model has no axis of examples, so "
                f"batches of {size} cannot be joined. Give a --batch-size that holds all examples"
            )
        leaves, structure = jax.tree.flatten(model(*args))
        parts.append(_trimmed(leaves, count, axes))
    columns = zip(zip(*parts, strict=True), axes, strict=True)
    joined = (ys[0] if axis is None else np.concatenate(ys, axis) for ys, axis in columns)
    return jax.tree.unflatten(structure, joined)


def _filled(
    model: Callable[..., Any], batches: Iterable[Arrays], size: int
) -> Iterator[tuple[Arrays, int, Axes]]:
    """A short batch repeats its last example, so that nothing has to compile again."""
    axes: Axes | None = None
    for args in batches:
        count, axes = len(args[0]), axes or _batch_axes(model, args, size)
        yield tuple(x[np.minimum(np.arange(size), count - 1)] for x in args), count, axes


def _batch_axes(model: Callable[..., Any], args: Arrays, size: int) -> Axes:
    """For each output, the one axis that grows with the batch."""

    def shapes(size: int) -> list[tuple[int, ...]]:
        specs = (jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype) for x in args)
        return [y.shape for y in jax.tree.leaves(jax.eval_shape(model, *specs))]

    own = shapes(size)
    try:
        pairs = zip(own, shapes(size + 1), strict=True)
    except ValueError:  # the model takes only one size
        return [shape.index(size) if size in shape else None for shape in own]
    grown = [np.flatnonzero(np.subtract(b, a)) for a, b in pairs]
    return [
        int(g[0]) if len(g) == 1 and shape[g[0]] == size else None
        for g, shape in zip(grown, own, strict=True)
    ]


def _trimmed(outputs: list[Any], count: int, axes: Axes) -> list[np.ndarray]:
    pairs = zip(map(np.asarray, outputs), axes, strict=True)
    return [y if axis is None else y.take(range(count), axis) for y, axis in pairs]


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

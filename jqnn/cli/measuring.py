"""Measuring a quantized model against its float original."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jqnn.calibration.fidelity import Fidelity, output_sums
from jqnn.frontend.trace import Traceable, weight_bytes
from jqnn.model.qmodel import QModel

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


def evaluate(model: Traceable, qmodel: QModel, batches: Iterable[Arrays], size: int) -> Evaluation:
    """Agreement and SQNR over all the batches, and the time of each model on the first."""
    weights, apply = jax.device_put(list(model.weights)), jax.jit(model.apply)
    calls: tuple[Callable[..., Any], ...] = (lambda *args: apply(weights, *args), qmodel)
    fidelity = Fidelity()
    first: Arrays = ()
    for args, count, axes in _filled(qmodel, batches, size):
        first = first or args
        expected, found = (_trimmed(jax.tree.leaves(call(*args)), count, axes) for call in calls)
        fidelity.add(output_sums(expected, found))
    float_ms, quantized_ms = _median_ms(calls, jax.device_put(first))
    # A function may close over weights, which only tracing finds.
    held = weight_bytes(model, first)
    return Evaluation(fidelity.agreement, fidelity.sqnr_db, held, size, float_ms, quantized_ms)


def predict(model: Callable[..., Any], batches: Iterable[Arrays], size: int, fills: bool) -> Any:
    """The model's outputs for all the batches, joined. Unless it `fills`, short ones stay short."""
    parts: list[list[np.ndarray]] = []
    for args, count, axes in _filled(model, batches, size):
        if parts and None in axes:
            raise ValueError(
                f"output {axes.index(None)} of the model has no axis of examples, so "
                f"batches of {size} cannot be joined. Give a --batch-size that holds all examples"
            )
        leaves, structure = jax.tree.flatten(model(*(x if fills else x[:count] for x in args)))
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
        narrowed = jax.dtypes.canonicalize_dtype  # a tokenizer gives int64
        specs = (jax.ShapeDtypeStruct((size, *x.shape[1:]), narrowed(x.dtype)) for x in args)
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

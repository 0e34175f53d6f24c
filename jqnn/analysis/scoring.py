"""Scoring many quantized models against their float original, with one compiled function."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.calibration.fidelity import Fidelity, output_sums
from jqnn.core import checks
from jqnn.frontend.batches import arguments, example_count
from jqnn.frontend.trace import Traceable
from jqnn.graph.signature import plain
from jqnn.model.qmodel import QModel, parts
from jqnn.model.stacking import stack
from jqnn.ptq.calibrate import Calibration
from jqnn.ptq.quantize import build

Metric = Callable[[Any, Any], Any]


class ModelScore(NamedTuple):
    sqnr_db: float
    agreement: float  # NaN if the outputs are not scores
    packed_nbytes: int
    metric: Any


class Scorer:
    """Holds the batches and the float model's outputs, and at most `chunk_size` models."""

    def __init__(
        self,
        model: Traceable,
        batches: Sequence[Any],
        inputs: Callable[[Any], Any] | None,
        metric: Metric | None,
        chunk_size: int,
    ) -> None:
        if metric is not None and not callable(metric):
            raise TypeError(f"metric must be a function of (outputs, batch), got {metric!r}")
        self._metric, self._size = metric, checks.integer("chunk_size", chunk_size, minimum=1)
        weights, apply = jax.device_put(list(model.weights)), jax.jit(model.apply)
        self._cases = [
            (count, (args, apply(weights, *args), metric and jax.tree.map(_numbers, plain(batch))))
            for batch, args in zip(batches, arguments(batches, inputs), strict=True)
            if (count := example_count(args))
        ]
        if not self._cases:
            raise ValueError("there are no batches to evaluate on")
        self._compiled = jax.jit(self._measure_all)

    def __call__(self, qmodels: Iterable[QModel], count: int) -> Iterator[ModelScore]:
        size = -(-count // -(-count // self._size))  # chunks of equal size
        for _, alike in itertools.groupby(qmodels, lambda m: (parts(m)[0], _structure(m))):
            while chunk := list(itertools.islice(alike, size)):
                yield from self._scores(chunk, size)

    def of_calibrations(self, calibrations: Iterable[Calibration], count: int) -> list[ModelScore]:
        spare = []

        def built(calibration: Calibration) -> QModel:
            spare.append(calibration.plan.spare_nbytes)
            return build(calibration)

        scores = list(self(map(built, calibrations), count))
        pairs = zip(scores, spare, strict=True)
        return [score._replace(packed_nbytes=score.packed_nbytes - n) for score, n in pairs]

    def _scores(self, chunk: list[QModel], size: int) -> Iterator[ModelScore]:
        stacked = stack([*chunk, *chunk[-1:] * (size - len(chunk))])
        counts = np.array([count for count, _ in self._cases], np.float64)
        fidelities, found = [Fidelity() for _ in chunk], []
        for _, case in self._cases:
            sums, metric = jax.device_get(self._compiled(stacked, len(chunk), *case))
            found.append(metric)
            for index, fidelity in enumerate(fidelities):
                fidelity.add(jax.tree.map(operator.itemgetter(index), sums))
        metrics = jax.tree.map(lambda *x: np.stack(x, -1).astype(np.float64), *found)
        for index, (qmodel, fidelity) in enumerate(zip(chunk, fidelities, strict=True)):
            metric = jax.tree.map(lambda x, at=index: x[at] @ counts / counts.sum(), metrics)
            agreement = np.nan if fidelity.agreement is None else fidelity.agreement
            yield ModelScore(fidelity.sqnr_db, agreement, qmodel.packed_nbytes, metric)

    def _measure_all(
        self, stacked: QModel, used: Array, args: Any, expected: Any, batch: Any
    ) -> Any:
        size = len(jax.tree.leaves(stacked)[0])

        def each(qmodels: QModel) -> Any:
            return jax.vmap(lambda qmodel: qmodel(*args))(qmodels)

        def in_turn(qmodels: QModel) -> Any:
            def run(entry: tuple[Array, QModel]) -> Any:
                blank = jax.tree.map(jnp.zeros_like, expected)
                return lax.cond(entry[0] < used, lambda: entry[1](*args), lambda: blank)

            return lax.map(run, (jnp.arange(size, dtype=used.dtype), qmodels))

        # A CPU has fast integer kernels for one set of weights at a time.
        outputs = lax.platform_dependent(stacked, cpu=in_turn, default=each)
        return lax.map(lambda found: self._measure(found, expected, batch), outputs)

    def _measure(self, outputs: Any, expected: Any, batch: Any) -> tuple[Any, Any]:
        sums = output_sums(jax.tree.leaves(expected), jax.tree.leaves(outputs))
        return sums, self._metric and self._metric(outputs, batch)


def _numbers(leaf: Any) -> Any:
    """What `jit` cannot take, such as a file's name, becomes None."""
    array = np.asarray(leaf)
    return None if array.dtype.kind in "OSUMm" else array


def _structure(qmodel: QModel) -> Any:
    return jax.tree.structure(parts(qmodel)[1])


def kept(batches: Any) -> list[Any]:
    """The batches as a list, which can be read again."""
    arguments(batches)  # refuses what is not an iterable of batches
    # Copies, since a generator may fill the same array again.
    copy = not isinstance(batches, Sequence)
    return [
        jax.tree.map(lambda x: x.copy() if copy and isinstance(x, np.ndarray) else x, b)
        for b in batches
    ]

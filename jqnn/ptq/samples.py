"""The few calibration examples that are kept: some to fit layers on, and some to check them on."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jqnn.calibration.observers import Range
from jqnn.core import checks
from jqnn.frontend.batches import example_count
from jqnn.frontend.trace import Traced
from jqnn.graph import control
from jqnn.graph.dims import Dim, Sizes, names_in, resolve
from jqnn.graph.ir import Graph, Node
from jqnn.graph.run import steps_of
from jqnn.model.chunks import can_split
from jqnn.ptq.distributed import Peers
from jqnn.ptq.ranges import LEAST_GAP, outlier_gap
from jqnn.ptq.statistics import Piece

MOST_STEPS = 24  # of a loop, such as one that generates text, that are measured
_VALUE = 100  # computing one value of any tensor takes as long as so many multiply-adds
_AT_ONCE = 3e10  # the most multiply-adds in one batch, so that a derivative fits in memory
_ENOUGH = 100  # examples, from which the held-out ones show how static ranges generalize
_RARE, _FEWEST = 0.02, 8  # the share of examples that counts as rare, and the fewest to judge by

Inputs = list[Any]


class Budget(NamedTuple):
    """Upper limits on a set of samples."""

    examples: float
    work: float = math.inf  # in multiply-adds
    nbytes: float = math.inf
    shapes: float = math.inf  # each is compiled for


CHECKING, _FOR_GRADIENTS, _FITTING = (
    Budget(256, 1e11, 32e6, 3),
    Budget(512, 5e10, 32e6, 2),
    Budget(1024, 1.6e12, 64e6, 8),
)


class Samples(NamedTuple):
    fitting: Sequence[Inputs] = ()
    for_gradients: Sequence[Inputs] = ()  # a part of those, without the outlier
    checking: Sequence[Inputs] = ()  # without the outlier
    others: Range | None = None  # the tensors' extremes without `checking`, given enough data
    has_outlier: bool = False  # one example far beyond all others. Recurring values are real data.


class _Example(NamedTuple):
    """One example of a piece, or the whole piece if it cannot be split."""

    piece: Piece
    rows: slice
    cost: np.ndarray  # the first three of a `Budget`
    kind: Any  # those of one kind can share a batch


class Reservoir:
    """A seeded random sample of the pieces of batches, with the fewest that fill a budget."""

    def __init__(self, size: int | str | None, seed: int) -> None:
        """`size` is the recipe's `samples`, or None if samples only serve to check the model."""
        self._size, self._random = size, np.random.default_rng(seed)
        self._budget = (
            Budget(size) if isinstance(size, int) else CHECKING if size is None else _FITTING
        )
        self._held: list[tuple[float, Piece, np.ndarray]] = []  # each with its rank and its cost
        self._dropped: list[Range] = []  # the extremes of all the other pieces, as one at most
        self._peaks: list[np.ndarray] = []  # of each tensor, in the two examples with the largest
        self._count, self._works = 0, dict[Any, float]()

    def add(self, pieces: Iterable[Piece], traced: Traced | None) -> None:
        """Offer some pieces. If `traced` is None, they count only for the ranges."""
        for piece in pieces:
            self._count += example_count(piece.inputs)
            self._peaks = _two_largest([*self._peaks, *_peaks(piece.ranges)])
            if traced is None:
                self._drop([piece.ranges])
                continue
            # A copy, since a loader may fill the same array again.
            own = piece._replace(inputs=[x.copy() for x in piece.inputs])
            entry = self._random.random(), own, self._cost(own, traced)
            self._held = sorted([*self._held, entry], key=lambda e: e[0])
            needed = self._needed([cost for _, _, cost in self._held])
            self._drop(each.ranges for _, each, _ in self._held[needed:])
            del self._held[needed:]

    def share(self, peers: Peers) -> None:
        """Sample among the pieces of all processes. Only the chosen pieces are sent."""
        offers = peers.share([(rank, cost) for rank, _, cost in self._held])
        ranked = sorted((offer for own in offers for offer in own), key=lambda offer: offer[0])
        chosen = {rank for rank, _ in ranked[: self._needed([cost for _, cost in ranked])]}
        self._drop(piece.ranges for rank, piece, _ in self._held if rank not in chosen)
        own = [entry for entry in self._held if entry[0] in chosen], self._dropped, self._count
        held, dropped, counts, peaks = zip(*peers.share((*own, self._peaks)), strict=True)
        self._peaks = _two_largest([row for each in peaks for row in each])
        entries = ((r, Piece(x, Range(*ends)), c) for each in held for r, (x, ends), c in each)
        self._held, self._count = sorted(entries, key=lambda e: e[0]), sum(counts)
        self._drop(Range(*ends) for each in dropped for ends in each)

    def samples(self, traced: Traced) -> Samples:
        axes = _batch_axes(traced)
        everything = list(self._examples(axes))
        everything = [everything[i] for i in np.random.default_rng(0).permutation(len(everything))]
        rare, has_outlier = _rare(everything, axes), False
        if self._count >= _FEWEST and len(rare) <= 1:
            second, first = self._peaks
            is_alone = (first / LEAST_GAP > second) & (second > 0)
            has_outlier = bool(is_alone.any() if first.size else rare)
        outliers = rare if has_outlier else set()
        usable = _within(everything, _FITTING) if self._size == "auto" else everything
        usual = [each for each in usable if id(each) not in outliers] or usable
        most = max(example_count(piece.inputs) for _, piece, _ in self._held)

        def batched(examples: Sequence[_Example], spare: float = 1) -> list[Inputs]:
            return list(_batches(examples, axes, most, spare, traced))

        held_out = _within(usual[: len(usual) // 4], CHECKING) if self._size == "auto" else []
        if not (checking := batched(held_out)):
            held_out, checking = [], batched(_within(usual, CHECKING))
        left_out = set(map(id, held_out))
        kept = [e for e in usual if id(e) not in left_out]
        fitting = [piece.inputs for _, piece, _ in self._held]
        if self._size == "auto":
            fitting = batched(kept, 1 / 4) or fitting
        for_gradients = batched(_within(kept, _FOR_GRADIENTS))
        others = None
        if held_out and self._count >= _ENOUGH:
            rest = (e for e in everything if id(e) not in left_out)
            own = (Range(*(ends[e.rows] for ends in e.piece.ranges)) for e in rest)
            others = Range(*(ends[0] for ends in _merged([*self._dropped, *own])))
        whole = fitting[:1]
        return Samples(fitting, for_gradients or whole, checking or whole, others, has_outlier)

    def _examples(self, axes: Any) -> Iterator[_Example]:
        for index, (_, piece, cost) in enumerate(self._held):
            count = example_count(piece.inputs)
            if axes is None:
                yield _Example(piece, slice(None), cost, tuple(x.shape for x in piece.inputs))
                continue
            pairs = zip(piece.inputs, axes, strict=True)
            kind = tuple(index if a is None else x.shape[:a] + x.shape[a + 1 :] for x, a in pairs)
            each = cost / count
            yield from (_Example(piece, slice(row, row + 1), each, kind) for row in range(count))

    def _cost(self, piece: Piece, traced: Traced) -> np.ndarray:
        if (shapes := tuple(x.shape for x in piece.inputs)) not in self._works:
            self._works[shapes] = _work(traced.graph, traced, traced.signature.sizes(shapes))
        work = self._works[shapes]
        return np.array([example_count(piece.inputs), work, sum(x.nbytes for x in piece.inputs)])

    def _needed(self, costs: Sequence[np.ndarray]) -> int:
        return int((np.cumsum(costs, 0) < self._budget[:3]).all(1).sum()) + 1

    def _drop(self, ranges: Iterable[Range]) -> None:
        if every := [*self._dropped, *ranges]:
            self._dropped = [_merged(every)]


def _merged(ranges: Sequence[Range]) -> Range:
    low, high = map(np.concatenate, zip(*ranges, strict=True))
    return Range(low.min(0, keepdims=True), high.max(0, keepdims=True))


def _within(examples: Sequence[_Example], budget: Budget) -> list[_Example]:
    """Take the first examples that fit the budget, and at least one."""
    found, kinds, total = list[_Example](), set[Any](), np.zeros(3)
    for each in examples:
        if not found or (
            len(kinds | {each.kind}) <= budget.shapes and (total + each.cost <= budget[:3]).all()
        ):
            found.append(each)
            kinds.add(each.kind)
            total += each.cost
    return found


def _batches(
    examples: Sequence[_Example], axes: Any, most: int, spare: float, traced: Traced
) -> Iterator[Inputs]:
    """Batch the examples. A short last batch needs compiling, so a `spare` share may be dropped."""
    if axes is None:
        yield from (each.piece.inputs for each in examples)
        return
    kinds: dict[Any, list[_Example]] = {}
    for each in examples:
        kinds.setdefault(each.kind, []).append(each)
    # Loops are stepped through in Python, which takes as long for few examples as for many.
    at_once = _AT_ONCE * (MOST_STEPS if any(n.op == "while" for n in traced.graph.nodes) else 1)
    for alike in kinds.values():
        least = 1 + any("!=" in bound.text for bound in traced.signature.constraints)
        size = min(max(int(at_once // max(alike[0].cost[1], 1)), least), most, len(alike))
        rest = len(alike) % size
        for at in range(0, len(alike) - rest * (rest <= spare * len(alike)), size):
            own = alike[at : at + size]
            inputs = [
                own[0].piece.inputs[leaf]
                if axis is None
                else np.concatenate([_part(each, leaf, axis) for each in own], axis)
                for leaf, axis in enumerate(axes)
            ]
            with contextlib.suppress(ValueError):  # the model may not take so few examples
                traced.signature.sizes([x.shape for x in inputs])
                yield inputs


def _part(example: _Example, leaf: int, axis: int) -> np.ndarray:
    return example.piece.inputs[leaf][(slice(None),) * axis + (example.rows,)]


def _peaks(ranges: Range) -> np.ndarray:
    return np.maximum(-ranges.low, ranges.high)


def _two_largest(rows: list[np.ndarray]) -> list[np.ndarray]:
    return list(np.sort(rows, 0)[-2:])


def _rare(examples: Sequence[_Example], axes: Any) -> set[int]:
    """Find the `id`s of the rare examples in which some tensor is far larger than in the rest."""

    def peaks(each: _Example) -> np.ndarray:
        leaves = [at for at, x in enumerate(each.piece.inputs) if checks.is_float(x)]
        own = (
            each.piece.inputs[at] if axes is None or axes[at] is None else _part(each, at, axes[at])
            for at in leaves
        )
        tensors = _peaks(each.piece.ranges)[each.rows].max(0)
        return np.append(tensors, [abs(x.astype(np.float32)).max(initial=0) for x in own])

    if len(examples) < _FEWEST:
        return set()
    sizes, most = np.array(list(map(peaks, examples))), math.ceil(_RARE * len(examples))
    usual = np.sort(sizes, 0)[-1 - most]
    found = np.flatnonzero(((sizes / outlier_gap(usual, sizes) > usual) & (usual > 0)).any(1))
    return {id(examples[index]) for index in found.tolist()}


def _batch_axes(traced: Traced) -> list[int | None] | None:
    """Find each input's axis of examples, or None if the examples may depend on each other."""
    graph, values, types = traced.graph, traced.values, traced.signature.types
    batch = next((each.shape[0] for each in types if each.shape), None)
    if not isinstance(batch, Dim) or not batch.text.isidentifier():
        return None

    def along(shape: Any) -> list[int]:
        return [axis for axis, size in enumerate(shape) if batch.text in names_in((size,))]

    def mixes(node: Node) -> bool:
        """Whether the node combines examples, as attention or a loop along that axis would."""
        own = along(values.shape(node.input)) if node.operands else []
        if node.op.startswith("gather") and not set(own).isdisjoint(node.options["axes"][2]):
            return True
        is_sequence = (node.op == "conv" and any(own)) or along([node.options.get("length", 0)])
        return bool(is_sequence) or any(len(along(values.shape(v))) > 1 for v in node.outputs)

    axes = [along(each.shape) for each in types]
    for own, each in zip(axes, types, strict=True):
        if [each.shape[axis] for axis in own] not in ([], [batch]):
            return None
        if own and not jax.dtypes.issubdtype(each.dtype, np.generic):  # a key
            return None
    if not can_split(graph, traced.signature) and any(map(mixes, graph.walk())):
        return None
    return [own[0] if own else None for own in axes]


def _work(graph: Graph, traced: Traced, sizes: Sizes) -> float:
    """Estimate the cost of one call, in multiply-adds."""
    total = 0.0
    for node in graph.nodes:
        shapes = [resolve(traced.values.shape(value), sizes) for value in node.outputs]
        depth = 0
        if node.layer:
            weight = resolve(traced.values.shape(node.operands[1]), sizes)[len(steps_of(node)) :]
            depth = math.prod(weight[node.op == "experts" : -1])
        total += sum(map(math.prod, shapes)) * (_VALUE + depth)
        if node.op in control.OPS:
            trips = MOST_STEPS if node.op == "while" else node.options.get("length", 1)
            total += resolve(trips, sizes) * sum(_work(b, traced, sizes) for b in node.subgraphs)
    return total

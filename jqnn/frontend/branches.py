"""Finding the sizes at which a model's Python code takes another branch, to rule them out."""

import contextlib
import dataclasses
import functools
import itertools
import math
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import export

from jqnn.frontend.trace import Traceable, Traced, symbolic_shapes, trace
from jqnn.graph.dims import Dim, Sizes, for_jax, names_in, resolve
from jqnn.graph.ir import Node
from jqnn.graph.jaxpr.comparisons import Equality, watching
from jqnn.graph.ops.keys import is_key
from jqnn.graph.run import Runner

# Each check costs a trace, and perhaps a run. What is beyond these limits is refused unchecked.
_MOST_CHECKS = 128
_LARGEST_SIZE = 8192
_MOST_INPUT_VALUES = 1 << 24
_AT_ONCE = 1 << 20  # values that are compared, at 16 bytes each
# The mean relative difference of two traces of one function, by the bytes of its narrowest float.
_ROUNDING = {2: 1e-2, 4: 1e-4}


def trace_open(
    model: Traceable, args: tuple[Any, ...], shapes: Any, constraints: Sequence[str], batch: str
) -> Traced:
    """A trace with open sizes, whose constraints rule out the sizes at which it would be wrong."""
    traced, equalities = _watched_trace(model, args, shapes, constraints)
    require_same_branches(model, traced, args, batch)
    signature = traced.signature
    leaves = signature.leaves(args)
    sizes = signature.sizes([leaf.shape for leaf in leaves])
    # Nothing shows `if n:`, which matters wherever an empty input can give results.
    results = [names_in(traced.values.shape(value)) for value in traced.graph.outputs]
    empty = [(name, "0") for name in sizes if not all(name in names for names in results)]
    equalities = list(dict.fromkeys(equalities + empty))
    checker = _Checker(model, traced, leaves)
    specs, given = symbolic_shapes(signature)
    added = [
        Dim(" != ".join(equality))
        for equality in equalities
        if not checker.is_harmless(equality, specs, given, sizes, equalities)
    ]
    if not all(constraint.evaluate(sizes) for constraint in added):
        raise other_branch(batch, (leaf.shape for leaf in leaves))
    if not added:
        return traced
    bounds = tuple(dict.fromkeys((*signature.constraints, *added)))
    is_usable = all(bound.evaluate(dict(signature.example)) for bound in bounds)
    example = signature.example if is_usable else tuple(sizes.items())
    signature = dataclasses.replace(signature, constraints=bounds, example=example)
    return dataclasses.replace(traced, signature=signature)


def require_same_branches(
    model: Traceable, traced: Traced, args: tuple[Any, ...], batch: str
) -> None:
    """Compare with a trace at this batch's fixed sizes, which reveals `isinstance(n, int)`."""
    leaves = traced.signature.leaves(args)
    sizes = traced.signature.sizes([leaf.shape for leaf in leaves])
    if sizes:
        fixed = trace(model, traced.signature.arguments.unflatten(leaves))
        if not _agree(traced, fixed, sizes, [leaves]):
            raise other_branch(batch, (leaf.shape for leaf in leaves))


def other_branch(batch: str, shapes: Iterable[tuple[int, ...]]) -> ValueError:
    return ValueError(
        f"the model's code branches on a size, and takes another branch for {batch} "
        f"with {', '.join(map(str, shapes))} than for sizes that stay open"
    )


def _watched_trace(
    model: Traceable, args: tuple[Any, ...], shapes: Any, constraints: Sequence[str]
) -> tuple[Traced, list[Equality]]:
    found: list[Equality] = []

    def apply(weights: Any, *args: Any) -> Any:
        sizes = (size for leaf in jax.tree.leaves(args) for size in leaf.shape)
        if (size := next(filter(export.is_symbolic_dim, sizes), None)) is None:
            return model.apply(weights, *args)
        with watching(size) as equalities:
            results = model.apply(weights, *args)
        found.extend(equalities)
        return results

    return trace(dataclasses.replace(model, apply=apply), args, shapes, constraints), found


class _Checker:
    def __init__(self, model: Traceable, traced: Traced, leaves: list[Any]) -> None:
        self._model, self._traced, self._leaves = model, traced, leaves
        self._checks_left = _MOST_CHECKS

    def is_harmless(
        self,
        equality: Equality,
        specs: Any,
        constraints: list[str],
        sizes: Sizes,
        known: list[Equality],
    ) -> bool:
        """Whether the model, traced with the equality assumed, gives the same results.

        That includes the tests which the code only reaches then. Those in `known` are checked
        by themselves.
        """
        condition = Dim(" == ".join(equality))
        solutions = [*itertools.islice(_solutions([condition, *map(Dim, constraints)], sizes), 2)]
        if not solutions:
            return False
        sizes, is_open = solutions[0], len(solutions) > 1 or len(condition.names) > 1
        try:
            if is_open and (assumed := _as_constraint(equality)):
                # Under an equality, JAX may spell one size in two ways and call them a mismatch.
                with contextlib.suppress(TypeError):
                    return self._agrees(specs, [*constraints, *assumed], sizes, known)
            names = re.compile(rf"\b({'|'.join(condition.names)})\b")
            pin = functools.partial(names.sub, lambda match: str(sizes[match[0]]))
            left = [each for each in constraints if Dim(each).names - condition.names]
            specs, left, known = jax.tree.map(pin, (specs, left, known))
            return self._agrees(specs, left, sizes, known)
        except Exception:  # the model's own code can raise anything
            return False

    def _agrees(
        self, specs: Any, constraints: list[str], sizes: Sizes, known: list[Equality]
    ) -> bool:
        signature = self._traced.signature
        shapes = [resolve(each.shape, sizes) for each in signature.types]
        growth = sum(map(math.prod, shapes)) - sum(x.size for x in self._leaves)
        self._checks_left -= 1
        if self._checks_left < 0 or growth > _MOST_INPUT_VALUES:
            return False
        leaves = list(map(_resized, self._leaves, shapes))
        args = signature.arguments.unflatten(leaves)
        other, further = _watched_trace(self._model, args, specs, constraints)
        known = _respelled(known, constraints)
        return _agree(self._traced, other, sizes, _varied(leaves)) and all(
            self.is_harmless(each, specs, constraints, sizes, known + further)
            for each in further
            if each not in known
        )


def _respelled(equalities: list[Equality], constraints: list[str]) -> list[Equality]:
    """The equalities, spelled as a trace under these constraints spells them."""
    scope = export.SymbolicScope(tuple(map(for_jax, constraints)))
    return jax.tree.map(lambda side: str(*export.symbolic_shape(side, scope=scope)), equalities)


def _solutions(conditions: Sequence[Dim], near: Sizes) -> Iterator[Sizes]:
    """Sizes that meet all the conditions, and differ from `near` in one name of the first."""
    for name in sorted(conditions[0].names):
        candidates = np.arange(1, max(_LARGEST_SIZE, 2 * near[name]) + 1)
        nearest = candidates[np.argsort(abs(candidates - near[name]), stable=True)].tolist()
        # Empty results would agree whatever the branch, so 0 stands only for itself.
        for size in [0] if conditions[0].text == f"{name} == 0" else nearest:
            sizes = {**near, name: size}
            with contextlib.suppress(ZeroDivisionError):
                if all(condition.evaluate(sizes) for condition in conditions):
                    yield sizes


def _as_constraint(equality: Equality) -> list[str]:
    """The equality as JAX takes it, which is with a single term on the left, or else nothing."""
    for sides in (equality, equality[::-1]):
        with contextlib.suppress(ValueError, NotImplementedError):
            export.SymbolicScope(constraints := [" == ".join(sides)])
            return constraints
    return []


def _resized(x: Any, shape: tuple[int, ...]) -> Any:
    """Real data in another shape, since tokens and masks cannot be made up."""
    for axis, size in enumerate(shape):
        if size != x.shape[axis]:
            x = x[(slice(None),) * axis + (np.arange(size) % x.shape[axis],)]
    return x


def _varied(inputs: list[Any]) -> Iterator[list[Any]]:
    """The data, then noise, since an empty cache or a mask of ones can make two branches agree."""
    random = np.random.default_rng(0)

    def noise(x: Any, gain: float) -> Any:
        if is_key(x.dtype) or not x.size:
            return x
        x = np.asarray(x)
        if jnp.issubdtype(x.dtype, jnp.inexact):
            y = random.normal(0, gain * max(1, float(np.median(abs(x)))), x.shape)
            return (y if np.any(x.real < 0) else abs(y)).astype(x.dtype)
        low, high = min(int(x.min()), 0), max(int(x.max()), 1)
        y = random.integers(low, high, x.shape, endpoint=True)
        y.flat[0] = low if x.flat[0] == high else high
        return y.astype(x.dtype)

    yield inputs
    yield from ([noise(x, gain) for x in inputs] for gain in (1, 100))


def _agree(a: Traced, b: Traced, sizes: Sizes, batches: Iterable[list[Any]]) -> bool:
    if a.signature.results != b.signature.results:
        return False
    if _steps(a, sizes) == _steps(b, sizes):
        return True
    floats = [t.dtype for v, t in enumerate(a.values.types) if t.dtype and a.values.is_float(v)]
    rounding = _ROUNDING[min([4, *(dtype.itemsize for dtype in floats)])]
    first, second = _compiled(a, sizes), _compiled(b, sizes)
    pairs = (pair for x in batches for pair in zip(first(x), second(x), strict=True))
    with jax.debug_nans(False):
        return all(_is_near(np.asarray(x), np.asarray(y), rounding) for x, y in pairs)


def _is_near(x: np.ndarray, y: np.ndarray, rounding: float) -> bool:
    """Relative to each value, so that a mask or a larger output cannot hide a difference."""
    if (x.shape, x.dtype) != (y.shape, y.dtype):
        return False
    parts, total = x.size // _AT_ONCE | 1, 0.0
    sample = abs(x.ravel()[::parts].astype(np.complex128))
    typical = np.median(sample[np.isfinite(sample)]) if np.isfinite(sample).any() else 0
    for pair in zip(*(np.array_split(each.ravel(), parts) for each in (x, y)), strict=True):
        a, b = (each.astype(np.complex128) for each in pair)
        differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
        if not np.isfinite([a := a[differs], b := b[differs]]).all():
            return False
        total += np.sum(abs(a - b) / (np.maximum(abs(a), abs(b)) + typical))
    return bool(total <= rounding * x.size)


def _steps(traced: Traced, sizes: Sizes) -> list[Any]:
    def known(value: int | None) -> Any:
        if value is None:
            return None
        content = traced.values.constants.get(value)
        checksum = isinstance(content, np.ndarray) and zlib.crc32(content.tobytes())
        return resolve(traced.values.shape(value), sizes), checksum, places.get(value)

    def settings(node: Node) -> list[Any]:
        return [resolve(option, sizes) for option in node.options.values() if not node.subgraphs]

    nodes = list(traced.graph.walk())
    graphs = (traced.graph, *(graph for node in nodes for graph in node.subgraphs))
    defined = (*(v for g in graphs for v in g.inputs), *(v for node in nodes for v in node.outputs))
    places = {value: place for place, value in enumerate(defined)}
    steps = [(n.op, n.layer, settings(n), list(map(known, n.inputs))) for n in nodes]
    return [*steps, *map(known, traced.graph.outputs)]


def _compiled(traced: Traced, sizes: Sizes) -> Callable[[list[Any]], list[Any]]:
    def run(constants: Any, inputs: list[Any]) -> list[Any]:
        results = Runner(constants, sizes).run(traced.graph, *inputs)
        return [jax.random.key_data(y) if is_key(y.dtype) else y for y in results]

    return functools.partial(jax.jit(run), traced.values.constants)

"""Tracing a model for batches whose shapes are learned one batch at a time."""

import zlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jqnn._util import first_line
from jqnn.core import checks
from jqnn.core.compare import compare
from jqnn.graph.dims import Sizes, resolve
from jqnn.graph.ir import Node
from jqnn.graph.run import Runner
from jqnn.graph.signature import argument_names
from jqnn.graph.trace import Traceable, Traced, open_shapes, trace
from jqnn.workflows.models import TrainingModeError

Shapes = list[tuple[int, ...]]

_MOST_CHECKS = 8  # each new shape costs a trace
_SAME_DB = 35  # two traces of one bfloat16 function are at least this near


class Tracer:
    """Keeps `traced` general enough for every batch so far, as far as the model's code allows."""

    def __init__(self, model: Traceable, shapes: Any, constraints: Sequence[str]) -> None:
        if constraints and shapes is None:
            raise ValueError(f"constraints={constraints!r} needs shapes=, to name the sizes")
        if shapes is None and model.sizes is not None:
            shapes, constraints = model.sizes
        self._model, self._shapes = model, shapes
        self._constraints = (constraints,) if isinstance(constraints, str) else tuple(constraints)
        self.seen: list[Shapes] = []
        self._last: Traced | None = None
        self.traced: Traced | None = None
        self.why_fixed = ""  # set if some size had to stay fixed

    def for_batch(self, index: int, args: tuple[Any, ...]) -> Traced:
        """A trace that takes this batch: `traced`, unless its sizes are fixed."""
        if self.traced is None:
            self.traced = self._first(args)
        try:
            shapes = [leaf.shape for leaf in self.traced.signature.leaves(args)]
            if self._shapes is not None:
                self.traced.signature.sizes(shapes)
        except (TypeError, ValueError) as error:
            raise type(error)(f"batch {index}: {error}") from None
        for known in (self.traced, self._last):
            if known is not None and _fits(known, shapes):
                if shapes not in self.seen and len(self.seen) < _MOST_CHECKS:
                    self._require_same_branches(known, args, f"batch {index}")
                self._remember(shapes)
                return known

        structure, first = self.traced.signature.arguments, self.seen[0]
        args = jax.tree.unflatten(structure, self.traced.signature.leaves(args))
        if list(map(len, shapes)) != list(map(len, first)):
            raise ValueError(
                f"batch {index} has shape {_show(shapes)}, but batch 0 has {_show(first)}"
            )
        self._remember(shapes)
        if (wider := self._open(args)) is not None:
            self.traced = wider
            return wider
        self._last = self._fixed(args, f"batch {index}", f", unlike batch 0 with {_show(first)}")
        return self._last

    def _remember(self, shapes: Shapes) -> None:
        # Only which sizes vary together matters, and a few batches show that.
        if shapes not in self.seen:
            self.seen = [*self.seen[:64], shapes]

    def _first(self, args: tuple[Any, ...]) -> Traced:
        self._remember([leaf.shape for leaf in jax.tree.leaves(args)])
        if self._shapes is None:
            return self._open(args) or self._fixed(args, "batch 0")
        try:
            traced = trace(self._model, args, self._shapes, self._constraints)
            return self._require_same_branches(traced, args, "batch 0")
        except TrainingModeError:
            raise
        except Exception as error:
            self._fixed(args, "batch 0")
            raise ValueError(
                f"the model cannot be traced with shapes={self._shapes!r} and "
                f"constraints={self._constraints!r}: {first_line(error)}"
            ) from error

    def _open(self, args: tuple[Any, ...]) -> Traced | None:
        for shapes in open_shapes(self.seen):
            try:
                named = jax.tree.unflatten(jax.tree.structure(args), shapes)
                return self._require_same_branches(trace(self._model, args, named), args, "a batch")
            except TrainingModeError:
                raise
            except Exception as error:  # the model's own code can raise anything
                cause = first_line(error)
        self.why_fixed = self.why_fixed or cause
        return None

    def _require_same_branches(self, traced: Traced, args: tuple[Any, ...], batch: str) -> Traced:
        """An open size is never equal to a number, so `if n == 6` silently takes its other side."""
        leaves = traced.signature.leaves(args)
        sizes = traced.signature.sizes([leaf.shape for leaf in leaves])
        if not sizes:
            return traced
        fixed = trace(self._model, jax.tree.unflatten(traced.signature.arguments, leaves))
        if _steps(traced, sizes) == _steps(fixed, sizes):
            return traced
        expected, found = (_outputs(each, sizes, leaves) for each in (fixed, traced))
        is_alike = [y.shape for y in expected] == [y.shape for y in found]
        if is_alike and not compare(expected, found).sqnr_db < _SAME_DB:
            return traced
        raise ValueError(
            f"the model's code branches on a size, and takes another branch for {batch} "
            f"with {_show([leaf.shape for leaf in leaves])} than for sizes that stay open"
        )

    def _fixed(self, args: tuple[Any, ...], batch: str, contrast: str = "") -> Traced:
        try:
            return trace(self._model, args)
        except TrainingModeError:
            raise
        except Exception as error:
            named = zip(argument_names(args), jax.tree.leaves(args), strict=True)
            given = ", ".join(f"{name} of shape {x.shape}" for name, x in named)
            has_extra = len(args) > 1 and "positional argument" in str(error)
            hint = ". To drop labels, pass inputs=lambda batch: batch[0]" if has_extra else ""
            if isinstance(error, jax.errors.ConcretizationTypeError):
                hint = (
                    ". Every argument is traced, so bind a flag with functools.partial or a lambda"
                )
            raise ValueError(
                f"the model fails on {batch}, which has {given}{contrast}: "
                f"{first_line(error)}{hint}"
            ) from error


def _steps(traced: Traced, sizes: Sizes) -> list[Any]:
    def known(value: int | None) -> Any:
        if value is None:
            return None
        content = traced.values.constants.get(value)
        checksum = isinstance(content, np.ndarray) and zlib.crc32(content.tobytes())
        return resolve(traced.values.shape(value), sizes), checksum

    def settings(node: Node) -> list[Any]:
        return [resolve(option, sizes) for option in node.options.values() if not node.subgraphs]

    steps = [(n.op, n.layer, settings(n), list(map(known, n.inputs))) for n in traced.graph.walk()]
    return [*steps, *map(known, traced.graph.outputs)]


def _outputs(traced: Traced, sizes: Sizes, inputs: list[Any]) -> list[Any]:
    def run(constants: Any, *inputs: Any) -> list[Any]:
        results = Runner(constants, sizes).run(traced.graph, *inputs)
        return [y for y in results if checks.is_float(y) or checks.is_integer(y)]

    return jax.jit(run)(traced.values.constants, *inputs)


def _fits(traced: Traced, shapes: Shapes) -> bool:
    try:
        traced.signature.sizes(shapes)
    except ValueError:
        return False
    return True


def _show(shapes: Shapes) -> str:
    return ", ".join(map(str, shapes))

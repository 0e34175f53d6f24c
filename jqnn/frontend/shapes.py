"""Tracing a model for batches whose shapes are learned one batch at a time."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from jqnn._util import first_line
from jqnn.frontend.branches import other_branch, require_same_branches, trace_open
from jqnn.frontend.models import TrainingModeError
from jqnn.frontend.trace import Traceable, Traced, open_shapes, trace
from jqnn.graph.signature import Signature, argument_names

Shapes = list[tuple[int, ...]]

_MOST_CHECKS = 8  # each new shape costs a trace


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
            if known is not None and _fits(
                dataclasses.replace(known.signature, constraints=()), shapes
            ):
                if not _fits(known.signature, shapes):
                    raise other_branch(f"batch {index}", shapes)
                if shapes not in self.seen and len(self.seen) < _MOST_CHECKS:
                    require_same_branches(self._model, known, args, f"batch {index}")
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
            return trace_open(self._model, args, self._shapes, self._constraints, "batch 0")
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
                return trace_open(self._model, args, named, (), "a batch")
            except TrainingModeError:
                raise
            except Exception as error:  # the model's own code can raise anything
                cause = first_line(error)
        self.why_fixed = self.why_fixed or cause
        return None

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


def _fits(signature: Signature, shapes: Shapes) -> bool:
    try:
        signature.sizes(shapes)
    except ValueError:
        return False
    return True


def _show(shapes: Shapes) -> str:
    return ", ".join(map(str, shapes))

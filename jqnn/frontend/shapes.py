"""Tracing a model for batches whose shapes are learned one batch at a time."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from jqnn._util import first_line, warn
from jqnn.frontend.branches import other_branch, require_same_branches, trace_open
from jqnn.frontend.handwritten import HandwrittenError, form_of
from jqnn.frontend.lengths import token_limits, with_bounds, with_open_lengths
from jqnn.frontend.models import TrainingModeError
from jqnn.frontend.trace import Traceable, Traced, example_of, open_shapes, trace
from jqnn.graph.containers import KeywordArgs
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
        self.takes_layers = False  # whether a model of jqnn's own layers is welcome

    def for_batch(self, index: int, args: tuple[Any, ...]) -> Traced:
        """A trace that takes this batch: `traced`, unless its sizes are fixed."""
        if self.traced is None:
            self.traced = self._first(args)
            if not self.takes_layers and (form := form_of(self.traced.graph)):
                raise HandwrittenError(form)
        try:
            shapes = [leaf.shape for leaf in self.traced.signature.leaves(args)]
            if self._shapes is not None:
                self.traced.signature.sizes(shapes)
        except (TypeError, ValueError) as error:
            raise type(error)(f"batch {index}: {error}") from None
        for known in filter(None, (self.traced, self._last)):
            if _fits(known.signature, shapes):
                if shapes not in self.seen and len(self.seen) < _MOST_CHECKS:
                    require_same_branches(self._model, known, args, f"batch {index}")
                self._remember(shapes)
                if known is self.traced:
                    known = self.traced = _confirmed(known, shapes)
                return known
            if _is_other_branch(known.signature, shapes):
                raise other_branch(f"batch {index}", shapes)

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

    def warn_if_fixed(self) -> None:
        if self.why_fixed and self.traced is not None:
            warn(
                f"the model takes only {', '.join(map(str, self.traced.signature.types))}, since "
                f"its code needs fixed sizes ({self.why_fixed}). Write x.shape[0] for "
                "len(x). If it takes one example at a time, quantize jax.vmap(model); else see "
                "shapes= and constraints="
            )

    def _remember(self, shapes: Shapes) -> None:
        # Only which sizes vary together matters, and a few batches show that.
        if shapes not in self.seen:
            self.seen = [*self.seen[:64], shapes]

    def _first(self, args: tuple[Any, ...]) -> Traced:
        args, shapes = self._model.bound(args), self._shapes
        if isinstance(args[0], KeywordArgs):
            shapes = _by_keyword(args[0], shapes)
        self._remember([leaf.shape for leaf in jax.tree.leaves(args)])
        if self._shapes is None:
            return self._open(args) or self._fixed(args, "batch 0")
        try:
            return trace_open(self._model, args, shapes, self._constraints, "batch 0")
        except TrainingModeError:
            raise
        except Exception as error:
            self._fixed(args, "batch 0")
            raise ValueError(
                f"the model cannot be traced with shapes={self._shapes!r} and "
                f"constraints={self._constraints!r}: {first_line(error)}"
            ) from error

    def _open(self, args: tuple[Any, ...]) -> Traced | None:
        leaves, structure = jax.tree.flatten(args)

        def attempt(shapes: list[str], bounds: list[str]) -> Traced:
            named = jax.tree.unflatten(structure, shapes)
            limits = token_limits(shapes, leaves, self._model.max_tokens)
            return trace_open(self._model, args, named, [*limits, *bounds], "a batch")

        for shapes in open_shapes(self.seen):
            try:
                found = with_open_lengths(attempt, shapes, leaves, self.seen)
                return found or with_bounds(attempt, shapes, self.seen)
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
            own = self._model.parameters.ordered
            keys = set(args[0] if len(args) == 1 and type(args[0]) is dict else ())
            if keys.intersection(own) and (others := keys.difference(own)):
                hint = (
                    f". The dict is one argument, since the model has no parameter "
                    f"{min(others, key=str)!r}. To pass keywords, drop that with inputs="
                )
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


def _confirmed(traced: Traced, shapes: Shapes) -> Traced:
    """Stop treating a length as guessed once the batches have varied it."""
    own, sizes = traced.signature, traced.signature.sizes(shapes)
    left = tuple(name for name, size in own.example if name in own.guessed and sizes[name] == size)
    if len(left) == len(own.guessed):
        return traced
    signature = dataclasses.replace(own, guessed=left, example=example_of(sizes, own.constraints))
    return dataclasses.replace(traced, signature=signature)


def _is_other_branch(signature: Signature, shapes: Shapes) -> bool:
    """Whether only a `!=` constraint refuses these shapes. One on a guessed size is ignored."""
    tests = (c for c in signature.constraints if "!=" in c.text)
    firm = tuple(c for c in tests if c.names.isdisjoint(signature.guessed))
    loose, strict = (dataclasses.replace(signature, constraints=own) for own in ((), firm))
    return _fits(loose, shapes) and not _fits(strict, shapes)


def _by_keyword(named: KeywordArgs, shapes: Any) -> Any:
    """`shapes=` as it may be written for a dict, or for the arguments in their order."""
    if not isinstance(shapes, dict | tuple | list):
        return shapes
    own = shapes if isinstance(shapes, dict) or len(shapes) != 1 else shapes[0]
    if isinstance(own, tuple | list) and len(own) == len(named):
        own = dict(zip(named, own, strict=True))
    if isinstance(own, dict) and own.keys() == named.keys():
        return (KeywordArgs({name: own[name] for name in named}),)
    if own is None or isinstance(own, str):
        return shapes
    raise ValueError(f"shapes={shapes!r} must give a shape for each of {list(named)}")


def _show(shapes: Shapes) -> str:
    return ", ".join(map(str, shapes))

"""The shapes and types at which an ONNX model is traced."""

import dataclasses
import keyword
import re
from collections.abc import Sequence
from typing import Any

import jax
from jax import export

from jqnn._util import first_line
from jqnn.core import checks
from jqnn.frontend.trace import BATCH
from jqnn.graph.dims import Dim, names_in, resolve
from jqnn.graph.jaxpr import plain
from jqnn.interop.onnx_in.reading import Input
from jqnn.interop.onnx_in.values import usable

Shape = tuple[int | Dim, ...]

_FUNCTIONS = ("min", "max", "mod", "floordiv")
_EXAMPLE_SIZES = (64, 224, 1024, 16, 4, 1)


def declared_shapes(inputs: Sequence[Input]) -> list[Shape]:
    """Open sizes keep their names. Those without one are the batch if they lead, or else new."""
    named = {size for each in inputs for size in each.shape or () if _is_name(size)}
    fresh: dict[Any, Dim] = {}

    def size_of(each: Input, axis: int, size: int | str) -> int | Dim:
        if isinstance(size, int):
            return size
        terms = re.split(r"\s*[+*]\s*", size)
        if all(term in named or term.isdecimal() for term in terms):
            return int(size) if size.isdecimal() else Dim(size)
        is_unnamed = re.fullmatch(r"(unk__\d+|None|\?|-1)?", size) is not None
        if is_unnamed and axis == 0:
            return Dim(BATCH)
        return fresh.setdefault(
            (each.name, axis) if is_unnamed else size, Dim(f"size_{len(fresh)}")
        )

    shapes = []
    for each in inputs:
        if each.shape is None:
            raise ValueError(f"the file gives no shape for the input {each.name!r}: pass shapes=")
        shapes.append(tuple(size_of(each, *pair) for pair in enumerate(each.shape)))
    return shapes


def given_shapes(inputs: Sequence[Input], shapes: Any) -> list[Shape]:
    """`shapes=` in the notation of `jax.export`, where `_` and `...` are as the file has them."""
    specs = [shapes] * len(inputs) if isinstance(shapes, str) else shapes
    if not isinstance(specs, list | tuple) or len(specs) != len(inputs):
        raise ValueError(
            f"shapes={checks.brief(shapes)} needs one entry for each of the inputs "
            f"{[each.name for each in inputs]}"
        )
    declared = declared_shapes([dataclasses.replace(x, shape=x.shape or ()) for x in inputs])
    parsed = []
    for each, spec, own in zip(inputs, specs, declared, strict=True):
        try:
            parsed.append(_filled(spec or "...", None if each.shape is None else own))
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"shapes={spec!r} does not fit the input {each.name!r} of shape {each.shape}: "
                f"{first_line(error).removeprefix('ValueError: ')}"
            ) from error
    return parsed


def _filled(spec: str, own: Shape | None) -> Shape:
    text = re.sub(r"^\((.*?),?\s*\)$", r"\1", spec.strip())
    terms = [term.strip() for term in re.split(r",(?![^(]*\))", text) if term.strip()]
    if own is not None:
        terms = (
            [*terms[:-1], *["_"] * (len(own) - len(terms) + 1)] if "..." in terms[-1:] else terms
        )
        if len(terms) != len(own):
            raise ValueError(f"it has {len(terms)} sizes")
        terms = [str(size) if term == "_" else term for term, size in zip(terms, own, strict=True)]
    return plain(export.symbolic_shape(", ".join(terms)))


def fixed(shapes: Sequence[Shape], name: str, value: int) -> list[Shape]:
    """With one of the open sizes given."""
    texts = (re.sub(rf"\b{name}\b", str(value), ", ".join(map(str, shape))) for shape in shapes)
    return [plain(export.symbolic_shape(text)) for text in texts]


def examples(
    inputs: Sequence[Input], shapes: Sequence[Shape], constraints: Sequence[str]
) -> tuple[jax.ShapeDtypeStruct, ...]:
    """Inputs of a batch of 1 and of other sizes that the constraints allow."""
    names, leading = names_in(tuple(shapes)), names_in(tuple(shape[:1] for shape in shapes))
    for batch, size in ((b, s) for b in (1, 2, *_EXAMPLE_SIZES) for s in _EXAMPLE_SIZES):
        sizes = {name: batch if name in leading else size for name in names}
        if all(Dim(text).evaluate(sizes) for text in constraints):
            pairs = zip(inputs, shapes, strict=True)
            return tuple(jax.ShapeDtypeStruct(resolve(s, sizes), usable(x.dtype)) for x, s in pairs)
    raise ValueError(f"found no sizes that meet the constraints {list(constraints)}")


def _is_name(size: int | str) -> bool:
    return (
        isinstance(size, str)
        and re.fullmatch(r"(?!unk__)[A-Za-z]\w*", size, re.ASCII) is not None
        and not keyword.iskeyword(size)
        and size not in _FUNCTIONS
    )

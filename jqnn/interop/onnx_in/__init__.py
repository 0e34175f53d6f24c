"""Importing ONNX models."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.errors import InconclusiveDimensionOperation

from jqnn._util import PathLike, Shapes, first_line, suggest, warn
from jqnn.core import checks
from jqnn.core.formats import FLOAT8
from jqnn.graph.dims import is_fixed, names_in
from jqnn.interop.building import build, build_for_any_batch
from jqnn.interop.onnx_in import inputs, interpreter
from jqnn.interop.onnx_in.bounds import NeedsSize, helpful_bounds
from jqnn.interop.onnx_in.interpreter import OPERATORS
from jqnn.interop.onnx_in.reading import Graph, read_graph
from jqnn.interop.onnx_in.values import traced, usable
from jqnn.interop.operators import Refusal, require_supported
from jqnn.interop.ports import Port, described
from jqnn.model.qmodel import QModel

__all__ = ["OPERATORS", "from_onnx"]

_MOST_BOUNDS = 32
_DOUBLE = 11  # its number among ONNX's types
_TAKING_CODES = ("QuantizeLinear", "DequantizeLinear", "Constant")
_SMALL_FLOATS = (*FLOAT8, "float4_e2m1fn", "float8_e8m0fnu")


def from_onnx(
    path: PathLike,
    *,
    outputs: Sequence[str] | None = None,
    shapes: Shapes = None,
    constraints: Sequence[str] = (),
) -> QModel:
    """An ONNX file, quantized or float, as a model that gives ONNX Runtime's integers.

    Args:
        outputs: The tensors to give in place of the file's own outputs.
        shapes, constraints: Fix, rename or bound the inputs' sizes, as in `jax.export`.
    """
    graph = read_graph(path)
    graph = graph.giving(graph.outputs if outputs is None else _tensor_names(graph, outputs))
    require_supported(repr(str(path)), [*interpreter.refusals(graph), *_refused_types(graph)])
    if _has_doubles(graph) and usable(np.float64) != np.float64:
        warn(f"{str(path)!r} uses float64, which runs as float32 unless JAX_ENABLE_X64=1 is set")
    types = {each.name: each.dtype for each in graph.inputs}
    names = list(types)

    def function(*arrays: Any) -> Any:
        given = dict(zip(names, arrays, strict=True))
        results = tuple(map(traced, interpreter.run(graph, given, types)))
        return results[0] if outputs is None and len(results) == 1 else results

    options: dict[str, Any] = {
        "metadata": described(map(Port, names), map(Port, graph.outputs)),
        "fuse_as": "onnx-qdq",
    }
    bounds = [constraints] if isinstance(constraints, str) else list(constraints)
    if shapes is not None:
        sizes = inputs.given_shapes(graph.inputs, shapes)
        return _traced(functools.partial(build, function, **options), graph, sizes, bounds)

    def build_declared(args: Any, specs: tuple[str, ...], constraints: list[str]) -> QModel:
        is_open = any(not spec.partition(",")[0].isdecimal() for spec in specs if spec)
        make = build if is_open else build_for_any_batch
        return make(function, args, specs, constraints=constraints, **options)

    sizes = inputs.declared_shapes(graph.inputs)
    try:
        return _traced(build_declared, graph, sizes, bounds)
    except ValueError as error:
        if is_fixed(tuple(sizes)) or not is_fixed(tuple(shape[1:] for shape in sizes)):
            raise
        cause = first_line(error.__cause__ or error)
    # Exporters often call the batch open, though some constant is made for one example.
    model = build_for_any_batch(function, inputs.examples(graph.inputs, sizes, ()), **options)
    warn(f"{str(path)!r} does not work for an open batch, so examples run one by one: {cause}")
    return model


def _traced(
    make: Callable[..., QModel], graph: Graph, sizes: list[inputs.Shape], bounds: list[str]
) -> QModel:
    """The model, under whatever more its open sizes turn out to need."""
    specs = tuple(", ".join(map(str, shape)) for shape in sizes)
    try:
        return make(inputs.examples(graph.inputs, sizes, bounds), specs, constraints=bounds)
    except NeedsSize as need:
        model = _traced(make, graph, inputs.fixed(sizes, need.name, need.value), [])
        warn(
            f"the model calls the size {need.name!r} open, but reshapes as if it were {need.value}"
        )
        return model
    except (ValueError, TypeError, InconclusiveDimensionOperation) as error:
        more = list(dict.fromkeys([*bounds, *helpful_bounds(error)]))
        if len(set(bounds)) < len(more) <= _MOST_BOUNDS:
            return _traced(make, graph, sizes, more)
        message = first_line(error).partition(": ")[2].removesuffix(".")
        if (
            names_in(tuple(sizes)).isdisjoint(re.findall(r"\w+", message))
            and "sizes" not in message
        ):
            raise
        raise ValueError(
            f"{message}. The inputs were traced as {specs}: if open sizes are the cause, fix or "
            "relate them with shapes= and constraints="
        ) from error


def _tensor_names(graph: Graph, outputs: Any) -> tuple[str, ...]:
    if isinstance(outputs, str) or not isinstance(outputs, Sequence) or not outputs:
        raise TypeError(f"outputs must be a list of tensors' names, got {checks.brief(outputs)}")
    for name in set(outputs).difference(graph.names):
        raise ValueError(
            f"outputs names {name!r}, which the model lacks. {suggest(name, graph.names)}"
        )
    return tuple(outputs)


def _refused_types(graph: Graph) -> Iterator[Refusal]:
    types = {each.name: each.dtype for each in graph.inputs}
    types |= {name: constant.dtype for name, constant in graph.constants.items()}
    for each in graph.inputs:
        if not _is_supported(each.dtype, takes_codes=True):
            yield Refusal("an input", each.name, f"the type {each.dtype or 'sequence or map'}")
    for node in graph.nodes:
        held = (value.dtype for value in node.attributes.values() if isinstance(value, np.ndarray))
        for dtype in dict.fromkeys(
            [*(types[name] for name in node.inputs if name in types), *held]
        ):
            if not _is_supported(dtype, node.op.endswith(_TAKING_CODES)):
                yield Refusal(node.op, node.name, f"the type {dtype}")


def _is_supported(dtype: Any, takes_codes: bool) -> bool:
    if dtype is None or dtype == np.dtype(object):
        return False
    is_float = jnp.issubdtype(dtype, jnp.floating) and (
        dtype.itemsize > 1 or (takes_codes and dtype.name in _SMALL_FLOATS)
    )
    return bool(is_float or jnp.issubdtype(dtype, jnp.integer) or dtype == np.dtype(bool))


def _has_doubles(graph: Graph) -> bool:
    attributes = [value for node in graph.nodes for value in node.attributes.values()]
    held = [*graph.inputs, *graph.constants.values(), *attributes]
    is_cast = any(node.attributes.get("to") == _DOUBLE for node in graph.nodes)
    return is_cast or any(str(getattr(each, "dtype", "")) == "float64" for each in held)

"""`from_onnx`: read the file, and trace its graph with as many open sizes as it allows."""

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
from jqnn.interop.onnx_in.reading import OnnxGraph, read_graph
from jqnn.interop.onnx_in.values import traced, usable
from jqnn.interop.operators import Refusal, require_supported
from jqnn.interop.ports import Port, described
from jqnn.model.qmodel import QModel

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
    """Import a quantized or float ONNX file as a `QModel`.

    Integer operators return the same integers as ONNX Runtime's CPU kernels on x86. A float file
    gives a float `QModel`, which `jqnn.quantize_model` accepts. It needs the extra `onnx`.

    The model takes the file's inputs by position or by name, in the file's types and layout. Each
    layer has its node's name. Symbolic dimensions stay open, and a file for one example takes any
    batch size. If a node needs a bound on a size, as `positions[:length]` does, the model refuses
    inputs past it. If a reshape treats an open size as a constant, the size is fixed, with a
    warning.

    Args:
        path: The ONNX file. Its external data must lie in the same folder or below it, or be linked
            to the same folder as the file is, as in a model hub's cache.
        outputs: The names of tensors to return, as a tuple, in place of the file's outputs.
            Operators that they do not depend on are dropped, and need not be supported.
        shapes: The shape of each input in the notation of `jax.export`, to fix or rename its sizes.
            For example, "n, 3, 2*h, 2*w" asks for an even height and width.
        constraints: Bounds on the named sizes, such as "length <= 512".

    Returns:
        A `QModel` that returns one array, or a tuple in the file's order. The entries "inputs" and
        "outputs" of its `metadata` are JSON lists that hold each tensor's "name".

    Raises:
        ValueError: If the file is damaged, or uses operators that jqnn does not support. The
            message lists them all, with their nodes.

    Examples:
        >>> import tempfile
        >>> import numpy as np
        >>> import jqnn
        >>> x, w = np.random.default_rng(0).normal(size=(2, 8, 8)).astype("float32")
        >>> qmodel = jqnn.quantize_model(lambda x: x @ w, [x], "w8a8")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     exported = jqnn.interop.to_onnx(qmodel, f"{folder}/model.onnx")
        ...     imported = jqnn.interop.from_onnx(exported.path)
        >>> imported(x[:3]).shape
        (3, 8)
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
    make: Callable[..., QModel], graph: OnnxGraph, sizes: list[inputs.Shape], bounds: list[str]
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


def _tensor_names(graph: OnnxGraph, outputs: Any) -> tuple[str, ...]:
    if isinstance(outputs, str) or not isinstance(outputs, Sequence) or not outputs:
        raise TypeError(f"outputs must be a list of tensors' names, got {checks.brief(outputs)}")
    for name in set(outputs).difference(graph.names):
        raise ValueError(
            f"outputs names {name!r}, which the model lacks. {suggest(name, graph.names)}"
        )
    return tuple(outputs)


def _refused_types(graph: OnnxGraph) -> Iterator[Refusal]:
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


def _has_doubles(graph: OnnxGraph) -> bool:
    attributes = [value for node in graph.nodes for value in node.attributes.values()]
    held = [*graph.inputs, *graph.constants.values(), *attributes]
    is_cast = any(node.attributes.get("to") == _DOUBLE for node in graph.nodes)
    return is_cast or any(str(getattr(each, "dtype", "")) == "float64" for each in held)

"""`to_tflite`."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import flatbuffers
import jax
import numpy as np

from jqnn._util import PathLike, lookup, replacing, warn, writable_file
from jqnn.core import checks
from jqnn.graph.dims import Dim, Sizes, for_jax, names_in, resolve, symbols
from jqnn.graph.signature import Signature
from jqnn.interop.symbolic import with_sizes
from jqnn.interop.tflite_out.flatbuffer import Subgraph, serialized
from jqnn.interop.tflite_out.walk import Sides, Walk
from jqnn.interop.writing.names import port_names
from jqnn.interop.writing.result import TFLiteExport
from jqnn.model.entries import EntryPoints
from jqnn.model.qmodel import Program, QModel, parts, require_qmodel

_SIGNATURE = "serving_default"  # the name that LiteRT's own converters give a model's only one
_PORT_TYPES = {name: np.dtype(name) for name in ("float32", "int8", "uint8", "int16")}


def to_tflite(
    qmodel: QModel | EntryPoints,
    path: PathLike,
    *,
    input_dtype: Any = "float32",
    output_dtype: Any = "float32",
    sizes: Mapping[str, int] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    metadata: Mapping[str, str] | None = None,
) -> TFLiteExport:
    """Write the model with LiteRT's builtin operators, and say what will run in float.

    For a model of the recipe "litert", LiteRT's reference kernels give jqnn's integers.

    Args:
        qmodel: The model. Each of several entry points becomes a signature.
        path: The file to write. Nothing is written if any op has no TFLite form.
        input_dtype: With "int8", "uint8" or "int16", the file takes codes in place of floats.
        output_dtype: The same for what it gives.
        sizes: Fixes open sizes, as in `{"batch": 1}`. The others stay open where they can.
        input_names: One for each array that it takes. By default they are those of the file that
            it was imported from, or else come from its arguments' structure.
        output_names: The same for the arrays that it returns.
        metadata: Text to keep in the file, by name.
    """
    models = qmodel if isinstance(qmodel, EntryPoints) else {_SIGNATURE: require_qmodel(qmodel)}
    dtypes = _port_type("input_dtype", input_dtype), _port_type("output_dtype", output_dtype)
    asked, notes = _checked_sizes(sizes, models), _checked_metadata(metadata)
    writable_file(path)
    subgraphs, walks = list[Subgraph](), list[Walk]()
    for name, model in models.items():
        try:
            names = port_names(model, input_names, output_names)
            subgraph, walk = _written(model, name, names, dtypes, asked)
        except ValueError as error:
            if len(models) > 1:
                error.args = (f"entry point {name!r}: {error}",)
            raise
        subgraphs.append(subgraph)
        walks.append(walk)
    try:
        content = serialized(subgraphs, notes)
    except flatbuffers.builder.BuilderSizeError:
        raise ValueError("the model needs more than the 2 GB that a TFLite file holds") from None
    with replacing(path) as stream:
        stream.write(content)
    _warn_of_differences([parts(model)[0] for model in models.values()], walks)
    prefix = {name: f"{name}:" * (len(models) > 1) for name in models}
    inputs = tuple(prefix[graph.signature] + x.name for graph in subgraphs for x in graph.inputs)
    outputs = tuple(prefix[graph.signature] + y.name for graph in subgraphs for y in graph.outputs)
    steps = tuple(step for walk in walks for step in walk.float_ops.values())
    layers = tuple(
        dict.fromkeys(
            name for walk in walks for name, node in walk.float_layers.items() if node.layer
        )
    )
    return TFLiteExport(Path(path), len(content), inputs, outputs, steps, layers)


def _written(
    model: QModel, name: str, names: Sides[Sequence[str]], dtypes: Sides[np.dtype], asked: Sizes
) -> tuple[Subgraph, Walk]:
    """With as few sizes fixed as LiteRT's operators allow."""
    program, constants = parts(model)
    example, failures = _example(program.signature, asked), list[ValueError]()
    for fixed in _ever_more(program.signature, example, asked):
        own = with_sizes(program, {size: example[size] for size in fixed})
        walk = Walk(own, constants, example)
        try:
            subgraph = walk.run(name, names, dtypes)
        except ValueError as error:
            failures.append(error)
            continue
        if unasked := {size: example[size] for size in sorted(fixed - asked.keys())}:
            types = ", ".join(map(str, own.signature.types))
            why = "LiteRT cannot check the model's constraints"
            why = " ".join(str(failures[-1]).split()[5:]) if failures else why
            warn(f"the file takes only {types}. To choose, pass sizes={unasked}. The cause: {why}")
        return subgraph, walk
    raise failures[-1]


def _batch_sizes(signature: Signature) -> set[str]:
    leading = (each.shape[0] for each in signature.types if each.shape)
    return {size.text for size in leading if isinstance(size, Dim) and size.text in size.names}


def _example(signature: Signature, asked: Sizes) -> dict[str, int]:
    """The sizes that the file starts with: one example, if the model takes that."""
    given = {name: asked.get(name, size) for name, size in signature.example}
    single = given | dict.fromkeys(_batch_sizes(signature) - asked.keys(), 1)
    if all(bound.evaluate(single) for bound in signature.constraints):
        return single
    signature.sizes([resolve(each.shape, given) for each in signature.types])  # it checks them
    return given


def _ever_more(signature: Signature, example: Sizes, asked: Sizes) -> Iterator[frozenset[str]]:
    """The sizes to fix at each try."""
    least = (
        names_in(tuple(filter(_can_fail, signature.constraints))) | asked.keys()
    ) & example.keys()
    tries = least, least | (example.keys() - _batch_sizes(signature)), example.keys()
    yield from dict.fromkeys(map(frozenset, tries))


def _can_fail(constraint: Dim) -> bool:
    """Unlike `144*batch != 0`, which a library's test for empty arrays leaves."""
    try:
        return not Dim(for_jax(constraint.text)).evaluate(symbols(constraint))
    except jax.errors.InconclusiveDimensionOperation:
        return True


def _port_type(argument: str, dtype: Any) -> np.dtype:
    is_type = isinstance(dtype, type | np.dtype)
    return lookup(argument, np.dtype(dtype).name if is_type else dtype, _PORT_TYPES)


def _checked_sizes(sizes: Any, models: Mapping[str, QModel]) -> dict[str, int]:
    if not isinstance(sizes, Mapping | None):
        raise TypeError(f"sizes must map the names of sizes to numbers, got {checks.brief(sizes)}")
    known = {name: n for model in models.values() for name, n in parts(model)[0].signature.example}
    for name, size in (sizes or {}).items():
        lookup("a key of sizes", name, known)
        if checks.integer(f"sizes[{name!r}]", size) < 1:
            raise ValueError(f"sizes[{name!r}] must be at least 1, got {size}")
    return {name: int(size) for name, size in (sizes or {}).items()}


def _checked_metadata(metadata: Any) -> Mapping[str, str]:
    metadata = {} if metadata is None else metadata
    if not isinstance(metadata, Mapping) or not all(
        isinstance(text, str) for pair in metadata.items() for text in pair
    ):
        raise TypeError(f"metadata must map strings to strings, got {checks.brief(metadata)}")
    return metadata


def _warn_of_differences(programs: Sequence[Program], walks: Sequence[Walk]) -> None:
    """One warning for all that keeps LiteRT from computing the same integers."""
    nodes = [node for program in programs for node in program.graph.walk()]
    used = {node.options["numerics"] for node in nodes if "numerics" in node.options}
    used |= {node.options["codes"][-1] for node in nodes if node.options.get("codes")}
    lost = [
        name
        for walk in walks
        for name, node in walk.float_layers.items()
        if node.layer and (node.op.startswith("q.") or node.options.get("codes"))
    ]
    found = [f"{place}: {why}" for walk in walks for place, why in walk.differences.items()]
    if others := sorted({name.removesuffix("-qdq") for name in used} - {"litert"}):
        found.insert(
            0, f"the model rounds as {' and '.join(map(repr, others))}, and LiteRT otherwise"
        )
    found = [f"Codes can be a step from jqnn's: {'; '.join(found)}."] if found else []
    if lost:
        found.append(f"LiteRT will run these integer layers in float: {', '.join(lost)}.")
    if found and others:
        found.append("The recipe 'litert' makes a model for LiteRT's integer kernels.")
    if found:
        warn(" ".join(found).removesuffix("."))

"""Tracing a function into a graph whose sizes stay open wherever its code allows."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax import export

from jqnn.frontend.handwritten import simplify
from jqnn.graph import jaxpr
from jqnn.graph.builder import Training, Values, on_host
from jqnn.graph.dims import Dim, Sizes, for_jax, is_fixed, names_in
from jqnn.graph.ir import Graph, Type
from jqnn.graph.signature import Convention, Signature, solve

BATCH, LENGTH = "batch", "length"


@dataclasses.dataclass(frozen=True)
class Traceable:
    """A model as a pure function, `apply(weights, *args)`, and its weights with their paths."""

    apply: Callable[..., Any]
    weights: Sequence[Any] = ()
    paths: Sequence[str] = ()
    training: Training = ""  # if set, its traces keep their `Original`
    sizes: tuple[Any, Sequence[str]] | None = None  # its shapes and constraints, if it knows them
    max_tokens: int | None = None  # the longest sequence that it takes, if it knows that
    parameters: Convention = dataclasses.field(default_factory=Convention)
    # A batch's arguments, with `KeywordArgs` for a dict of keywords. `apply` takes either.
    bound: Callable[[tuple[Any, ...]], tuple[Any, ...]] = tuple


class Original(NamedTuple):
    """A graph as it was read, with its gradients."""

    graph: Graph
    values: Values
    weights: list[int]


@dataclasses.dataclass(frozen=True)
class Traced:
    graph: Graph
    values: Values
    signature: Signature
    original: Original | None = None


def trace(
    model: Traceable,
    args: tuple[Any, ...],
    shapes: Any = None,
    constraints: Sequence[str] = (),
    passes: Callable[[Graph, Values], Graph] = simplify,
) -> Traced:
    """The simplified float graph. `shapes` and `constraints` are `jax.export`'s; None fixes all."""
    specs = export.symbolic_args_specs(args, shapes, constraints=tuple(map(for_jax, constraints)))
    read, results = _read(model, specs)
    values = read.values.copy()
    _require_open_reshapes(read.graph, values)
    graph = passes(read.graph, values)
    values.constants = {value: values.constants[value] for value in graph.constants}

    leaves, arguments = jax.tree.flatten(args)
    types = tuple(Type(jaxpr.plain(spec.shape), spec.dtype) for spec in jax.tree.leaves(specs))
    sizes = solve([t.shape for t in types], [leaf.shape for leaf in leaves])
    bounds = tuple(map(Dim, constraints))
    if unknown := names_in(bounds) - sizes.keys():
        raise ValueError(
            f"no shape is left with {min(unknown)!r}. If it equals other sizes, write them for it"
        )
    signature = Signature(
        arguments,
        types,
        bounds,
        example_of(sizes, bounds),
        jax.tree.structure(results),
        model.parameters,
    )
    return Traced(graph, values, signature, read if model.training else None)


def example_of(sizes: Sizes, bounds: tuple[Dim, ...]) -> tuple[tuple[str, int], ...]:
    """These sizes, with a batch of one unless that might be refused."""
    free = {BATCH} - names_in(bounds)
    return tuple((name, 1 if name in free else size) for name, size in sizes.items())


def retrace(model: Traceable, signature: Signature) -> Traced:
    """`trace`, for the same sizes as before."""
    args = signature.arguments.unflatten(signature.example_inputs())
    traced = trace(model, args, *symbolic_shapes(signature))
    return with_guessed(traced, signature.guessed)


def with_guessed(traced: Traced, names: tuple[str, ...]) -> Traced:
    signature = dataclasses.replace(traced.signature, guessed=names)
    return dataclasses.replace(traced, signature=signature)


def symbolic_shapes(signature: Signature) -> tuple[Any, list[str]]:
    """The shapes and constraints that `trace` takes."""
    shapes = [", ".join(map(str, each.shape)) for each in signature.types]
    return signature.arguments.unflatten(shapes), [bound.text for bound in signature.constraints]


def weight_bytes(model: Traceable, args: tuple[Any, ...]) -> int:
    """The size of the arrays that the model reads, whether it holds them or closes over them."""
    (graph, values, _), _ = _read(model, args)
    return sum(values.constants[value].nbytes for value in graph.constants if values.shape(value))


def _read(model: Traceable, specs: Any) -> tuple[Original, Any]:
    types = [jax.ShapeDtypeStruct(w.shape, jax.typeof(w).dtype) for w in model.weights]
    # A new function each time: JAX would otherwise answer from a trace with other weights.
    closed, results = jax.make_jaxpr(lambda *a: model.apply(*a), return_shape=True)(types, *specs)
    values = Values(model.training)
    # By identity, so that tied weights are one constant.
    held = {id(w): values.new(t.shape, t.dtype) for w, t in zip(model.weights, types, strict=True)}
    weights = [held[id(w)] for w in model.weights]
    # Their contents come afterwards, or reading would already compute with them.
    graph = jaxpr.read(closed, weights, values, bool(model.training))
    for value, w, path in zip(weights, model.weights, model.paths, strict=True):
        dtype = values.dtype(value)
        values.constants[value] = on_host(w if w.dtype == dtype else w.astype(dtype))
        if path:
            values.paths.setdefault(value, path)
    return Original(graph, values, weights), results


def _require_open_reshapes(graph: Graph, values: Values) -> None:
    """JAX lets `x.reshape(4, 16)` pass with an open size, which then can only be one number."""
    for node in graph.walk():
        if node.op == "reshape":
            old, new = values.shape(node.input), values.shape(node.output)
            loses_length = any(name.startswith(LENGTH) for name in names_in(old) ^ names_in(new))
            if (is_fixed(old) != is_fixed(new) or loses_length) and 0 not in old:
                raise ValueError(f"it reshapes {old} to {new}")


def open_shapes(seen: Sequence[Sequence[tuple[int, ...]]]) -> Iterator[list[str]]:
    """Symbolic shapes that fit the leaves of all these calls, from the most open to the least.

    Leading dimensions are open, as is any that varies. Those that have always been equal share a
    name, since the model may well need them to be.
    """
    histories = [list(zip(*shapes, strict=True)) for shapes in zip(*seen, strict=True)]
    arrays = [index for index, history in enumerate(histories) if history]
    like_first = [index for index in arrays if histories[index][0] == histories[arrays[0]][0]]
    # A cache that is stacked for a scan has the batch second.
    second = [
        (i, 1)
        for i in arrays
        if i not in like_first and histories[i][1:2] == histories[arrays[0]][:1]
    ]
    leading = [[(i, 0) for i in some] for some in (arrays, like_first, *([i] for i in arrays))]
    for batched in dict.fromkeys(map(tuple, (*leading[:2], leading[1] + second, *leading[2:]))):
        names = {histories[index][0]: BATCH for index, _ in batched[:1]}
        yield [
            ", ".join(
                names.setdefault(sizes, f"size{len(names)}")
                if len(set(sizes)) > 1 or (index, axis) in batched
                else str(sizes[0])
                for axis, sizes in enumerate(history)
            )
            for index, history in enumerate(histories)
        ]

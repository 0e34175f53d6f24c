"""How many multiply-adds each node of a graph does, and how often it runs."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jqnn.core import checks
from jqnn.core.formats import label
from jqnn.core.qtensor import QTensor
from jqnn.graph import control
from jqnn.graph.dims import Sizes, resolve
from jqnn.graph.ir import Graph, Node
from jqnn.graph.jaxpr.work import products
from jqnn.graph.ops.op import Kind
from jqnn.graph.ops.special import LINEAR_ALGEBRA
from jqnn.graph.run import FOREIGN, Runner, kind, steps_of
from jqnn.model.layers import kernel_shape

# Ops whose multiply-adds are counted from their jaxpr.
OPAQUE = (FOREIGN, "ragged_dot", "fft", *LINEAR_ALGEBRA)
_SUMS = ("reduce_sum", "mean")
_KEEP_SHAPE = ("convert", "quantize", "dequantize")
_MOST_TRIPS = 2**24

Call = tuple[Node, list[Any], list[Any]]  # with the shapes and types of its inputs and results


class Work(NamedTuple):
    """Multiply-adds."""

    total: int = 0
    integer: int = 0

    @classmethod
    def of(cls, parts: Collection[tuple[int, bool]]) -> "Work":
        return cls(sum(n for n, _ in parts), sum(n for n, is_integer in parts if is_integer))


class NodeWork(NamedTuple):
    call: Call
    work: Work  # of all the times that it runs
    is_open: bool  # whether a loop around it has a length that only data can tell


def work_by_node(
    graph: Graph, calls: Sequence[Call], constants: Mapping[int, Any], sizes: Sizes
) -> Iterator[NodeWork]:
    """Each node that has run, inside loops and branches too. Each branch counts once."""
    by_node, runner = {id(call[0]): call for call in calls}, Runner(constants, sizes)
    types = {
        value: x
        for node, *arrays in calls
        for values, own in zip((node.inputs, node.outputs), arrays, strict=True)
        for value, x in zip(values, own, strict=True)
    }

    def parts(node: Node, graph: Graph) -> list[tuple[int, bool]]:
        _, inputs, results = by_node[id(node)]
        if node.op == "call":
            return [part for n in node.options["body"].nodes for part in parts(n, *node.subgraphs)]
        if node.op in OPAQUE:
            return list(products(jax.make_jaxpr(lambda x: runner.call(node, x))(inputs)))
        if pair := summed_product(node, graph.producers, lambda value: types[value].shape):
            return [(inputs[0].size, all(_is_integer(types[v]) for v in pair.operands[:2]))]
        work = _contraction(node, inputs, results)
        return [(work, _is_on_integers(node, inputs))] if work else []

    def within(graph: Graph, times: int, is_open: bool) -> Iterator[NodeWork]:
        for node in (node for node in graph.nodes if id(node) in by_node):
            work = Work.of([(times * n, is_integer) for n, is_integer in parts(node, graph)])
            yield NodeWork(by_node[id(node)], work, is_open)
            if node.op in control.OPS:
                trips = resolve(node.options.get("length", 1), sizes)
                trips = _trips(node, graph, types, runner) if node.op == "while" else trips
                for body in node.subgraphs:
                    yield from within(
                        body, times * (1 if trips is None else trips), is_open or trips is None
                    )

    return within(graph, 1, False)


def summed_product(
    node: Node, producers: Mapping[int, Node], shape: Callable[[int], Sequence[Any]]
) -> Node | None:
    """For a sum that is a product written out, the node that pairs its two tensors.

    That is a multiplication along the summed axes, or any step that meets each row of one tensor
    with each of another, as distances do.
    """

    def unspread(value: int) -> Sequence[Any]:
        source = producers.get(value)
        is_spread = source is not None and source.base in ("broadcast", *_KEEP_SHAPE)
        return unspread(source.input) if source is not None and is_spread else shape(value)

    if node.base not in _SUMS:
        return None
    whole, pending, seen = tuple(shape(node.input)), [node.input], set[int]()
    axes = [axis for axis in node.options["axes"] if whole[axis] != 1]
    while pending:
        source = producers.get(value := pending.pop())
        if source is None or value in seen or tuple(shape(value)) != whole:
            continue
        seen.add(value)
        if source.base in ("map", *_KEEP_SHAPE):
            pending.append(source.input)
        elif kind(source) is Kind.ELEMENTWISE or source.op in ("q.mul", "q.sub"):
            pair = list(dict.fromkeys(source.operands[:2]))
            sides = [tuple(unspread(v)) for v in pair]
            along = [s for s in sides if len(s) == len(whole) and any(s[a] != 1 for a in axes)]
            if len(along) == 2 and (source.base == "mul" or whole not in sides):
                return source
            # A sum of two tensors hands on the products of neither.
            pending += pair if source.base != "add" or len(along) < 2 else []
    return None


def operand_dtypes(node: Node, inputs: list[Any]) -> tuple[str, str]:
    """The types in which a product's two operands are multiplied."""

    def dtype(x: Any) -> str:
        if node.options.get("codes") and not isinstance(x, QTensor) and checks.is_float(x):
            return label(node.options["codes"][0])
        return "" if x is None else label(x.dtype)

    return dtype(inputs[0]), dtype(inputs[1])


def _contraction(node: Node, inputs: list[Any], results: list[Any]) -> int:
    if node.base == "conv":
        shape = kernel_shape(node, inputs[1].shape)[len(steps_of(node)) : -1]
        # The zeros that a transposed convolution puts between its inputs are never multiplied.
        return results[0].size * math.prod(shape) // math.prod(node.options["geometry"][3])
    if node.base == "dot":
        return results[0].size * math.prod(inputs[0].shape[a] for a in node.options["axes"][0][0])
    is_product = node.base in ("linear", "experts", "products")
    return results[0].size * inputs[0].shape[-1] if is_product else 0


def _is_on_integers(node: Node, inputs: list[Any]) -> bool:
    if node.options.get("codes"):
        return all("int" in dtype for dtype in operand_dtypes(node, inputs))
    return all(map(_is_integer, inputs[: 1 if node.op == "products" else 2]))


def _is_integer(x: Any) -> bool:
    if isinstance(x, QTensor):
        return x.qparams.format.is_integer
    return checks.is_integer(x) or x.dtype == bool


def _trips(node: Node, graph: Graph, types: Mapping[Any, Any], runner: Runner) -> int | None:
    """How often a while loop runs, if its test reads only counters that start from constants."""
    (test, tested), (body, given) = control.bindings(node)
    carried, places = control.carried(node), set[int]()
    while True:
        counters = [place for place in carried if place in places]
        wanted = [body.outputs[place - carried.start] for place in counters]
        parts = _needed(test, test.outputs), _needed(body, wanted)
        read = {
            place
            for part, whole, own in zip(parts, (test, body), (tested, given), strict=True)
            for value, place in zip(whole.inputs, own, strict=True)
            if value in part.inputs
        }
        if read <= places:
            break
        places |= read
    start = _needed(graph, [node.operands[place] for place in sorted(places)])
    used = (v for part in (start, *parts) for n in part.nodes for v in (*n.operands, *n.outputs))
    is_plain = all(
        n.op != FOREIGN and n.op not in control.OPS for p in (start, *parts) for n in p.walk()
    )
    if start.inputs or not is_plain or any(getattr(types[v], "shape", None) != () for v in used):
        return None

    def run(part: Graph, whole: Graph, own: Sequence[int], held: Mapping[int, Any]) -> list[Any]:
        return runner.run(part, *(held[own[whole.inputs.index(v)]] for v in part.inputs))

    def goes_on(state: Any) -> Any:
        return run(parts[0], test, tested, state[1])[0] & (state[0] < _MOST_TRIPS)

    def step(state: Any) -> Any:
        count, held = state
        return count + 1, held | dict(zip(counters, run(parts[1], body, given, held), strict=True))

    first = dict(zip(sorted(places), runner.run(start), strict=True))
    count = int(lax.while_loop(goes_on, step, (jnp.int32(0), first))[0])
    return count if count < _MOST_TRIPS else None


def _needed(graph: Graph, outputs: Sequence[int]) -> Graph:
    """The part of a graph that computes `outputs`, with only the inputs that it reads."""
    part = graph.giving(outputs).pruned()
    return Graph(tuple(v for v in graph.inputs if part.readers.get(v)), part.nodes, part.outputs)

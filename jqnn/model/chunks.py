"""Running a large batch a few examples at a time, so that its tensors stay in the CPU's cache."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from jqnn.graph.dims import Dim, names_in
from jqnn.graph.ir import Graph, Node
from jqnn.graph.run import OPS, mixed_axes
from jqnn.graph.signature import Signature

_CACHE_BYTES = 14_000_000
_ANY_RANK = 64


def can_split(graph: Graph, signature: Signature) -> bool:
    """Whether each example's results provably depend on that example alone."""
    batch = signature.types[0].shape[:1] if signature.types else ()
    if not batch or not isinstance(batch[0], Dim) or not batch[0].text.isidentifier():
        return False
    tables = (n.outputs for n in graph.nodes if n.op == "mixed.embed" and n.inputs[0] is None)
    fixed = graph.constants.union(*tables)
    for node in graph.nodes:  # as `positions[:length]`, which is the same for any batch
        sizes = names_in(tuple(node.options.values()))
        if fixed.issuperset(node.operands) and not (batch[0].text in sizes or node.subgraphs):
            fixed = fixed.union(node.outputs)
    nodes = (node for node in graph.nodes if fixed.isdisjoint(node.outputs))
    return (
        batch[0].text not in names_in(signature.constraints)
        and all(_leads(batch[0], t.shape) for t in signature.types)
        and fixed.isdisjoint(graph.outputs)
        and all(_keeps_examples_apart(node, batch[0], fixed) for node in nodes)
    )


def chunk_size(batch: int, peak_bytes: int, weight_bytes: int) -> int:
    """As many examples as fit the cache, but enough to pay for reading the weights again."""
    size = max(1, max(_CACHE_BYTES, weight_bytes) * batch // max(1, peak_bytes))
    chunks = max(1, batch // size)
    return -(-batch // chunks)


def in_chunks(
    function: Callable[..., list[Array]], inputs: Sequence[Array], size: int
) -> list[Array]:
    batch = inputs[0].shape[0]
    count = -(-batch // size)

    def split(x: Array) -> Array:
        # Repeating the last example, unlike zeros, cannot produce a NaN of its own.
        filler = jnp.repeat(x[-1:], count * size - batch, axis=0)
        return jnp.concatenate([x, filler]).reshape(count, size, *x.shape[1:])

    def chunked(*inputs: Array) -> list[Array]:
        results = lax.map(lambda parts: function(*parts), list(map(split, inputs)))
        return [y.reshape(count * size, *y.shape[2:])[:batch] for y in results]

    return lax.platform_dependent(*inputs, cpu=chunked, default=function)


def _leads(batch: Dim, shape: tuple) -> bool:
    return shape[:1] == (batch,) and batch.text not in names_in(shape[1:])


def _keeps_examples_apart(node: Node, batch: Dim, constants: frozenset[int]) -> bool:
    """Whether the batch leads the results, given that it leads every input but the constants."""
    op, options = node.base, node.options
    if op in ("reshape", "broadcast"):
        return _leads(batch, options["shape"]) and node.input not in constants
    if op == "slice":
        first, *others = options["ranges"]
        return first == (0, batch, 1) and batch.text not in names_in(tuple(others))
    if batch.text in names_in(tuple(options.values())) or constants.issuperset(node.operands):
        return False
    if OPS[node.op].inputs:
        return op in ("conv", "linear", "embed") and node.operands[1] in constants
    if op == "transpose":
        return options["order"][0] == 0
    return 0 not in mixed_axes(node, _ANY_RANK)

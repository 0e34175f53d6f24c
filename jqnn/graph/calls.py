"""Calling one of the graph's ops from a function that is being traced.

Importers and jqnn's Flax layers know exactly which op they need, so they call it by name. The call
stays one primitive in the jaxpr, and is read as one node.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef

from jqnn.core import checks
from jqnn.core.primitives import are_off_mesh
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor, loose
from jqnn.graph.outline import outline
from jqnn.graph.run import OPS

call_p = Primitive("jqnn_op")

# Their first axis is a batch already, and the others have fixed places.
_SPATIAL = ("conv", "avg_pool", "adaptive_avg_pool", "max_pool")
# How many of an op's first operands hold examples. For any other, all but its result's parameters.
_OF_EXAMPLES = dict.fromkeys(("linear", "embed", *_SPATIAL), 1) | {"dot": 2}

# Scopes in the name stack: of a Flax layer in either form, of each `where` by which the trainable
# form takes a rounded value for an exact one, and of an op whose weights `vmap` has mapped.
INTEGER, TRAINABLE = "jqnn.integer", "jqnn.trainable"
ROUNDED, MAPPED = "jqnn.rounded", "jqnn.mapped"


@dataclasses.dataclass(frozen=True, repr=False)
class OpCall:
    op: str
    operands: PyTreeDef
    options: tuple[tuple[str, Any], ...]
    maps_weights: bool = False  # whether `vmap` may map them, after which it is no node any more
    is_centred: bool = False  # whether the zero points of its second operand are known to be 0

    def __repr__(self) -> str:
        return self.op


def call(op: str, *operands: Any, **options: Any) -> Any:
    """The one result of `op`. An option that is a function maps one float to a list of one."""
    given = tuple(loose(x) if isinstance(x, QTensor) else x for x in operands)
    return _bound(op, given, options)


def call_of_layer(op: str, *operands: Any, **options: Any) -> Any:
    """`call` for a layer that users run themselves. Packed weights stay packed."""
    first, *rest = operands
    given = (loose(first) if isinstance(first, QTensor) else first, *rest)
    zero = rest[0].qparams.zero_point if op in ("q.linear", "q.conv") else 1
    is_centred = not checks.is_traced(zero) and not np.any(np.asarray(zero))
    return _bound(op, given, options, maps_weights=True, is_centred=is_centred)


def _bound(op: str, operands: tuple[Any, ...], options: dict[str, Any], **flags: bool) -> Any:
    arrays, structure = jax.tree.flatten(operands)
    result = call_p.bind(*arrays, call=OpCall(op, structure, tuple(options.items()), **flags))
    return QTensor(result, operands[-1]) if isinstance(operands[-1], QParams) else result


@functools.partial(jax.jit, static_argnames="call")
def _run(*arrays: Array, call: OpCall) -> Array:
    op = OPS[call.op]
    unprepared = () if op.prepare is None else (None,)
    operands = list(call.operands.unflatten(arrays))
    if call.is_centred:  # the op skips a pass over its input when it can see that
        (data, scale, zero, bits), structure = jax.tree.flatten(operands[1])
        zero = np.zeros(zero.shape, zero.dtype)
        operands[1] = jax.tree.unflatten(structure, (data, scale, zero, bits))
    return _array(op.run(*unprepared, *operands, **dict(call.options)))


def _type(*arrays: Any, call: OpCall) -> Any:
    if call.op == "mixed.dot":  # its kernels need the length of the sums, which may be open
        floats = functools.partial(lax.dot_general, dimension_numbers=dict(call.options)["axes"])
        return jax.jit(floats).trace(*arrays[:2]).jaxpr.out_avals[0]
    outlined = _outline.trace(*arrays, call=call).jaxpr.out_avals if are_off_mesh(arrays) else ()
    return (outlined or _run.trace(*arrays, call=call).jaxpr.out_avals)[0]


@functools.partial(jax.jit, static_argnames="call")
def _outline(*arrays: Array, call: OpCall) -> Array | None:
    y = outline(call.op, call.operands.unflatten(arrays), dict(call.options))
    return None if y is None else y.values


def _array(x: Any) -> Array:
    return x.values if isinstance(x, QTensor) else x


def _batched(arrays: Sequence[Array], axes: Sequence[int | None], *, call: OpCall) -> Any:
    """The same op on a leading axis of examples."""
    size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    kind, options = call.op.rpartition(".")[2], dict(call.options)
    places = call.operands.unflatten(range(len(arrays)))
    operands = list(call.operands.unflatten(arrays))

    def varies(tree: Any) -> bool:
        return any(axes[place] is not None for place in jax.tree.leaves(tree))

    def leading(tree: Any) -> Any:
        return jax.tree.map(lambda i: batching.bdim_at_front(arrays[i], axes[i], size), tree)

    count = _OF_EXAMPLES.get(kind, len(places) - 1)
    scales = [place.qparams for place in places[:count] if isinstance(place, QTensor)]
    if call.maps_weights and varies((places[count:], scales)):
        with jax.named_scope(MAPPED):
            return jax.vmap(functools.partial(_run, call=call), tuple(axes))(*arrays), 0
    if varies(places[count:]):
        raise ValueError(f"the weights or parameters of {kind} depend on the example")
    for index, place in enumerate(places[:count]):
        if not isinstance(place, QTensor) or varies(place.qparams):
            operands[index] = leading(place)
        elif varies(place) or kind in ("dot", "concatenate"):
            operands[index] = QTensor(leading(place.values), operands[index].qparams)

    if kind in _SPATIAL:
        _, batch, *rest = operands[0].shape
        operands[0] = operands[0].reshape(size * batch, *rest)
    elif kind == "dot":
        inner, batches = jax.tree.map(lambda axis: axis + 1, options["axes"])
        options["axes"] = inner, tuple((0, *each) for each in batches)
    else:
        along = {key: options[key] for key in ("axis", "axes") if key in options}
        options |= jax.tree.map(lambda axis: axis + 1, along)
    leaves, structure = jax.tree.flatten(tuple(operands))
    call = dataclasses.replace(call, operands=structure, options=tuple(options.items()))
    y = call_p.bind(*leaves, call=call)
    return y.reshape(size, batch, *y.shape[1:]) if kind in _SPATIAL else y, 0


def _derivative(arrays: Sequence[Array], tangents: Sequence[Any], *, call: OpCall) -> Any:
    changing = {at: slope for at, slope in enumerate(tangents) if not isinstance(slope, ad.Zero)}

    def run(moved: dict[int, Array]) -> Array:
        return _run(*(moved.get(at, x) for at, x in enumerate(arrays)), call=call)

    return jax.jvp(run, [{at: arrays[at] for at in changing}], [changing])


call_p.def_impl(_run)
call_p.def_abstract_eval(_type)
mlir.register_lowering(call_p, mlir.lower_fun(_run, multiple_results=False))
batching.primitive_batchers[call_p] = _batched
ad.primitive_jvps[call_p] = _derivative

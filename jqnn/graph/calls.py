"""Calling one of the graph's ops from a function that is being traced.

An importer knows which kernel its runtime runs, so it names the op and leaves nothing to be
recognized. The call stays one primitive in the jaxpr, and is read as that node.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.tree_util import PyTreeDef

from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor, loose
from jqnn.graph.run import OPS

call_p = Primitive("jqnn_op")

# Their first axis is a batch already, and the others have fixed places.
_SPATIAL = ("conv", "avg_pool", "adaptive_avg_pool")


@dataclasses.dataclass(frozen=True, repr=False)
class OpCall:
    op: str
    operands: PyTreeDef
    options: tuple[tuple[str, Any], ...]

    def __repr__(self) -> str:
        return self.op


def call(op: str, *operands: Any, **options: Any) -> Any:
    """The one result of `op`. An option that is a function maps one float to a list of one."""
    arrays, structure = jax.tree.flatten(
        tuple(loose(x) if isinstance(x, QTensor) else x for x in operands)
    )
    result = call_p.bind(*arrays, call=OpCall(op, structure, tuple(options.items())))
    return QTensor(result, operands[-1]) if isinstance(operands[-1], QParams) else result


@functools.partial(jax.jit, static_argnames="call")
def _run(*arrays: Array, call: OpCall) -> Array:
    op = OPS[call.op]
    unprepared = () if op.prepare is None else (None,)
    return _array(op.run(*unprepared, *call.operands.unflatten(arrays), **dict(call.options)))


def _array(x: Any) -> Array:
    return x.values if isinstance(x, QTensor) else x


def _batched(arrays: Sequence[Array], axes: Sequence[int | None], *, call: OpCall) -> Any:
    """The same op on a leading axis of examples."""
    size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    kind, options = call.op.removeprefix("q."), dict(call.options)
    places = call.operands.unflatten(range(len(arrays)))
    operands = list(call.operands.unflatten(arrays))

    def varies(tree: Any) -> bool:
        return any(axes[place] is not None for place in jax.tree.leaves(tree))

    def leading(tree: Any) -> Any:
        return jax.tree.map(lambda i: batching.bdim_at_front(arrays[i], axes[i], size), tree)

    count = 1 if kind in ("linear", *_SPATIAL) else len(places) - 1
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
    y = call_p.bind(*leaves, call=OpCall(call.op, structure, tuple(options.items())))
    return y.reshape(size, batch, *y.shape[1:]) if kind in _SPATIAL else y, 0


call_p.def_impl(_run)
call_p.def_abstract_eval(lambda *arrays, call: _run.trace(*arrays, call=call).jaxpr.out_avals[0])
mlir.register_lowering(call_p, mlir.lower_fun(_run, multiple_results=False))
batching.primitive_batchers[call_p] = _batched

"""A JAX primitive that keeps a call whole in a jaxpr, so that `integerize` can recognize it.

The shape, lowering and derivative of the primitive come from the function that it wraps.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef

whole_p = Primitive("jqnn")
whole_p.multiple_results = True


@dataclasses.dataclass(frozen=True, repr=False)
class Body:
    """`body(*operands, **options)`, which gives a list of arrays.

    The body must treat leading axes that it does not know as a batch: either of all the arrays
    or, if `broadcasts`, of the first alone. If it has the option `reverse`, it is linear in its
    first array, and the other value of that option gives its transpose.
    """

    name: str
    body: Callable[..., Sequence[Array]]
    operands: PyTreeDef
    options: tuple[tuple[str, Any], ...]
    broadcasts: bool
    converts_to: Any = None  # the type of its one result, if that has the first array's shape

    def __repr__(self) -> str:
        return self.name


def as_primitive(
    name: str,
    body: Callable[..., Sequence[Array]],
    *operands: Any,
    broadcasts: bool,
    converts_to: Any = None,
    **options: Any,
) -> list[Array]:
    arrays, structure = jax.tree.flatten(operands)
    op = Body(name, body, structure, tuple(options.items()), broadcasts, converts_to)
    return whole_p.bind(*arrays, op=op)


@jax.jit(static_argnames="op")
def _run(*arrays: Array, op: Body) -> list[Array]:
    return list(op.body(*op.operands.unflatten(arrays), **dict(op.options)))


def body_of(types: Sequence[Any], op: Body) -> Any:
    """The jaxpr that the primitive stands for."""
    return _run.trace(*types, op=op).jaxpr


def are_off_mesh(types: Sequence[Any]) -> bool:
    """Whether a result's type can say nothing more than its shape and its dtype."""
    return jax.sharding.get_abstract_mesh().empty and all(t.sharding.mesh.empty for t in types)


def _types(*arrays: Any, op: Body) -> list[Any]:
    if op.converts_to is not None and are_off_mesh(arrays):  # tracing the body takes far longer
        dtype = jax.dtypes.canonicalize_dtype(op.converts_to)
        return [arrays[0].update(dtype=dtype, weak_type=False)]
    return list(body_of(arrays, op).out_avals)


def _batched(arrays: Sequence[Array], axes: Sequence[int | None], *, op: Body) -> Any:
    size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    op = dataclasses.replace(op, broadcasts=op.broadcasts and all(a is None for a in axes[1:]))
    count = 1 if op.broadcasts else len(arrays)
    leading = (batching.bdim_at_front(arrays[i], axes[i], size) for i in range(count))
    results = whole_p.bind(*leading, *arrays[count:], op=op)
    return results, [0] * len(results)


def _derivative(arrays: Sequence[Array], tangents: Sequence[Any], *, op: Body) -> Any:
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    if "reverse" not in dict(op.options) or 0 not in moving:
        return _through_body(arrays, tangents, moving, op)
    # The tangent goes through the primitive, so the backward pass keeps nothing but its operands.
    (y,), (_, *fixed) = whole_p.bind(*arrays, op=op), arrays
    (slope,) = whole_p.bind(_varying_as(tangents[0], y), *fixed, op=op)
    if moving[1:]:
        slope += _through_body(arrays, tangents, moving[1:], op)[1][0]
    return [y], [slope]


def _varying_as(x: Array, y: Array) -> Array:
    """Under `shard_map`, the transpose of this cast adds up the devices' shares."""
    own, wanted = (jax.typeof(each).manual_axis_type.varying for each in (x, y))
    return lax.pcast(x, tuple(wanted - own), to="varying") if wanted - own else x


def _transposed(cotangents: Sequence[Any], _: Any, *fixed: Array, op: Body) -> list[Any]:
    options = tuple((key, not own if key == "reverse" else own) for key, own in op.options)
    reverse = dataclasses.replace(op, options=options)
    (dx,) = whole_p.bind(ad.instantiate_zeros(cotangents[0]), *fixed, op=reverse)
    return [dx, *[None] * len(fixed)]


def _through_body(
    arrays: Sequence[Array], tangents: Sequence[Any], moving: Sequence[int], op: Body
) -> Any:
    def run(*moved: Array) -> list[Array]:
        return _run(
            *(dict(enumerate(arrays)) | dict(zip(moving, moved, strict=True))).values(), op=op
        )

    return jax.jvp(run, [arrays[i] for i in moving], [tangents[i] for i in moving])


whole_p.def_impl(_run)
whole_p.def_abstract_eval(_types)
mlir.register_lowering(whole_p, mlir.lower_fun(_run, multiple_results=True))
batching.primitive_batchers[whole_p] = _batched
ad.primitive_jvps[whole_p] = _derivative
ad.primitive_transposes[whole_p] = _transposed

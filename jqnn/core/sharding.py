"""Tensors on several devices.

jqnn's arithmetic is written for `Auto` mesh axes, where XLA places each step. On `Explicit` axes an
op runs as if they were `Auto`, and then states the sharding of its result.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec, auto_axes, get_abstract_mesh

from jqnn.core import checks
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor

Spec = Sequence[Any]  # for each axis of an array: None, a mesh axis, or a tuple of them


def spec_of(x: Any) -> Spec:
    """How the type of an array or a `QTensor` says that it is split: along `Explicit` axes only."""
    array = x.data if isinstance(x, QTensor) else x
    spec = tuple(jax.typeof(array).sharding.spec) if isinstance(array, Array) else ()
    return (*spec, *[None] * (array.ndim - len(spec)))


def joined_spec(claims: Sequence[tuple[Any, Any]]) -> Spec:
    """A result's spec, from how the weight and the input split each of its axes.

    A mesh axis splits one axis at most. The weight's claims come first, so that it stays in place.
    """
    taken = {axis for own, _ in claims for axis in _axes(own)}
    return [own or (other if taken.isdisjoint(_axes(other)) else None) for own, other in claims]


def explicit_mesh(operands: Any) -> Any:
    """The abstract mesh, if any of the arrays is split along an `Explicit` axis."""
    arrays = (leaf for leaf in jax.tree.leaves(operands) if isinstance(leaf, Array))
    shardings = (jax.typeof(array).sharding for array in arrays)
    return next((each.mesh for each in shardings if any(each.spec)), None)


def placed(
    run: Callable[..., Any], operands: Sequence[Any], natural: Callable[[], Spec], given: Any = None
) -> Any:
    """`run(*operands)`, which gives arrays or `QTensor`s, with the `out_sharding` that is `given`.

    Without one, `Explicit` axes split the result by the spec that `natural` gives.
    """
    if given is not None:
        target = _named(given, operands)
    elif (mesh := explicit_mesh(operands)) is not None:
        target = NamedSharding(mesh, PartitionSpec(*natural()))
    else:
        return run(*operands)

    def shardings(result: Any) -> Any:
        def of(y: Any) -> Any:
            return following(y, target, "out_sharding")

        return jax.tree.map(of, result, is_leaf=lambda y: isinstance(y, QTensor))

    if target.mesh.explicit_axes:
        return on_auto_axes(run, operands, target.mesh.abstract_mesh, shardings)
    result = run(*operands)
    return lax.with_sharding_constraint(result, shardings(result))


def _named(given: Any, operands: Any) -> NamedSharding:
    """A spec refers to the mesh that the operands lie on, or else to the one that is set."""
    if isinstance(given, NamedSharding):
        return given
    if not isinstance(given, PartitionSpec):
        raise TypeError(
            f"out_sharding must be a NamedSharding or a PartitionSpec, got {checks.brief(given)}"
        )
    arrays = (leaf for leaf in jax.tree.leaves(operands) if isinstance(leaf, Array))
    owns = [jax.typeof(x).sharding if checks.is_traced(x) else x.sharding for x in arrays]
    meshes = [*(own.mesh for own in owns if isinstance(own, NamedSharding)), get_abstract_mesh()]
    for mesh in meshes:
        if not mesh.empty:
            return NamedSharding(mesh, given)
    raise ValueError(f"out_sharding={given} has no mesh: pass a NamedSharding, or use jax.set_mesh")


def on_auto_axes(
    run: Callable[..., Any], operands: Sequence[Any], mesh: Any, shardings: Callable[[Any], Any]
) -> Any:
    """`run(*operands)` with the mesh's axes made `Auto`. It gets the `shardings` of its types."""
    axes = mesh.explicit_axes

    def typed(*operands: Any) -> Any:
        types = []

        def record_types(*operands: Any) -> None:
            types.append(jax.eval_shape(run, *operands))

        jax.eval_shape(auto_axes(record_types, axes=axes, out_sharding=PartitionSpec()), *operands)
        specs = jax.tree.map(lambda each: each.spec, shardings(types[0]))
        return auto_axes(run, axes=axes, out_sharding=specs)(*operands)

    def within(*operands: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            return typed(*operands)

    # Without `jax.set_mesh`, only a compiled function can name a mesh.
    return jax.jit(within)(*operands) if get_abstract_mesh().empty else typed(*operands)


def following(x: Any, sharding: NamedSharding, name: str = "sharding") -> Any:
    """The sharding of each leaf of an array or a `QTensor` whose values have `sharding`."""
    spec = full_spec(sharding, x.shape, name)
    stored = x.data if isinstance(x, QTensor) else x
    for axis, (size, entry) in enumerate(zip(stored.shape, spec, strict=True)):
        if size % (count := _count(sharding, entry)) != 0:
            packed = f", packed in {size} bytes," if size != x.shape[axis] else ""
            raise ValueError(
                f"{name} cannot split an axis of {x.shape[axis]} values{packed} into {count} "
                f"equal parts along {entry!r}"
            )
    if not isinstance(x, QTensor):
        return sharding
    parameters = _of_parameters(x.qparams, spec, sharding)
    qparams = jax.tree.map(lambda _: parameters, x.qparams)
    return QTensor.tree_unflatten(x.tree_flatten()[1], (sharding, qparams))


def full_spec(sharding: NamedSharding, shape: tuple[int, ...], name: str) -> Spec:
    if len(sharding.spec) > len(shape):
        raise ValueError(f"{name} is {sharding.spec}, which has more axes than the shape {shape}")
    return (*sharding.spec, *[None] * (len(shape) - len(sharding.spec)))


def beside_codes(q: QTensor) -> QTensor:
    """`q` with its parameters on the devices that hold its codes, if those are known."""
    if checks.is_traced(q) or not isinstance(own := q.data.sharding, NamedSharding):
        return q
    if not own.is_fully_addressable:
        return q
    parameters = _of_parameters(q.qparams, full_spec(own, q.shape, "q"), own)
    with jax.ensure_compile_time_eval():
        qparams = jax.device_put(q.qparams, parameters)
    return QTensor.tree_unflatten(q.tree_flatten()[1], (q.data, qparams))


def _of_parameters(qparams: QParams, spec: Spec, like: NamedSharding) -> NamedSharding:
    """Parameters are split as their values are, except where devices would share a block."""
    if qparams.block_size is None:
        along = () if qparams.axis is None else (spec[qparams.axis],)
        spec = (*spec[: len(qparams.stack_shape)], *along)
    pairs = zip(qparams.scale.shape, spec, strict=True)
    kept = [entry if size % _count(like, entry) == 0 else None for size, entry in pairs]
    return like.update(spec=PartitionSpec(*kept))


def _axes(entry: Any) -> tuple[Any, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def _count(sharding: NamedSharding, entry: Any) -> int:
    return math.prod(sharding.mesh.shape[axis] for axis in _axes(entry))

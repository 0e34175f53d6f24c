"""Tensors on several devices.

jqnn's arithmetic is written for `Auto` mesh axes, where XLA places each step. On `Explicit` axes an
op runs as if they were `Auto`, and then states the sharding of its result.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec, auto_axes, get_abstract_mesh

from jqnn.core import checks
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor

Spec = Sequence[Any]  # for each axis of an array: None, a mesh axis, or a tuple of them


def spec_of(x: Any) -> Spec:
    """How the type of an array or a `QTensor` says that it is split."""
    array = x.data if isinstance(x, QTensor) else x
    spec = jax.typeof(array).sharding.spec if isinstance(array, jax.Array) else ()
    return (*spec, *[None] * (array.ndim - len(spec)))


def mesh_axes(entry: Any) -> tuple[Any, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def joined_spec(claims: Sequence[tuple[Any, Any]]) -> Spec:
    """A result's spec, from how the weight and the input split each of its axes.

    A mesh axis splits one axis at most. The weight's claims come first, so that it stays in place.
    """
    taken = {axis for own, _ in claims for axis in mesh_axes(own)}
    return [own or (other if taken.isdisjoint(mesh_axes(other)) else None) for own, other in claims]


def placed(
    run: Callable[..., Any], operands: Sequence[Any], natural: Callable[[], Any], given: Any = None
) -> Any:
    """`run(*operands)`, which gives an array or a `QTensor`, sharded as `given`.

    Without that, `Explicit` axes split the result by the spec that `natural` gives.
    """
    if given is not None and not isinstance(given, NamedSharding | PartitionSpec):
        raise TypeError(
            f"out_sharding must be a NamedSharding or a PartitionSpec, got {checks.brief(given)}"
        )
    mesh = given.mesh.abstract_mesh if isinstance(given, NamedSharding) else mesh_of(operands)
    if given is None and not mesh.explicit_axes:
        return run(*operands)
    if mesh.empty:
        raise ValueError(f"out_sharding={given} needs a mesh: pass a NamedSharding")
    spec = PartitionSpec(*natural()) if given is None else getattr(given, "spec", given)
    target = given if isinstance(given, NamedSharding) else NamedSharding(mesh, spec)

    def constrained(*operands: Any) -> Any:
        y = run(*operands)
        return lax.with_sharding_constraint(y, following(y, target, "out_sharding"))

    if not mesh.explicit_axes:
        is_known = isinstance(given, NamedSharding) or checks.is_traced(operands)
        return (constrained if is_known else jax.jit(constrained))(*operands)
    return on_auto_axes(run, operands, mesh, lambda y: following(y, target, "out_sharding"))


def mesh_of(operands: Any) -> Any:
    """The abstract mesh that is set, or else the one that the operands lie on."""
    mesh = get_abstract_mesh()
    arrays = (leaf for leaf in jax.tree.leaves(operands) if isinstance(leaf, jax.Array))
    meshes = (jax.typeof(array).sharding.mesh for array in arrays)
    return next((own for own in meshes if not own.empty), mesh) if mesh.empty else mesh


def on_auto_axes(
    run: Callable[..., Any], operands: Sequence[Any], mesh: Any, shardings: Callable[[Any], Any]
) -> Any:
    """`run(*operands)` with the mesh's axes made `Auto`, and with `shardings(result)`."""

    def inner(*operands: Any) -> Any:
        # Traced once, for the types of its results and then for their values.
        function = jax.jit(run)
        with jax.sharding.use_abstract_mesh(mesh):
            types: list[Any] = []

            def probe(*operands: Any) -> tuple[()]:
                types.append(jax.eval_shape(function, *operands))
                return ()

            specs = None
            jax.eval_shape(
                auto_axes(probe, axes=mesh.explicit_axes, out_sharding=PartitionSpec()), *operands
            )
            specs = jax.tree.map(lambda own: own.spec, shardings(types[0]))
            return auto_axes(function, axes=mesh.explicit_axes, out_sharding=specs)(*operands)

    return jax.jit(inner)(*operands)


def following(x: Any, sharding: NamedSharding, name: str = "sharding") -> Any:
    """The sharding of each leaf of an array or a `QTensor` whose values have `sharding`."""
    if len(sharding.spec) > x.ndim:
        raise ValueError(f"{name}={sharding.spec} has more axes than the shape {x.shape}")
    spec = (*sharding.spec, *[None] * (x.ndim - len(sharding.spec)))
    stored = x.data if isinstance(x, QTensor) else x
    for axis, (size, entry) in enumerate(zip(stored.shape, spec, strict=True)):
        if size % (count := _count(sharding, entry)) != 0:
            packed = f", which are {size} bytes" if size != x.shape[axis] else ""
            raise ValueError(
                f"{name}={sharding.spec} cannot split the {x.shape[axis]} values along axis "
                f"{axis}{packed}, into {count} equal parts"
            )
    if not isinstance(x, QTensor):
        return sharding
    leaves = [sharding, *[of_parameters(x.qparams, spec, sharding)] * 3]
    return jax.tree.structure(x).unflatten(leaves)


def of_parameters(qparams: QParams, spec: Spec, like: NamedSharding) -> NamedSharding:
    """Parameters are split as their values are, except where devices would share a block."""
    if qparams.block_size is None:
        along = () if qparams.axis is None else (spec[qparams.axis],)
        spec = (*spec[: len(qparams.stack_shape)], *along)
    pairs = zip(qparams.scale.shape, spec, strict=True)
    kept = [entry if size % _count(like, entry) == 0 else None for size, entry in pairs]
    return like.update(spec=PartitionSpec(*kept))


def _count(sharding: NamedSharding, entry: Any) -> int:
    return math.prod(sharding.mesh.shape[axis] for axis in mesh_axes(entry))

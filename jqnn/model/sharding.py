"""`shard`: putting a tensor or a model on a mesh."""

from collections.abc import Mapping
from typing import Any, TypeVar

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jqnn._util import fits_layer, suggest
from jqnn.core import checks
from jqnn.core.packed import PackedQTensor
from jqnn.core.qtensor import QTensor
from jqnn.core.sharding import Spec, following, full_spec, placed
from jqnn.graph.ir import Node
from jqnn.graph.run import OPS
from jqnn.model.entries import EntryPoints
from jqnn.model.layers import kernel_shape
from jqnn.model.parameters import held_by_layers
from jqnn.model.qmodel import QModel, parts

T = TypeVar("T", QTensor, QModel, EntryPoints)


def shard(x: T, sharding: NamedSharding | Mapping[str, NamedSharding]) -> T:
    """Place a quantized tensor or model on a device mesh.

    Scales and zero points are split with their values. Where two devices would share a block, its
    parameters are replicated along that axis. Packed codes split only in whole bytes, so each
    device needs a multiple of two 4-bit or four 2-bit values along the last axis.

    Args:
        x: A `QTensor`, a `QModel` or `EntryPoints`.
        sharding: For a tensor, a `NamedSharding`. For a model, a dict from patterns of layer names,
            as in a recipe's `match`, to the sharding of each matching `Layer.weight`. The last
            pattern that matches a weight decides, and everything else is replicated.

    Returns:
        `x` on the mesh.

    Raises:
        ValueError: If a pattern matches no layer, a sharding does not fit its weight, or the
            shardings use several meshes.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> import jqnn
        >>> mesh = jax.make_mesh((1,), ("model",))
        >>> by_output = jax.NamedSharding(mesh, jax.P(None, "model"))
        >>> w = np.ones((8, 4), "float32")
        >>> q = jqnn.quantize(w, jqnn.choose_qparams(w, "int8", axis=1))
        >>> jqnn.shard(q, by_output).values.sharding == by_output
        True
    """
    if isinstance(x, QTensor):
        target = _checked("sharding", sharding)
        if isinstance(x, PackedQTensor):  # its planes and its order span whole rows
            return shard(QTensor(x.values, x.qparams), target)  # type: ignore[return-value]
        if checks.is_traced(x):
            following(x, target)
            return placed(lambda q: q, (x,), tuple, target)
        return jax.device_put(x, following(x, target))
    if not isinstance(x, QModel | EntryPoints):
        raise TypeError(f"x must be a QTensor, a QModel or EntryPoints, got {checks.brief(x)}")
    if not isinstance(sharding, Mapping) or not sharding:
        raise TypeError(
            "for a model, sharding must map patterns of layer names to NamedShardings, "
            f"got {checks.brief(sharding)}"
        )
    meshes = {_checked(f"sharding[{key!r}]", each).mesh for key, each in sharding.items()}
    if len(meshes) > 1:
        raise ValueError(f"sharding must use one mesh, got {' and '.join(map(str, meshes))}")
    whole = NamedSharding(meshes.pop(), PartitionSpec())
    own, is_tensor = _of_layers(x, sharding), QTensor.__instancecheck__
    return jax.device_put(x, jax.tree.map(lambda w: own.get(id(w), whole), x, is_leaf=is_tensor))


def _checked(name: str, sharding: Any) -> NamedSharding:
    if not isinstance(sharding, NamedSharding):
        raise TypeError(f"{name} must be a NamedSharding, got {checks.brief(sharding)}")
    return sharding


def _of_layers(x: QModel | EntryPoints, rules: Mapping[str, NamedSharding]) -> dict[int, Any]:
    """The shardings of the weights that the rules name, by the identity of each weight."""
    layers = [
        (node, constants[held["weight"]])
        for program, constants in map(parts, x.values() if isinstance(x, EntryPoints) else [x])
        for node, held in held_by_layers(program.graph)
        if held.get("weight") in constants
    ]
    found = {}
    for pattern, sharding in rules.items():
        fitting = [layer for layer in layers if fits_layer(pattern, str(layer[0].layer))]
        if not fitting:
            names = [str(node.layer) for node, _ in layers]
            raise ValueError(f"sharding[{pattern!r}] fits no layer. {suggest(pattern, names)}")
        for node, weight in fitting:
            name = f"sharding[{pattern!r}] of layer {node.layer!r}"
            spec = _as_stored(node, full_spec(sharding, kernel_shape(node, weight.shape), name))
            found[id(weight)] = following(weight, sharding.update(spec=PartitionSpec(*spec)), name)
    return found


def _as_stored(node: Node, spec: Spec) -> Spec:
    """In a weight `(out, depth)`, the depth is a window and its channels."""
    if not OPS[node.op].holds_rows:
        return spec
    first = len(spec) - 2 - len(node.options.get("window", ()))
    depth = tuple(jax.tree.leaves(tuple(spec[first:-1])))
    return (*spec[:first], spec[-1], depth or None)

"""A model as StableHLO, through `jax.export`."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import export

from jqnn._util import PathLike, extra, lookup, replacing, writable_file
from jqnn.graph import trees
from jqnn.interop.symbolic import symbolic_inputs, symbolic_sizes
from jqnn.model.qmodel import QModel, parts, require_qmodel

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def to_stablehlo(
    qmodel: QModel,
    path: PathLike | None = None,
    *,
    platforms: Sequence[str] = ("cpu", "cuda", "tpu"),
) -> export.Exported:
    """Export a quantized model as StableHLO, through `jax.export`.

    The result holds the weights and each platform's own kernels. It keeps the model's open sizes,
    and loading it needs JAX but not jqnn. For that reason, keyword arguments, named tuples and
    other custom containers among the arguments and results become dicts.

    Args:
        qmodel: The model to export.
        path: A file for the serialized form, which `jax.export.deserialize` loads. Writing it needs
            the extra `stablehlo`.
        platforms: The platforms that it must run on, from "cpu", "cuda", "rocm" and "tpu".

    Returns:
        A `jax.export.Exported`. Its `call` runs the model, and `mlir_module()` returns the text.
    """
    signature = parts(require_qmodel(qmodel))[0].signature
    platforms = (platforms,) if isinstance(platforms, str) else tuple(dict.fromkeys(platforms))
    if not platforms:
        raise ValueError(f"platforms=() must name at least one of {', '.join(_PLATFORMS)}")
    for platform in platforms:
        lookup("platforms", platform, dict.fromkeys(_PLATFORMS))
    if path is not None:
        writable_file(path)
        extra("flatbuffers", "stablehlo")  # JAX serializes with it, but does not install it

    arguments, results = _builtin(signature.arguments), _builtin(signature.results)

    def model(*args: Any) -> Any:
        by_position = dict(zip(jax.tree.leaves(arguments), jax.tree.leaves(args), strict=True))
        leaves = [by_position[position] for position in range(len(by_position))]
        outputs = jax.tree.leaves(qmodel(*signature.arguments.unflatten(leaves)))
        return jax.tree.map(outputs.__getitem__, results)

    inputs = symbolic_inputs(signature, symbolic_sizes(signature))
    exported = export.export(jax.jit(model), platforms=platforms)(
        *jax.tree.map(inputs.__getitem__, arguments)
    )
    if path is not None:
        with replacing(path) as stream:
            stream.write(exported.serialize())
    return exported


def _builtin(structure: jax.tree_util.PyTreeDef) -> Any:
    """A tree of the leaves' positions, in containers that need no registration to serialize."""

    def rebuilt(tree: Any) -> Any:
        if tree is None or type(tree) is int:
            return tree
        if type(tree) in (tuple, list):
            return type(tree)(map(rebuilt, tree))
        children, _ = jax.tree.flatten_with_path(tree, is_leaf=lambda node: node is not tree)
        return {jax.tree_util.keystr(key, simple=True): rebuilt(child) for key, child in children}

    return rebuilt(trees.skeleton(structure))

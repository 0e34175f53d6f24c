"""A tree of arrays and `QTensor`s as a JSON description and named tensors."""

import json
from typing import Any

import jax
import jax.numpy as jnp
import msgspec
import numpy as np

from jqnn._util import PyTree, suggest
from jqnn.core import checks
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.core.state_dicts import register_with_flax
from jqnn.graph import trees
from jqnn.model.entries import EntryPoints
from jqnn.model.qmodel import QModel
from jqnn.storage import consistency
from jqnn.storage.tensors import Constant, Tensors, decode_constant, encode_constant, type_name

_Scalar = bool | int | float | str


class Tree(msgspec.Struct, forbid_unknown_fields=True):
    structure: Any
    constants: dict[int, Constant]  # by their position among the leaves
    scalars: dict[int, str]  # the other leaves, each as JSON. A function is null.


def is_tree(tree: PyTree) -> bool:
    """Whether `tree` holds `QTensor`s but no model."""
    leaves = jax.tree.leaves(tree, lambda x: _is_leaf(x) or isinstance(x, QModel | EntryPoints))
    has_model = any(isinstance(leaf, QModel | EntryPoints) for leaf in leaves)
    return not has_model and any(isinstance(leaf, QTensor) for leaf in leaves)


def describe(tree: PyTree, tensors: Tensors) -> Tree:
    """Describe a pytree, and add its tensors to `tensors`."""
    if checks.is_traced(tree):
        raise TypeError("the tree holds traced values: call this outside jit, vmap and grad")
    found = Tree(trees.encode(trees.skeleton(jax.tree.structure(tree, _is_leaf))), {}, {})
    for index, (path, leaf) in enumerate(jax.tree.leaves_with_path(tree, _is_leaf)):
        if _is_leaf(leaf) or isinstance(leaf, jax.Array | np.ndarray | np.generic):
            for array in jax.tree.leaves(leaf):
                type_name(array.dtype)
            found.constants[index] = encode_constant(index, leaf, tensors)
        elif isinstance(leaf, _Scalar) or callable(leaf):
            found.scalars[index] = json.dumps(None if callable(leaf) else leaf)
        else:
            raise TypeError(f"a file cannot hold the leaf {_name(path)!r}, {checks.brief(leaf)}")
    return found


def rebuild(description: Tree, tensors: Tensors) -> PyTree:
    register_with_flax(QTensor)
    leaves = {index: json.loads(text) for index, text in description.scalars.items()}
    for index, constant in description.constants.items():
        leaves[index] = jax.tree.map(_on_device, decode_constant(index, constant, tensors))
    order, structure = jax.tree.flatten(trees.decode(description.structure))
    consistency.require_order("structure", order, len(leaves))
    return jax.tree.unflatten(structure, [leaves[index] for index in order])


def arranged(tree: PyTree, like: PyTree) -> PyTree:
    """The leaves of `tree` in the containers of `like`, which also gives the functions."""
    saved = {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree, _is_leaf)}
    pairs, structure = jax.tree.flatten_with_path(like, _is_leaf)
    wanted = {_name(path): leaf for path, leaf in pairs}
    for name in sorted(saved.keys() - wanted.keys()):
        raise ValueError(f"like has no place for its leaf {name!r}. {suggest(name, wanted)}")
    for name, leaf in wanted.items():
        if name not in saved and not callable(leaf):
            raise ValueError(f"like has the leaf {name!r}, which the file lacks")
        if (shape := getattr(saved.get(name), "shape", ())) != getattr(leaf, "shape", shape):
            raise ValueError(f"its leaf {name!r} has the shape {shape}, but like has {leaf.shape}")
    return jax.tree.unflatten(structure, [saved.get(name, leaf) for name, leaf in wanted.items()])


def _on_device(x: Any) -> Any:
    """An array stays NumPy's if JAX would narrow its type."""
    is_wide = isinstance(x, np.ndarray) and jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype
    return x if is_wide else jnp.asarray(x)


def _is_leaf(x: Any) -> bool:
    return isinstance(x, QTensor | QParams)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")

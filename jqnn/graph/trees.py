"""Pytree structures as JSON, so that a saved model takes and returns what the original did."""

import collections
from collections.abc import Mapping
from typing import Any

import jax
from jax.tree_util import DictKey, PyTreeDef

from jqnn.core.qparams import QParams, static_of
from jqnn.core.qtensor import QTensor
from jqnn.graph.containers import KeywordArgs, Record
from jqnn.ops.cache import KVCache


def leaf_names(tree: Any) -> list[str]:
    """The slash path of each leaf, the same for a dict as for a class with those fields."""
    paths = (path for path, _ in jax.tree.leaves_with_path(tree))
    return [jax.tree_util.keystr(path, simple=True, separator="/") for path in paths]


def skeleton(structure: PyTreeDef) -> Any:
    """A tree of that structure, whose leaves are their own positions."""
    return structure.unflatten(range(structure.num_leaves))


def custom_types(structure: PyTreeDef) -> list[type]:
    """The containers in a structure that only the model's own code defines."""
    data = structure.node_data()
    found = [] if data is None or _is_builtin(data[0]) else [data[0]]
    return found + [cls for child in structure.children() for cls in custom_types(child)]


def encode(tree: Any, has_records: bool = False) -> Any:
    """A `skeleton` as JSON. A custom container becomes a dict of its children, or a `Record`."""
    if tree is None or type(tree) is int:
        return tree
    children, _ = jax.tree.flatten_with_path(tree, is_leaf=lambda node: node is not tree)
    if isinstance(tree, Record):
        children = [((DictKey(key),), tree[key]) for key in (*tree, *tree._absent)]
    items = [encode(child, has_records) for _, child in children]
    if type(tree) in (list, tuple):
        return {type(tree).__name__: items}
    if isinstance(tree, QTensor):
        spare = tree.tree_flatten()[1]
        return {"qtensor": items} | ({} if spare is None else {"spare": spare})
    if isinstance(tree, QParams):
        dtype, *static = tree.tree_flatten()[1]
        return {"qparams": items, "static": [str(dtype), *static]}
    keys = [getattr(key, "key", None) for (key,), _ in children]
    if not all(type(key) is int for key in keys):
        keys = [jax.tree_util.keystr(path, simple=True) for path, _ in children]
    if isinstance(tree, tuple):
        return {"namedtuple": items, "fields": keys, "name": type(tree).__name__}
    if has_records and (isinstance(tree, Record) or not _is_builtin(type(tree))):
        # Hugging Face's outputs are mappings too, which leave out their fields that are None.
        unset = (key for key, item in zip(keys, items, strict=True) if item is None)
        absent = [key for key in unset if isinstance(tree, Mapping) and key not in tree]
        return {"record": items, "keys": keys, "absent": absent}
    kinds = {KeywordArgs: "named", collections.OrderedDict: "ordered"}
    kind = next((name for cls, name in kinds.items() if isinstance(tree, cls)), "dict")
    return {kind: items, "keys": keys}


def decode(description: Any) -> Any:
    """The `skeleton` that `encode` described."""
    match description:
        case None | int():
            return description
        case {"list": items}:
            return list(map(decode, items))
        case {"tuple": items}:
            return tuple(map(decode, items))
        case {"qtensor": [values, {"qparams": _} as qparams]}:
            spare = int(description["spare"]) if "spare" in description else None
            return QTensor.tree_unflatten(spare, (decode(values), decode(qparams)))
        case {
            "qparams": [int(), int(), int()] as items,
            "static": [str(), int() | None, int() | None | [int(), int()], bool(), int()] as static,
        }:
            return QParams.tree_unflatten(static_of(*static), items)
        case {"namedtuple": items, "fields": fields, "name": name}:
            is_cache = (name, tuple(fields)) == (KVCache.__name__, KVCache._fields)
            return (KVCache if is_cache else _namedtuple(name, fields))(*map(decode, items))
        case {"dict": items, "keys": keys}:
            return dict(zip(keys, map(decode, items), strict=True))
        case {"ordered": items, "keys": keys}:
            return collections.OrderedDict(zip(keys, map(decode, items), strict=True))
        case {"named": items, "keys": keys} if all(isinstance(key, str) for key in keys):
            return KeywordArgs(zip(keys, map(decode, items), strict=True))
        case {"record": items, "keys": keys, "absent": [*absent]}:
            fields = zip(keys, map(decode, items), strict=True)
            return Record((f for f in fields if f[0] not in absent), map(str, absent))
    raise ValueError(f"{description!r} does not describe a pytree")


_namedtuple = collections.namedtuple  # checks that the names are plain identifiers


def _is_builtin(cls: type) -> bool:
    is_namedtuple = issubclass(cls, tuple) and hasattr(cls, "_fields")
    containers = (dict, collections.OrderedDict, list, tuple, type(None), QTensor, QParams)
    return is_namedtuple or cls in (*containers, KeywordArgs, Record)

"""Pytree containers for a call's keyword arguments, and for the fields of a saved class."""

from collections.abc import Iterable
from typing import Any, Self

import jax
from jax.tree_util import DictKey


@jax.tree_util.register_pytree_with_keys_class
class KeywordArgs(dict[str, Any]):
    """All the arguments of a call, under the names and in the order of the model's parameters."""

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[str, ...]]:
        return [(DictKey(name), value) for name, value in self.items()], tuple(self)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: Iterable[Any]) -> Self:
        return cls(zip(names, values, strict=True))


@jax.tree_util.register_pytree_with_keys_class
class Record(dict[Any, Any]):
    """A dict of a class's fields, which also gives them as attributes and by position.

    The `absent` fields are None, and count neither among its keys nor among its positions.
    """

    def __init__(self, fields: Any = (), absent: Iterable[str] = ()) -> None:
        super().__init__(fields)
        self._absent = tuple(absent)

    def __getattribute__(self, name: str) -> Any:
        # Fields come first, since one may be called `keys` or `values`.
        if not name.startswith("_") and (name in self or name in self._absent):
            return self[name]
        return super().__getattribute__(name)

    def __missing__(self, key: Any) -> Any:
        if key in self._absent:
            return None
        if isinstance(key, int | slice):
            return self.to_tuple()[key]
        raise KeyError(key)

    def __getitem__(self, key: Any) -> Any:
        return self.__missing__(key) if isinstance(key, slice) else super().__getitem__(key)

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(dict.values(self))

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        """Its leaves are sorted by key, as those of any dict."""
        return [(DictKey(key), self[key]) for key in sorted(self)], (tuple(self), self._absent)

    @classmethod
    def tree_unflatten(cls, static: Any, values: Iterable[Any]) -> Self:
        keys, absent = static
        found = dict(zip(sorted(keys), values, strict=True))
        return cls(((key, found[key]) for key in keys), absent)

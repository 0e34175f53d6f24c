"""`EntryPoints`: several functions of one model that share their weights."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, Self

import jax
from jax.tree_util import DictKey

from jqnn._util import digest, suggest
from jqnn.core import checks
from jqnn.core.packing import packed_nbytes
from jqnn.model.check import Check
from jqnn.model.executables import LIMIT
from jqnn.model.parameters import Tree, nested
from jqnn.model.qmodel import Program, QModel, parts, with_constants

# For each entry point, its program and the path of each of its constants among all of them.
Routes = tuple[tuple[str, Program, tuple[tuple[int, tuple[str, str, str]], ...]], ...]


@jax.tree_util.register_pytree_with_keys_class
class EntryPoints(Mapping[str, QModel]):
    """A read-only mapping of names to `QModel`s that share their weights.

    `quantize_model` returns one for a dict of functions, such as the prefill and decode steps of a
    language model. Call an entry point as `entries["decode"](...)`. `save` writes all of them to
    one file. It is a pytree in which equal parameters are one leaf, under the first entry point
    that has them.

    Args:
        qmodels: The models by name.

    Examples:
        >>> import numpy as np
        >>> import jqnn
        >>> rng = np.random.default_rng(0)
        >>> w, x = rng.normal(size=(2, 16, 16)).astype("float32")
        >>> functions = {"scores": lambda x: x @ w, "best": lambda x: (x @ w).argmax(-1)}
        >>> entries = jqnn.quantize_model(functions, {"scores": [x], "best": [x]}, "w8")
        >>> entries["best"](x).shape
        (16,)
        >>> entries.nbytes == entries["scores"].nbytes
        True
    """

    _checks: Mapping[str, Check | None] = MappingProxyType({})  # as `QModel._check`
    _limits: Mapping[str, int] = MappingProxyType({})  # from `QModel.with_prepacking`

    __hash__ = object.__hash__
    __eq__ = object.__eq__  # type: ignore[assignment]

    def __init__(self, qmodels: Mapping[str, QModel]) -> None:
        is_valid = isinstance(qmodels, Mapping) and all(
            isinstance(name, str) and isinstance(model, QModel) for name, model in qmodels.items()
        )
        if not is_valid or not qmodels:
            raise TypeError(f"qmodels must map names to QModels, got {checks.brief(qmodels)}")
        routes, known = [], dict[Any, tuple[str, str, str]]()
        self._trees: dict[str, Tree] = {}
        for name, model in qmodels.items():
            (program, constants), own = parts(model), {}
            for value, path in program.paths.items():
                own[value] = known.setdefault(_fingerprint(constants[value]), (name, *path))
            new = {v: path for v, path in program.paths.items() if own[v] == (name, *path)}
            self._trees[name] = nested(new, constants)
            routes.append((name, program, tuple(own.items())))
        self._routes: Routes = tuple(routes)
        self._checks = {name: model._check for name, model in qmodels.items()}
        self._limits = {name: model._limit for name, model in qmodels.items()}

    @functools.cached_property
    def _models(self) -> dict[str, QModel]:
        found = {
            name: with_constants(program, {v: self._trees[a][b][c] for v, (a, b, c) in route})
            for name, program, route in self._routes
        }
        for name, model in found.items():
            model._check, model._limit = self._checks.get(name), self._limits.get(name, LIMIT)
        return found

    @property
    def _constants(self) -> list[Any]:
        return [x for tree in self._trees.values() for own in tree.values() for x in own.values()]

    def __getitem__(self, name: str) -> QModel:
        if name not in self._trees:
            raise KeyError(f"the model has no entry point {name!r}. {suggest(name, self)}")
        return self._models[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name, _, _ in self._routes)

    def __len__(self) -> int:
        return len(self._routes)

    def with_prepacking(self, limit: int) -> Self:
        """Return the same entry points with another limit on the memory that each keeps for speed.

        Args:
            limit: The most bytes for each entry point, as in `QModel.with_prepacking`.

        Returns:
            Entry points that share these parameters.
        """
        entries = self.tree_unflatten(self._routes, (self._trees[name] for name in self))
        entries._checks = self._checks
        entries._limits = dict.fromkeys(self, checks.integer("limit", limit, minimum=0))
        return entries

    @property
    def nbytes(self) -> int:
        """The bytes that the parameters take in memory. Shared ones count once."""
        return sum(constant.nbytes for constant in self._constants)

    @property
    def packed_nbytes(self) -> int:
        """The bytes that the parameters take in a saved file, where codes are fully packed."""
        return sum(map(packed_nbytes, self._constants))

    @property
    def metadata(self) -> Mapping[str, str]:
        """The read-only strings that were passed to `save`."""
        return next(iter(self.values())).metadata

    def __repr__(self) -> str:
        return f"EntryPoints({dict(self)})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Routes]:
        return [(DictKey(name), tree) for name, tree in self._trees.items()], self._routes

    @classmethod
    def tree_unflatten(cls, routes: Routes, children: Iterable[Any]) -> Self:
        entries = object.__new__(cls)
        entries._routes = routes
        entries._trees = dict(zip(entries, children, strict=True))
        return entries


def places(entries: EntryPoints) -> dict[str, dict[int, int]]:
    """For each entry point, the place of each of its constants among all of them."""
    known: dict[Any, int] = {}
    return {
        name: {value: known.setdefault(path, len(known)) for value, path in route}
        for name, _, route in entries._routes
    }


def _fingerprint(content: Any) -> Any:
    leaves, structure = jax.tree.flatten(content)
    if any(jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended) for x in leaves):
        return id(content)
    return structure, *map(digest, leaves)

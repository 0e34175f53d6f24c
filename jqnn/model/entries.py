"""`EntryPoints`: several ways into one model, which hold each weight once."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import jax
import numpy as np

from jqnn._util import suggest
from jqnn.core import checks
from jqnn.core.packing import packed_nbytes
from jqnn.model.qmodel import Program, QModel, parts

# For each entry point, its program and the place of each of its constants among all of them.
Routes = tuple[tuple[str, Program, tuple[tuple[int, int], ...]], ...]


@jax.tree_util.register_pytree_node_class
class EntryPoints(Mapping[str, QModel]):
    """`QModel`s by name, as one pytree in which the weights that they have in common are one leaf.

    `quantize_model` gives it for a dict of functions, such as a prefill and a decode step.
    """

    __hash__ = object.__hash__
    __eq__ = object.__eq__  # type: ignore[assignment]

    def __init__(self, qmodels: Mapping[str, QModel]) -> None:
        is_valid = isinstance(qmodels, Mapping) and all(
            isinstance(name, str) and isinstance(model, QModel) for name, model in qmodels.items()
        )
        if not is_valid or not qmodels:
            raise TypeError(f"qmodels must map names to QModels, got {checks.brief(qmodels)}")
        routes, known = [], dict[Any, int]()
        self._constants, self._prepared = list[Any](), list[Any]()
        for name, model in qmodels.items():
            (program, constants), own = parts(model), []
            for value, content in sorted(constants.items()):
                own.append((value, known.setdefault(_fingerprint(content), len(known))))
                self._constants += [content] * (len(known) - len(self._constants))
            routes.append((name, program, tuple(own)))
            self._prepared.append(model.tree_flatten()[0][1])
        self._routes: Routes = tuple(routes)

    def __getitem__(self, name: str) -> QModel:
        for (own, program, route), prepared in zip(self._routes, self._prepared, strict=True):
            if own == name:
                constants = {value: self._constants[place] for value, place in route}
                return QModel.tree_unflatten(program, (constants, prepared))
        raise KeyError(f"the model has no entry point {name!r}. {suggest(name, self)}")

    def __iter__(self) -> Iterator[str]:
        return (name for name, _, _ in self._routes)

    def __len__(self) -> int:
        return len(self._routes)

    @property
    def nbytes(self) -> int:
        """The size of the weights, biases and quantization parameters, each counted once."""
        return sum(constant.nbytes for constant in self._constants)

    @property
    def packed_nbytes(self) -> int:
        """The same as `save` writes them."""
        return sum(map(packed_nbytes, self._constants))

    @property
    def metadata(self) -> Mapping[str, str]:
        """The text that was passed to `save`."""
        return next(iter(self.values())).metadata

    def __repr__(self) -> str:
        return f"EntryPoints({dict(self)})"

    def tree_flatten(self) -> tuple[tuple[Any, Any], Routes]:
        return (self._constants, self._prepared), self._routes

    @classmethod
    def tree_unflatten(cls, routes: Routes, children: Iterable[Any]) -> Self:
        entries = object.__new__(cls)
        entries._routes, (entries._constants, entries._prepared) = routes, children
        return entries


def places(entries: EntryPoints) -> dict[str, dict[int, int]]:
    """For each entry point, the place of each of its constants among all of them."""
    return {name: dict(own) for name, _, own in entries.tree_flatten()[1]}


def _fingerprint(content: Any) -> Any:
    leaves, structure = jax.tree.flatten(content)
    if any(jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended) for x in leaves):
        return id(content)
    return structure, *map(digest, leaves)


def digest(array: Any) -> tuple[Any, ...]:
    """Tells equal arrays from others."""
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return array.shape, array.dtype, hashlib.sha256(content.data).digest()

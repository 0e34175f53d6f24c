"""What a model takes and returns, and the check of each call against that."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import export
from jax.tree_util import PyTreeDef

from jqnn.core import checks
from jqnn.graph import trees
from jqnn.graph.containers import KeywordArgs
from jqnn.graph.dims import Dim, Shape, for_jax, names_in, resolve
from jqnn.graph.ir import Type


class Convention(NamedTuple):
    """How the original model took its arguments."""

    ordered: tuple[str, ...] = ()  # the name for each position, or "" if it has none
    settings: tuple[tuple[str, bool | None], ...] = ()  # the values of those that no batch filled
    aliases: tuple[tuple[str, int], ...] = ()  # other names, and their positions


@dataclasses.dataclass(frozen=True)
class Signature:
    arguments: PyTreeDef  # of the tuple of positional arguments, or of a tuple of one `KeywordArgs`
    types: tuple[Type, ...]  # of its leaves
    constraints: tuple[Dim, ...]
    example: tuple[tuple[str, int], ...]  # sizes at which the model is known to run
    results: PyTreeDef
    parameters: Convention = dataclasses.field(default_factory=Convention)
    guessed: tuple[str, ...] = ()  # the sizes that were opened though they never varied

    @property
    def names(self) -> list[str]:
        return argument_names(trees.skeleton(self.arguments))

    def example_inputs(self) -> list[jax.ShapeDtypeStruct]:
        sizes = dict(self.example)
        return [jax.ShapeDtypeStruct(resolve(t.shape, sizes), t.dtype) for t in self.types]

    def leaves(self, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None = None) -> list[Any]:
        """The arrays of a call, in the graph's order and types."""
        leaves, structure = jax.tree.flatten(args)
        if kwargs or structure != self.arguments:
            args = self.bound(args, kwargs)
            leaves, structure = jax.tree.flatten(args)
        if structure != self.arguments:
            leaves = self._matched_by_name(plain(args))
        return [self._cast(index, leaf) for index, leaf in enumerate(leaves)]

    def bound(self, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None = None) -> Any:
        """A call's arguments in the form of `arguments`. A whole batch serves for its keywords."""
        is_named, wanted = self._wanted
        if aliases := {alias: self._name_at(at) for alias, at in self.parameters.aliases}:
            if len(args) == 1 and isinstance(args[0], Mapping) and not kwargs:
                kwargs, args = args[0], ()
            renamed = {aliases.get(name, name): value for name, value in (kwargs or {}).items()}
            if len(renamed) < len(kwargs or {}):
                raise TypeError(
                    f"the model got one input under two of the names {list(kwargs or ())}"
                )
            kwargs = renamed
        if len(args) == 1 and isinstance(args[0], Mapping) and wanted and not kwargs:
            # A first argument that is itself a dict may have any keys.
            is_array = isinstance(next(iter(wanted.values())), int)
            has_all = wanted.keys() <= args[0].keys()
            if (is_array or has_all) if is_named else (is_array and has_all):
                kwargs, args = args[0], ()
        given, settings = self._by_name(args), dict(self.parameters.settings)
        for name, value in (kwargs or {}).items():
            if name in given:
                raise TypeError(f"the model got {name!r} both by position and by keyword")
            given[name] = value
        # What the original had anyway may be spelled out, and what was None may be left out.
        given = {name: None for name, own in wanted.items() if own is None} | given
        extra = [n for n in given if n not in wanted and settings.get(n, ...) is not given[n]]
        missing = [name for name in wanted if name not in given]
        if not (extra or missing):
            ordered = {name: given[name] for name in wanted}
            return (KeywordArgs(ordered),) if is_named else tuple(ordered.values())
        if not (is_named or kwargs):
            return args
        fault = f"got {extra[0]!r} too" if extra else f"{missing[0]!r} is missing"
        if extra and extra[0] in settings:
            fault = f"got {extra[0]}={checks.brief(given[extra[0]])} for {settings[extra[0]]}"
        raise TypeError(f"the model takes {list(wanted)}, as its batches did, but {fault}")

    @functools.cached_property
    def _wanted(self) -> tuple[bool, dict[str, Any]]:
        own = trees.skeleton(self.arguments)
        is_named = len(own) == 1 and isinstance(own[0], KeywordArgs)
        return is_named, own[0] if is_named else self._by_name(own)

    def _by_name(self, args: Sequence[Any]) -> dict[str, Any]:
        return {self._name_at(at): value for at, value in enumerate(args)}

    def _name_at(self, position: int) -> str:
        return dict(enumerate(self.parameters.ordered)).get(position) or f"input {position}"

    def sizes(self, shapes: Sequence[tuple[Any, ...]]) -> dict[str, Any]:
        """The value of each named size in a call with these shapes."""
        sizes = solve([t.shape for t in self.types], shapes)
        for index, (shape, expected) in enumerate(zip(shapes, self.types, strict=True)):
            is_solved = names_in(expected.shape) <= sizes.keys()
            if not is_solved or resolve(expected.shape, sizes) != tuple(shape):
                known = "".join(f", {n}={size}" for n, size in sizes.items() if len(shapes) > 1)
                raise ValueError(
                    f"{self.names[index]} has shape {tuple(shape)}, but the model takes "
                    f"{expected.shape}{known}. Other sizes need shapes= when the model is made"
                )
        for constraint in self.constraints:
            _require(constraint, sizes)
        return sizes

    def _matched_by_name(self, args: tuple[Any, ...]) -> list[Any]:
        """A list serves for a tuple, and a class for the dict that saving made of it."""
        given = dict(zip(argument_names(args), jax.tree.leaves(args), strict=True))
        if sorted(given) != sorted(self.names):
            raise TypeError(f"the model takes the arrays {self.names}, got {list(given)[:8]}")
        if trees.custom_types(self.arguments):
            raise TypeError(f"the model takes {self.arguments}, got {jax.tree.structure(args)}")
        return [given[name] for name in self.names]

    def _cast(self, index: int, leaf: Any) -> Any:
        dtype = self.types[index].dtype
        array = leaf if isinstance(leaf, jax.Array | np.ndarray) else np.asarray(plain(leaf))
        if array.dtype == dtype:
            return array
        for kind in (jnp.floating, jnp.complexfloating):
            if jnp.issubdtype(array.dtype, kind) and jnp.issubdtype(dtype, kind):
                return array.astype(dtype)
        if checks.is_integer(array) and jnp.issubdtype(dtype, jnp.integer):
            if np.can_cast(array.dtype, dtype):
                return array.astype(dtype)
            if not checks.is_traced(array):
                host = np.asarray(array)
                checks.require_all(self.names[index], host, host == host.astype(dtype), str(dtype))
                return host.astype(dtype)
        raise TypeError(f"{self.names[index]} is {array.dtype}, but the model takes {dtype}")


def _require(constraint: Dim, sizes: Mapping[str, Any]) -> None:
    """Symbolic sizes, as under `jax.export`, have to meet it whatever they will be."""
    is_symbolic = any(export.is_symbolic_dim(sizes[name]) for name in constraint.names)
    bound = Dim(for_jax(constraint.text)) if is_symbolic else constraint
    with contextlib.suppress(jax.errors.InconclusiveDimensionOperation):
        if bound.evaluate(sizes):
            return
    hint = ". Its code fails or takes another branch there" if "!=" in constraint.text else ""
    if is_symbolic:
        hint = f". Give those sizes the constraint {bound.text!r}, in their own names"
    raise ValueError(f"the model needs {constraint}, but the inputs have {sizes}{hint}")


def plain(tree: Any) -> Any:
    """With dicts for mappings that JAX does not know, and NumPy arrays for PyTorch's tensors."""

    def converted(leaf: Any) -> Any:
        if isinstance(leaf, Mapping):
            return plain(dict(leaf))
        if not hasattr(leaf, "requires_grad"):
            return leaf
        if str(leaf.dtype).endswith("bfloat16"):  # which NumPy itself lacks
            return leaf.float().numpy(force=True).astype(jnp.bfloat16)
        return leaf.numpy(force=True)

    return jax.tree.map(converted, tree)


def argument_names(args: tuple[Any, ...]) -> list[str]:
    """How messages call each array of a call: "input 0", "input 1/mask"."""
    return [f"input {name}" for name in trees.leaf_names(args)]


def solve(expected: Sequence[Shape], shapes: Sequence[tuple[Any, ...]]) -> dict[str, Any]:
    """The sizes that the shapes imply. As in `jax.export`, each comes from a linear expression."""
    equations = [
        (dim, size)
        for symbolic, shape in zip(expected, shapes, strict=True)
        for dim, size in zip(symbolic, shape, strict=False)
        if isinstance(dim, Dim)
    ]
    sizes: dict[str, Any] = {}
    while solvable := [e for e in equations if len(e[0].names - sizes.keys()) == 1]:
        dim, size = solvable[0]
        (name,) = dim.names - sizes.keys()
        at_zero, at_one = (dim.evaluate({**sizes, name: guess}) for guess in (0, 1))
        sizes[name] = (size - at_zero) // (at_one - at_zero) if at_one != at_zero else size
    return sizes

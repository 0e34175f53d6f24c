"""`lift`: code that was written for arrays, run on `QTensor`s."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jqnn.core import checks
from jqnn.core.qtensor import QTensor
from jqnn.core.views import View
from jqnn.frontend.holders import with_params
from jqnn.frontend.models import is_module
from jqnn.graph.jaxpr import on_views
from jqnn.model.entries import EntryPoints
from jqnn.model.qmodel import QModel
from jqnn.ops.cache import KVCache


def lift(function: Callable[..., Any], *, dtype: DTypeLike | None = None) -> Callable[..., Any]:
    """`function`, taking a `QTensor` wherever it took an array of floats.

    Products and look-ups read the codes, also through moves, casts and JAX's transformations. Any
    other use of a `QTensor` dequantizes it. Each call traces `function` again, so wrap the result
    in `jax.jit`.

    Args:
        function: Any function, or a module or one of its methods. The `QTensor`s may be in its
            arguments or in the module, but not in a closure.
        dtype: The type of the arrays that `function` sees. By default it is that of the floats
            beside the `QTensor`s, or float32 if those differ.

    Returns:
        A function with the same arguments and results. A `QTensor` that it returns as it is stays
        one.

    >>> from jqnn import QParams
    >>> w = QTensor([[1, 2], [3, 4]], QParams(0.5))
    >>> lift(lambda w, x: jnp.einsum("i,oi->o", x, w))(w, jnp.ones(2)).tolist()
    [1.5, 3.5]
    """
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"function must be a function or a module, got {checks.brief(function)}")
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"dtype must be a float type, got {jnp.dtype(dtype)}")

    @functools.wraps(function, updated=())
    def lifted(*args: Any, **kwargs: Any) -> Any:
        call = _opened(function, args, kwargs)
        seen = _float_type([call[0], *call[1], *call[2].values()]) if dtype is None else dtype
        leaves, structure = jax.tree.flatten(call, lambda x: _is_whole(x) or _is_mutable(x))
        held = _Modules([leaf for leaf in leaves if _is_mutable(leaf)])
        given = ([None if _is_mutable(leaf) else leaf for leaf in leaves], held.state)
        if not any(isinstance(x, QTensor) for x in jax.tree.leaves(given, _is_whole)):
            return function(*args, **kwargs)

        def run(plain: list[Any], state: Any) -> Any:
            modules, changes = held.copies(state)
            own = iter(modules)
            pairs = zip(leaves, plain, strict=True)
            filled = [next(own) if _is_mutable(x) else y for x, y in pairs]
            f, args, kwargs = jax.tree.unflatten(structure, filled)
            return f(*args, **kwargs), changes()

        def viewed(x: Any) -> Any:
            return View.of(x, seen) if isinstance(x, QTensor) else x

        results = on_views(run, *jax.tree.map(viewed, given, is_leaf=_is_whole))
        results, changes = jax.tree.map(_unviewed, results, is_leaf=lambda x: isinstance(x, View))
        held.update(changes)
        return results

    return lifted


def _opened(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The same call, with whatever the function is bound to among its arguments."""
    apply, params = with_params(function, None)
    if params is not None and "params" not in kwargs and _has_codes(params):
        return apply, (params, *args), kwargs
    if isinstance(function, functools.partial) and jax.tree_util.all_leaves([function]):
        return _opened(function.func, (*function.args, *args), function.keywords | kwargs)
    if isinstance(function, types.MethodType):
        return function.__func__, (function.__self__, *args), kwargs
    return function, args, kwargs


def _is_whole(x: Any) -> bool:
    """jqnn's own containers take their `QTensor`s as they are."""
    return isinstance(x, QTensor | QModel | EntryPoints | KVCache)


def _is_mutable(x: Any) -> bool:
    return is_module(x, "flax.nnx", "Pytree") or is_module(x, "flax.nnx", "Variable")


def _has_codes(tree: Any) -> bool:
    return any(isinstance(leaf, QTensor) for leaf in jax.tree.leaves(tree, _is_whole))


def _unviewed(x: Any) -> Any:
    return x.q if isinstance(x, View) else x


def _float_type(arguments: list[Any]) -> np.dtype:
    """That of the floats in the arguments that hold codes or, without any there, in the others."""
    for group in (list(filter(_has_codes, arguments)), arguments):
        arrays = (
            x for x in jax.tree.leaves(group, _is_whole) if isinstance(x, jax.Array | np.ndarray)
        )
        if found := {x.dtype for x in arrays if x.ndim and checks.is_float(x)}:
            dtype = jax.dtypes.canonicalize_dtype(found.pop())
            return np.dtype(np.float32) if found or dtype.itemsize == 1 else dtype
    return np.dtype(np.float32)


class _Modules:
    """NNX objects, which a call may change in place. It runs on copies of them."""

    def __init__(self, objects: list[Any]) -> None:
        self._objects, self._nnx = objects, sys.modules.get("flax.nnx")
        self._graph: Any
        self.state: Any
        self._graph, self.state = (
            self._nnx.split(objects) if self._nnx and objects else (None, None)
        )

    def copies(self, state: Any) -> tuple[list[Any], Callable[[], Any]]:
        """The objects with this state, and a function that gives the part which has changed."""
        if (nnx := self._nnx) is None or not self._objects:
            return [], lambda: None
        objects = nnx.merge(self._graph, state, copy=True)
        before = {path: jax.tree.leaves(x) for path, x in nnx.to_flat_state(state)}

        def is_changed(path: Any, x: Any) -> bool:
            return list(map(id, jax.tree.leaves(x))) != list(map(id, before.get(path, [])))

        return objects, lambda: nnx.state(objects, is_changed)

    def update(self, changes: Any) -> None:
        if self._nnx and changes:
            self._nnx.update(self._objects, changes)

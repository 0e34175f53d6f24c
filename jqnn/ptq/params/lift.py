"""`lift`: code that was written for arrays, run on `QTensor`s."""

import functools
import inspect
import operator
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
    if is_module(function, "equinox"):
        # It stays a pytree, so Equinox's transformations find its arrays.
        bound: Any = jax.tree_util.Partial(lift(operator.call, dtype=dtype), function)
        bound.__signature__ = inspect.signature(function)  # for `static_argnames`
        return bound

    @functools.wraps(function, updated=())
    def lifted(*args: Any, **kwargs: Any) -> Any:
        call = _opened(function, args, kwargs)
        if not _has_codes(call):
            return function(*args, **kwargs)
        seen = _float_type([call[0], *call[1], *call[2].values()]) if dtype is None else dtype
        leaves, structure = jax.tree.flatten(call, lambda x: _is_whole(x) or _is_mutable(x))
        fixed = [None if _is_mutable(leaf) else leaf for leaf in leaves]

        def run(plain: list[Any], modules: list[Any]) -> Any:
            own = iter(modules)
            pairs = zip(leaves, plain, strict=True)
            filled = [next(own) if _is_mutable(x) else y for x, y in pairs]
            f, args, kwargs = jax.tree.unflatten(structure, filled)
            return f(*args, **kwargs)

        if modules := list(filter(_is_mutable, leaves)):
            return _changing(run, seen, fixed, modules)
        return _on_codes(run, seen, fixed, [])

    return lifted


def _on_codes(function: Callable[..., Any], dtype: DTypeLike, *args: Any) -> Any:
    def viewed(x: Any) -> Any:
        return View.of(x, dtype) if isinstance(x, QTensor) else x

    results = on_views(function, *jax.tree.map(viewed, args, is_leaf=_is_whole))
    return jax.tree.map(_unviewed, results, is_leaf=lambda x: isinstance(x, View))


def _changing(function: Callable[..., Any], dtype: DTypeLike, fixed: Any, modules: Any) -> Any:
    """`_on_codes` with copies of NNX objects, whose changes then reach the objects themselves."""
    nnx, tag = sys.modules["flax.nnx"], object()

    def split(objects: Any) -> Any:
        with nnx.split_context(tag) as context:
            return context.split(objects)

    def merge(is_inner: bool, *parts: Any) -> Any:
        with nnx.merge_context(tag, is_inner) as context:
            return context.merge(*parts)

    def run(fixed: Any, graph: Any, state: Any) -> Any:
        copies = merge(True, graph, state)
        structure = nnx.graphdef(copies)
        before = {path: jax.tree.leaves(x) for path, x in nnx.to_flat_state(state)}

        def is_changed(path: Any, x: Any) -> bool:
            return list(map(id, jax.tree.leaves(x))) != list(map(id, before[path]))

        results = function(fixed, copies)
        if nnx.graphdef(copies) != structure:
            return results, *split(copies)
        # Nothing else is written, since a module in the closure of `jit` refuses any change.
        return results, None, nnx.state(copies, is_changed)

    with nnx.update_context(tag):
        results, graph, state = _on_codes(run, dtype, fixed, *split(modules))
        if graph is not None:
            merge(False, graph, state)
        elif state:
            nnx.update(modules, state)
    return results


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

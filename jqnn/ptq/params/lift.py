"""`lift`: running code that was written for arrays on `QTensor`s."""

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
    """Make a function accept a `QTensor` wherever it takes an array of floats.

    Products and table look-ups read the codes directly, even after transposes, reshapes, slices,
    casts and JAX's transformations. Any other use of a `QTensor` dequantizes it. Of two `QTensor`s
    that are multiplied together, the smaller is dequantized. A cast sets the type of the results
    and does not round the weight again. A strided or traced slice across blocks, or a reshape that
    cannot be undone on the input's side, keeps the codes but needs a scale for each value.

    Custom derivatives, `remat` and `stop_gradient` keep their meaning. If `function` changes an
    NNX module, such as its batch statistics or its cache, the module that you passed changes too.

    Args:
        function: A function, a module or a module's method. The `QTensor`s may be in its arguments
            or in the module, but not in a closure.
        dtype: The float type that `function` sees in place of the `QTensor`s. The default is the
            type of the floats beside them, or float32 if those have several types. Set it for
            bfloat16 weights beside float32 norm gains.

    Returns:
        A function with the same arguments and results. It traces `function` on every call, so wrap
        it in `jax.jit`. A `QTensor` that `function` returns unchanged stays a `QTensor`.

    Examples:
        >>> import jax.numpy as jnp, jqnn
        >>> def apply(weight, x):
        ...     return jnp.einsum("i,oi->o", x, weight)
        >>> weight = jqnn.QTensor([[1, 2], [3, 4]], jqnn.QParams(0.5))
        >>> jqnn.lift(apply)(weight, jnp.ones(2)).tolist()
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
        call = _unbound(function, args, kwargs)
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
    """Run `_on_codes` on copies of NNX objects, then write their changes back to the originals."""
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


def _unbound(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Rewrite a call so that whatever the function is bound to is among its arguments."""
    apply, params = with_params(function, None)
    if params is not None and "params" not in kwargs and _has_codes(params):
        return apply, (params, *args), kwargs
    if isinstance(function, functools.partial) and jax.tree_util.all_leaves([function]):
        return _unbound(function.func, (*function.args, *args), function.keywords | kwargs)
    if isinstance(function, types.MethodType):
        return function.__func__, (function.__self__, *args), kwargs
    return function, args, kwargs


def _is_whole(x: Any) -> bool:
    """Whether it is one of jqnn's own containers, which handle their `QTensor`s themselves."""
    return isinstance(x, QTensor | QModel | EntryPoints | KVCache)


def _is_mutable(x: Any) -> bool:
    return is_module(x, "flax.nnx", "Pytree") or is_module(x, "flax.nnx", "Variable")


def _has_codes(tree: Any) -> bool:
    return any(isinstance(leaf, QTensor) for leaf in jax.tree.leaves(tree, _is_whole))


def _unviewed(x: Any) -> Any:
    return x.q if isinstance(x, View) else x


def _float_type(arguments: list[Any]) -> np.dtype:
    """Find the float type in the arguments that hold codes, or failing that in the others."""
    for group in (list(filter(_has_codes, arguments)), arguments):
        arrays = (
            x for x in jax.tree.leaves(group, _is_whole) if isinstance(x, jax.Array | np.ndarray)
        )
        if found := {x.dtype for x in arrays if x.ndim and checks.is_float(x)}:
            dtype = jax.dtypes.canonicalize_dtype(found.pop())
            return np.dtype(np.float32) if found or dtype.itemsize == 1 else dtype
    return np.dtype(np.float32)

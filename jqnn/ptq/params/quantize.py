"""`quantize_params`: a parameter tree with `QTensor`s in place of its matrices."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import msgspec
import numpy as np

from jqnn._util import PathLike, PyTree, warn
from jqnn.calibration.slabs import from_rows, joined, quantized_slabs
from jqnn.core import checks
from jqnn.core.layout import Shape
from jqnn.core.qtensor import QTensor
from jqnn.core.state_dicts import register_with_flax
from jqnn.frontend.models import is_module
from jqnn.model.entries import EntryPoints
from jqnn.model.qmodel import QModel
from jqnn.ptq.params.layouts import Axes, heads_of, leaves_of, weight_axes
from jqnn.ptq.params.rules import roles_of, row_axes, weight_specs
from jqnn.spec.recipe import Recipe, as_recipe
from jqnn.spec.specs import Spec


def quantize_params(
    params: PyTree,
    recipe: Recipe | PathLike | Mapping[str, Any] = "w8",
    *,
    out_axis: int | None = None,
    embeddings: Sequence[str] | None = None,
) -> PyTree:
    """The same tree, with a `QTensor` for each matrix, kernel and embedding table.

    Biases, gains and state stay as they are, also where they are stacked for a scan. Run the result
    with `lift`.

    Args:
        params: Any pytree, such as Linen's variables, an NNX module or state, or an Equinox module.
            If it holds only shapes, as from `jax.eval_shape`, so does the result.
        recipe: Its rules match the leaves' paths. It may set only `weights` and `skip`.
        out_axis: Where every weight has its outputs: 0 for `(out, in, *window)`, or -1 for
            `(*window, in, out)`. By default it is 0 for a leaf named `weight`, and else -1.
        embeddings: Patterns for the embedding tables, which are `(entries, width)`. By default,
            the matrices named `wte`, `wpe`, `emb` or like `*_emb` or `*embed*`, and Equinox's
            `Embedding`s.

    Returns:
        A new tree. `params` is left as it is.

    >>> qparams = quantize_params({"kernel": np.ones((128, 8)), "bias": np.ones(8)}, "nf4")
    >>> qparams["kernel"].qparams.scale.shape, qparams["bias"].shape
    ((2, 8), (8,))
    """
    if out_axis is not None and checks.integer("out_axis", out_axis) not in (0, -1):
        raise ValueError(f"out_axis must be 0 (Equinox's layout) or -1 (Flax's), got {out_axis}")
    if checks.is_traced(params):
        raise TypeError(
            "params holds traced values: call this outside jit, vmap and grad. "
            "For the shapes of the result, pass it the result of jax.eval_shape"
        )
    if is_module(params, "flax.nnx"):
        # Unlike flattening, `split` keeps a shared variable as one.
        graph, state = (nnx := sys.modules["flax.nnx"]).split(params)
        state = quantize_params(state, recipe, out_axis=out_axis, embeddings=embeddings)
        return nnx.merge(graph, state, copy=True)
    leaves = list(leaves_of(params))
    if isinstance(params, QModel | EntryPoints) or not any(
        hasattr(x.value, "dtype") for x in leaves
    ):
        raise TypeError(
            f"params must be a tree of arrays, such as model.params, got {checks.brief(params)}"
        )
    axes, tables = weight_axes(leaves, out_axis, embeddings)
    shapes = {leaf.name: leaf.value.shape for leaf in leaves if leaf.name in axes}
    roles = roles_of([leaf.name for leaf in leaves], shapes, tables, heads_of(shapes, tables))
    specs = weight_specs(_relative(as_recipe(recipe)), roles, shapes, "a tree", is_run=True)
    if not specs:
        warn("nothing was quantized: the recipe covers no float matrix of params")
    register_with_flax(QTensor)
    with jax.core.eval_context():  # a tree in the closure of `jit` or `eval_shape` is concrete too
        values = [
            _quantized(name, x, axes[name], specs[name]) if name in specs else x
            for name, x, _ in leaves
        ]
    return jax.tree.unflatten(jax.tree.structure(params, lambda x: isinstance(x, QTensor)), values)


def _relative(recipe: Recipe) -> Recipe:
    """Names leave out Linen's collection, as those of `quantize_model` do. A rule may give it."""
    replace = msgspec.structs.replace
    rules = (replace(rule, match=rule.match.removeprefix("params/")) for rule in recipe.rules)
    return replace(recipe, rules=tuple(rules))


def _quantized(name: str, weight: Any, axes: Axes, spec: Spec) -> QTensor:
    """Each member of a stack is quantized alone, so `scan` and `vmap` can take the stack apart."""
    stack, shape = weight.shape[: axes.stack], weight.shape[axes.stack :]
    own, spec = row_axes(shape, spec, axes.in_axis, axes.summed)
    if isinstance(weight, jax.ShapeDtypeStruct):
        return _shapes(stack, shape, own, spec)
    members = []
    for member in np.asarray(weight).reshape(-1, *shape):
        rows = np.moveaxis(member, own, range(-len(own), 0))
        try:
            slabs = list(
                quantized_slabs(rows.reshape(-1, math.prod(rows.shape[-len(own) :])), spec)
            )
        except ValueError as error:
            raise ValueError(
                f"cannot quantize {name!r}: {error}. A rule with skip: true leaves it float"
            ) from error
        members.append(from_rows(joined(slabs), shape, own))
    return jax.tree.map(lambda *x: jnp.stack(x).reshape((*stack, *x[0].shape)), *members)


def _shapes(stack: Shape, shape: Shape, own: range, spec: Spec) -> QTensor:
    """What `_quantized` gives for such a weight. One row of it is enough to tell."""
    depth = math.prod(shape[own.start : own.stop])
    (row,) = quantized_slabs(np.zeros((1, depth), np.float32), spec)

    def member() -> QTensor:
        count = math.prod(shape) // depth
        rows = jax.tree.map(lambda x: jnp.repeat(x, count, 0) if x.ndim else jnp.asarray(x), row)
        return from_rows(rows, shape, own)

    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((*stack, *x.shape), x.dtype), jax.eval_shape(member)
    )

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
    """Replace each weight in a parameter tree with a `QTensor`.

    This is weight-only quantization, and it needs no data. Run your own code on the result with
    `lift`.

    Matrices, convolution kernels and embedding tables are quantized. They are recognized by their
    names and shapes, and each member of a stack of layers or experts gets its own scales. A bias
    beside a weight tells a stack from a convolution's window. Without a bias, a weight counts as
    a convolution's if it has `conv` in its path or a square window of odd size, and Flax's layout
    with `expert` in the path counts as a stack. An attention kernel may be `(in, heads, size)` or
    `(heads, size, out)`. A block never spans two heads or two positions of a window.

    These leaves stay as they are: vectors, integers, existing `QTensor`s, stacked biases and norm
    gains, Linen's `batch_stats` and `cache`, NNX variables other than `Param`, and leaves named
    like `lora`, `mask`, `sin` or `cos`.

    Args:
        params: Any pytree, such as Linen's variables, an NNX module or state, or an Equinox module.
            If it holds only shapes, as from `jax.eval_shape`, so does the result.
        recipe: A preset's name, a path, a dict or a `Recipe` that sets only `weights` and `skip`.
            Its rules match the leaves' paths. `":head"` matches `lm_head`, or else a matrix of the
            largest table's size with a name like `head` or `out`, or else that table.
        out_axis: The axis of every weight's outputs: 0 for `(out, in, *window)`, or -1 for
            `(*window, in, out)`. The default is 0 for a leaf named `weight`, and otherwise -1.
        embeddings: Patterns for the embedding tables, which are `(entries, width)`. The default is
            Equinox's `Embedding`s and the matrices named `wte`, `wpe`, `emb`, `*_emb` or `*embed*`.

    Returns:
        A new tree of the same structure, with its `QTensor`s on the default device.

    Raises:
        ValueError: If the recipe quantizes activations or needs data, or a rule matches no leaf.

    Examples:
        >>> import jqnn, numpy as np
        >>> params = {"kernel": np.ones((128, 8)), "bias": np.ones(8)}
        >>> qparams = jqnn.quantize_params(params, "nf4")
        >>> qparams["kernel"].qparams.scale.shape  # a scale for each block of 64 weights
        (2, 8)
        >>> qparams["bias"] is params["bias"]
        True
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
    """Remove `params/` from the rules' patterns, since names leave out Linen's collection."""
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
    """Return the shapes of `_quantized`'s result, by quantizing a single row."""
    depth = math.prod(shape[own.start : own.stop])
    (row,) = quantized_slabs(np.zeros((1, depth), np.float32), spec)

    def member() -> QTensor:
        count = math.prod(shape) // depth
        rows = jax.tree.map(lambda x: jnp.repeat(x, count, 0) if x.ndim else jnp.asarray(x), row)
        return from_rows(rows, shape, own)

    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((*stack, *x.shape), x.dtype), jax.eval_shape(member)
    )

"""Which arrays of a parameter tree are weights, and what their axes mean.

Names, shapes and the classes of modules are all that there is to go by. A wrong guess about an axis
costs accuracy and speed, but never gives a wrong product.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jqnn.core import checks
from jqnn.core.layout import Shape
from jqnn.core.qtensor import QTensor
from jqnn.frontend.models import is_module
from jqnn.ptq.params.rules import LEAST_BLOCK, TABLE, is_matrix, matched_tables

_KERNEL = re.compile(r"(^|[/._])kernel$")
_NO_WEIGHT = re.compile(
    r"(^|[/._])(bias(es)?|scales?|gains?|gamma|beta|offset|(?<!\bw_)(mean|var)|sin|cos|mask|freqs?)"
    r"(_[a-z]{1,2})?_?\d*$"
    r"|(norm(?!als?(\b|_))|(^|[/._])ln)[^/]*(/(weight|[wbg]))?$"
    r"|(^|[/._])lora|^(batch_stats|cache)/",
    re.IGNORECASE,
)
_SHORT_TABLE = re.compile(r"(^|[/._])embs?([/.]weight)?$", re.IGNORECASE)
_EXPERTS = re.compile(r"expert|(^|[/.])moe[/._]", re.IGNORECASE)
_HEAD = re.compile(r"head|unembed|logits|out|decoder", re.IGNORECASE)


class Leaf(NamedTuple):
    name: str
    value: Any
    holders: tuple[Any, ...]  # the containers around it, from the root

    @property
    def kind(self) -> str:
        """The name of its module's class."""
        return type(self.holders[-1]).__name__.lower() if self.holders else ""


class Axes(NamedTuple):
    """The layout of a weight: `stack` leading axes, then the input and summed axes of a member."""

    stack: int
    in_axis: int
    summed: range


def leaves_of(tree: Any, path: tuple[str, ...] = (), holders: Any = ()) -> Iterator[Leaf]:
    """Yield the leaves in the order of flattening. A `QTensor` counts as one leaf."""
    if isinstance(tree, QTensor) or jax.tree_util.all_leaves([tree]):
        yield Leaf("/".join(path).removeprefix("params/"), tree, holders)
        return
    is_box = is_module(tree, "flax.nnx", "Variable") or is_module(tree, "flax.linen", "Partitioned")
    for keys, child in jax.tree.leaves_with_path(tree, lambda node: node is not tree):
        own = () if is_box else (jax.tree_util.keystr(keys, simple=True),)
        yield from leaves_of(child, (*path, *own), (*holders, tree))


def weight_axes(
    leaves: Sequence[Leaf], out_axis: int | None, embeddings: Sequence[str] | None
) -> tuple[dict[str, Axes], list[str]]:
    """The axes of each weight, and the names of those that are embedding tables."""
    shapes = {leaf.name: leaf.value.shape for leaf in leaves if _is_float_array(leaf.value)}
    matrices = {leaf.name: leaf for leaf in leaves if is_matrix(shapes.get(leaf.name, ()))}
    flat = [name for name in matrices if len(shapes[name]) == 2]
    if embeddings is None:
        tables = [name for name in flat if _is_table(matrices[name])]
    else:
        tables = matched_tables(flat, embeddings)
    found = dict.fromkeys(tables, Axes(0, 1, range(1, 2)))
    for name, leaf in matrices.items():
        if name not in found and not _is_no_weight(leaf):
            is_out_first = re.search(r"(^|[/._])weight(_[a-z]h)?$", name) is not None
            is_out_first = is_out_first if out_axis is None else out_axis == 0
            found[name] = (_out_first if is_out_first else _out_last)(leaf, _bias(name, shapes))
    steps = {shapes[name][0] for name, axes in found.items() if axes.stack}
    biases = {_bias(name, shapes) for name, axes in found.items() if axes.stack}

    def is_stack_of_vectors(name: str) -> bool:
        is_known = name in tables or _KERNEL.search(name) or "linear" in matrices[name].kind
        (count, length, *rest), has_bias = shapes[name], len(_bias(name, shapes)) == 1
        fits = (count in steps and count <= length) or (count, length) in biases
        return fits and not (is_known or rest or has_bias)

    return {name: axes for name, axes in found.items() if not is_stack_of_vectors(name)}, tables


def heads_of(weights: Mapping[str, Shape], tables: Sequence[str]) -> list[str]:
    """The matrices that score the entries of the largest table."""
    size = sorted(max((weights[name] for name in tables), default=()))
    fitting = (name for name in weights if name not in tables and sorted(weights[name]) == size)
    return [name for name in fitting if _HEAD.search(name)]


def _is_float_array(x: Any) -> bool:
    is_array = isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct)
    return is_array and checks.is_float(x) and x.dtype.itemsize > 1


def _has_table_name(leaf: Leaf) -> bool:
    return bool(TABLE.search(leaf.name) or _SHORT_TABLE.search(leaf.name))


def _is_table(leaf: Leaf) -> bool:
    is_named = _has_table_name(leaf) and "unembed" not in leaf.name and "linear" not in leaf.kind
    return is_named or leaf.kind == "embedding"


def _is_no_weight(leaf: Leaf) -> bool:
    """Whether it is state, an adapter, stacked biases or gains, or an added position table."""
    box = leaf.holders[-1] if leaf.holders else None
    if is_module(box, "flax.nnx", "Variable") and not is_module(box, "flax.nnx", "Param"):
        return True
    is_added = leaf.value.shape[0] == 1 and _has_table_name(leaf)
    return bool(is_added or leaf.kind.endswith("norm") or _NO_WEIGHT.search(leaf.name))


def _bias(name: str, shapes: Mapping[str, Shape]) -> Shape:
    """The shape of the weight's bias, or none."""
    names = (re.sub(r"(kernel|weight|\bw)(?=\w{0,2}$)", word, name) for word in ("bias", "b"))
    return next((shapes[other] for other in names if other != name and other in shapes), ())


def _is_convolution(leaf: Leaf, window: Shape) -> bool:
    is_square = len(window) > 1 and len(set(window)) == 1 and window[0] % 2 == 1
    return is_square or "conv" in f"{leaf.name.lower()} {leaf.kind}"


def _out_last(leaf: Leaf, bias: Shape) -> Axes:
    """Flax's `(*stack, *window, in, *out)`. A bias is `(*stack, *out)`."""
    shape, rank = leaf.value.shape, leaf.value.ndim
    for stack in reversed(range(len(bias) if len(bias) < rank else 0)):
        end = rank - len(bias) + stack
        if bias == (*shape[:stack], *shape[end:]):
            return Axes(stack, end - stack - 1, range(end - stack))
    if _EXPERTS.search(leaf.name) and not re.search("conv|att", leaf.name, re.IGNORECASE):
        return Axes(rank - 2, 0, range(1))
    if _is_convolution(leaf, shape[:-2]):
        return Axes(0, rank - 2, range(rank - 1))
    # The input is wider than there are layers, experts or heads.
    longest = max(reversed(range(rank - 1)), key=shape.__getitem__)
    return Axes(longest if shape[longest] >= LEAST_BLOCK else rank - 2, 0, range(1))


def _out_first(leaf: Leaf, bias: Shape) -> Axes:
    """Equinox's `(*stack, out, in, *window)`. A bias is `(*stack, out)`, then any ones."""
    shape, rank = leaf.value.shape, leaf.value.ndim
    own = max((axis + 1 for axis, size in enumerate(bias) if size > 1), default=0)
    if leaf.holders and hasattr(leaf.holders[-1], "num_spatial_dims"):
        stack = rank - 2 - leaf.holders[-1].num_spatial_dims
    elif 0 < own < rank and bias[:own] == shape[:own]:
        stack = own - 1
    else:
        stack = 0 if _is_convolution(leaf, shape[2:]) else rank - 2
    return Axes(stack, 1, range(1, rank - stack))

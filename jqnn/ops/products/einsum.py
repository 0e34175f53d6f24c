"""`einsum`: reading its subscripts into one `dot_general`."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor, require_qtensor
from jqnn.core.sharding import Spec, joined_spec, placed, spec_of
from jqnn.ops.arguments import codes_or_floats
from jqnn.ops.functions import OutputStage
from jqnn.ops.products.matmul import multiply
from jqnn.ops.shape import broadcast_to

_TERM = r"([a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*)"
Labels = list[str]


def einsum(
    subscripts: str,
    a: QTensor | ArrayLike,
    b: QTensor,
    *,
    out_qparams: QParams | None = None,
    activation: str | Callable[[Array], Array] | None = None,
    numerics: str = "onnx",
    out_sharding: NamedSharding | PartitionSpec | None = None,
) -> QTensor | Array:
    """Compute `numpy.einsum` of two operands, of which the second is quantized.

    The arithmetic is that of `linear`.

    Args:
        subscripts: The labels of the axes, such as "ij,jk->ik". They may include "...".
        a: Floats or a `QTensor`. The parameters of integer codes must not vary along a contracted
            axis.
        b: A `QTensor` of any format.
        out_qparams: The parameters of the result, or None for a float32 result.
        activation: A name such as "relu", or any elementwise function. It is applied before the
            result is rounded.
        numerics: The runtime whose rounding to reproduce, such as "onnx", "torch-x86" or "litert".
        out_sharding: How the result is split across devices.

    Returns:
        A `QTensor` with `out_qparams`, or float32 values without them.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jqnn import QParams, QTensor, ops
        >>> w = QTensor([[1, 2], [3, 4]], QParams(0.5, dtype="int4"))  # (out, in)
        >>> ops.einsum("ti,oi->to", jnp.ones((1, 2)), w).tolist()
        [[1.5, 3.5]]
    """
    first, stage = codes_or_floats("a", a), OutputStage.of(activation, out_qparams, numerics)
    left, right, output = labels = _parse(subscripts, first.ndim, require_qtensor("b", b).ndim)

    def natural() -> Spec:
        pairs = ((right, b), (left, first))
        own, other = (dict(zip(axes, spec_of(x), strict=True)) for axes, x in pairs)
        return joined_spec([(own.get(label), other.get(label)) for label in output])

    def run(a: Any, b: QTensor, out: QParams | None) -> QTensor | Array:
        return _contracted(subscripts, (a, b), labels, stage._replace(out_qparams=out))

    return placed(run, (first, b, out_qparams), natural, out_sharding)


def matmul(a: Any, b: Any) -> Array:
    """`a @ b`, where either is a `QTensor`. Half floats give their own type, all else float32."""
    a, b = codes_or_floats("a", a), codes_or_floats("b", b)
    if 0 in (a.ndim, b.ndim) or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(f"a @ b cannot multiply the shapes {a.shape} and {b.shape}")
    rows, columns = "i" * (a.ndim > 1), "k" * (b.ndim > 1)
    terms, x, w = [f"...{rows}j", f"...j{columns}"], a, b
    if not isinstance(b, QTensor):
        terms, x, w = terms[::-1], b, a
    y: Any = einsum(f"{','.join(terms)}->...{rows}{columns}", x, w)
    return y if isinstance(x, QTensor) or x.dtype.itemsize != 2 else y.astype(x.dtype)


def _contracted(
    subscripts: str, operands: tuple[Any, Any], labels: list[Labels], stage: OutputStage
) -> QTensor | Array:
    *inputs, output = labels
    (a, left), (b, right) = map(_diagonal, operands, inputs)
    sizes: dict[str, int] = {}
    for label, size in (*zip(left, a.shape, strict=True), *zip(right, b.shape, strict=True)):
        if sizes.setdefault(label, size) == 1:
            sizes[label] = size
        elif size not in (1, sizes[label]):
            raise ValueError(
                f"subscripts={subscripts!r} pairs axes of different lengths in "
                f"{operands[0].shape} and {operands[1].shape}"
            )
    # In the weight's order, so that its codes need not move.
    inner = [label for label in dict.fromkeys(right + left) if label not in output]
    (a, left), (b, right) = (_spanning(q, own, inner, sizes) for q, own in ((a, left), (b, right)))
    batch = [label for label in output if label in left and label in right]
    numbers = [[list(map(own.index, labels)) for own in (left, right)] for labels in (inner, batch)]
    natural = batch + [label for label in left + right if label not in batch + inner]
    return multiply(a, b, numbers, stage, list(map(natural.index, output)))


def _parse(subscripts: str, *ranks: int) -> list[Labels]:
    """The labels of both operands and the result. The axes under "..." count from the end."""
    found = re.fullmatch(f"{_TERM},{_TERM}(?:->{_TERM})?", str(subscripts).replace(" ", ""))
    if found is None:
        raise ValueError(f"subscripts={subscripts!r} is not of the form 'ij,jk->ik'")
    *terms, result = found.groups()
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    if any(count < 0 or (count and "..." not in t) for t, count in zip(terms, hidden, strict=True)):
        raise ValueError(f"subscripts={subscripts!r} does not fit operands of ranks {ranks}")
    if result is None:
        counts = Counter("".join(terms).replace("...", ""))
        result = "..." + "".join(sorted(label for label in counts if counts[label] == 1))
    left, right, output = map(_labels, (*terms, result), (*hidden, max(hidden)))
    if len(set(output)) < len(output) or not set(output) <= {*left, *right}:
        raise ValueError(f"subscripts={subscripts!r} has a repeated or unknown label in its result")
    return [left, right, output]


def _labels(term: str, hidden: int) -> Labels:
    before, dots, after = term.partition("...")
    return [*before, *(map(str, range(-hidden, 0)) if dots else ()), *after]


def _diagonal(q: Any, labels: Labels) -> tuple[Any, Labels]:
    """Where a label repeats, keep the values whose indices are equal."""
    for label in dict.fromkeys(labels):
        axes = [axis for axis, own in enumerate(labels) if own == label]
        if len(axes) > 1:
            if len({q.shape[axis] for axis in axes}) > 1:
                raise ValueError(f"subscripts repeat {label!r} on unequal axes of shape {q.shape}")
            rest = [axis for axis in range(q.ndim) if axis not in axes]
            q = q.transpose(axes + rest)[(jnp.arange(q.shape[axes[0]]),) * len(axes)]
            labels = [label, *(labels[axis] for axis in rest)]
    return q, labels


def _spanning(q: Any, own: Labels, inner: Labels, sizes: dict[str, int]) -> tuple[Any, Labels]:
    """`q` with every contracted label, and with its axes of length 1 broadcast."""
    labels = [label for label in inner if label not in own] + own
    shape = tuple(sizes[label] for label in labels)
    if shape == q.shape:
        return q, labels
    spanned = broadcast_to(q, shape) if isinstance(q, QTensor) else jnp.broadcast_to(q, shape)
    return spanned, labels

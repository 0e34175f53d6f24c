"""Variations of the example inputs, which show what depends on their sizes and values."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jqnn.graph.dims import Dim, resolve
from jqnn.graph.signature import solve
from jqnn.interop.torch_in.tensors import pytorch

_BATCHES = (1, 2, 3, 5)
_ATTEMPTS, _REACH = 200, 8


def other_shapes(
    symbolic: Sequence[Any], shapes: Sequence[tuple[int, ...]], constraints: Sequence[str]
) -> list[list[tuple[int, ...]]]:
    """A few shapes for each input. They are small, since PyTorch really runs at them."""
    example = solve(symbolic, shapes)
    if [resolve(shape, example) for shape in symbolic] != list(shapes):
        raise ValueError(f"the examples have other shapes: {', '.join(map(str, shapes))}")
    leading = {dim.text for shape in symbolic for dim in shape[:1] if isinstance(dim, Dim)}
    is_batch_only = len(example) == 1 and example.keys() <= leading
    candidates = [dict.fromkeys(example, size) for size in _BATCHES] if is_batch_only else []
    # Uneven steps, so that no size is a linear function of another by chance. Larger sizes come
    # first, since a smaller one may not hold a window.
    steps = np.random.default_rng(0).integers(0, _REACH, (_ATTEMPTS, len(example)))
    steps[_ATTEMPTS // 10 :] *= -1
    for row in steps.tolist():
        moved = zip(example.items(), row, strict=True)
        candidates.append({name: max(1, size + step) for (name, size), step in moved})
    found = [example]
    for sizes in candidates:
        if sizes not in found and all(Dim(bound).evaluate(sizes) for bound in constraints):
            found.append(sizes)
    return [[resolve(shape, sizes) for shape in symbolic] for sizes in found[1 : 3 + len(example)]]


def resized(t: Any, shape: tuple[int, ...], alters_values: bool = False) -> Any:
    """A copy that repeats the example's values, and lies in memory as the example does."""
    torch = pytorch()
    if t.is_quantized and t.qscheme() != torch.per_tensor_affine and tuple(t.shape) == shape:
        return t.clone()
    order = sorted(range(t.ndim), key=lambda axis: -t.stride(axis))
    data = (t.int_repr() if t.is_quantized else t.clone()).permute(order)
    for place, axis in enumerate(order):
        data = data.index_select(place, torch.arange(shape[axis]) % t.shape[axis])
    if alters_values:  # integers only change places, since they may be indices
        data = data.roll(1) / 2 if data.is_floating_point() else data.roll(1)
    if t.is_quantized:
        data = torch._make_per_tensor_quantized_tensor(data, t.q_scale(), t.q_zero_point())
    return data.permute(np.argsort(order).tolist())

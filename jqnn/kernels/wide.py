"""Exact products where an operand has 16 bits, from int8 products of the operands' bytes.

A sum can pass int32, so it is held as digits in base 256, the lowest first.
"""

import functools
import itertools

import jax.numpy as jnp
from jax import Array, lax

from jqnn.kernels.lanes import materialized
from jqnn.kernels.matmul import in_rows, int8_dot
from jqnn.kernels.reductions import added, centring_shift, total
from jqnn.kernels.windows import is_at_most
from jqnn.numerics.exact import as_float

_LONGEST = 4096  # so many products of two digits, each with its offset, stay within int32
_DIGITS = 5

Digit = tuple[Array, Array]  # int8 `(rows, depth)`, and the offset `(rows, 1)` of each row


def wide_products(x: Array, codes: Array, zero: Array, scale: Array, block: int | None) -> Array:
    """`x @ ((codes - zero) * scale).T` in float32, with one exact sum for each block.

    `x` is `(rows, depth)`: int16 steps of 8-bit codes, or int32 steps of 16-bit ones. `codes` is
    `(out, depth)`, and its parameters are `(out, blocks)`.
    """
    depth = x.shape[1]
    count, size = (1, depth) if block is None else (-(-depth // block), block)

    def in_blocks(matrix: Array) -> Array:
        padded = jnp.pad(matrix, ((0, 0), (0, count * size - depth)))
        return padded.reshape(matrix.shape[0], count, size).swapaxes(0, 1)

    def add_block(y: Array, own: tuple[Array, ...]) -> tuple[Array, None]:
        x, codes, zero, scale = own
        zero = zero[:, None].astype(jnp.int32)
        if is_at_most(x.shape[0], 1) and size <= 2 * _LONGEST:
            sums = _of_one_row(x, codes, zero)
        else:
            sums = _exact_sums(_of_steps(x), _of_codes(codes, zero))
        return y + sums * as_float(scale)[None], None

    start = jnp.zeros((x.shape[0], len(codes)), jnp.float32)
    if count == 1:  # a loop would copy the weight
        return add_block(start, (x, codes, zero[:, 0], scale[:, 0]))[0]
    return lax.scan(add_block, start, (in_blocks(x), in_blocks(codes), zero.T, scale.T))[0]


def _of_steps(steps: Array) -> list[Digit]:
    """A row's steps span no more values than its codes, so moving it brings them into that type."""
    half, steps = 2 ** (4 * steps.dtype.itemsize - 1), steps.astype(jnp.int32)
    offset = centring_shift(steps, half)
    return _digits(steps - offset, offset, is_wide=half > 128)


def _of_codes(codes: Array, zero: Array) -> list[Digit]:
    middle = (jnp.iinfo(codes.dtype).min + jnp.iinfo(codes.dtype).max + 1) // 2
    signed = codes if codes.dtype == jnp.int8 else codes.astype(jnp.int32) - middle
    return _digits(signed, middle - zero, codes.dtype.itemsize > 1)


def _digits(signed: Array, offset: Array, is_wide: bool) -> list[Digit]:
    if not is_wide:
        return [(signed.astype(jnp.int8), offset)]
    low, high, offset = (signed & 255) - 128, signed >> 8, offset + 128
    return [(low.astype(jnp.int8), offset & 255), (high.astype(jnp.int8), offset >> 8)]


def _exact_sums(x: list[Digit], w: list[Digit]) -> Array:
    length = w[0][0].shape[1]
    count = _DIGITS if length > _LONGEST else len(x) + len(w) - 1
    digits = [jnp.zeros((x[0][0].shape[0], len(w[0][0])), jnp.int32)] * count
    for start in range(0, length, _LONGEST):
        digits = _carried(digits) if start else digits
        lefts = [a[:, start : start + _LONGEST] for a, _ in x]
        rows, depth = lefts[0].shape
        a_sums = total([a.astype(jnp.int32) for a in lefts])
        # One pass over the weight serves every digit, and a row of ones gives its own sums.
        left = in_rows(jnp.concatenate([*lefts, jnp.ones((1, depth), jnp.int8)]))
        for j, (b, b_offset) in enumerate(w):
            sums = int8_dot(left, in_rows(b[:, start : start + _LONGEST]), (((1,), (1,)), ((), ())))
            for i, (_, a_offset) in enumerate(x):
                own = lax.slice_in_dim(sums, i * rows, (i + 1) * rows)
                steps = a_sums[i][:, None] + depth * a_offset
                digits[i + j] += own + steps * b_offset.T + a_offset * sums[-1:]
    return from_digits(digits)


def _of_one_row(x: Array, codes: Array, zero: Array) -> Array:
    """The same in one loop over the weight, which XLA's kernel would pack first."""

    def split(steps: Array) -> list[Array]:
        parts = [steps] if steps.dtype == jnp.int16 else [steps & 255, steps >> 8]
        return [part.astype(jnp.int16) for part in parts]

    dtype = jnp.int16 if codes.dtype.itemsize == 1 else jnp.int32
    lefts = materialized(split(x))
    rights = split(codes.astype(dtype) - materialized(zero.astype(dtype)))
    terms: list[list[Array]] = [[] for _ in range(len(lefts) + len(rights) - 1)]
    for (i, a), (j, b) in itertools.product(enumerate(lefts), enumerate(rights)):
        terms[i + j].append(a.astype(jnp.int32) * b.astype(jnp.int32))
    return from_digits(total(list(map(added, terms))))[None]


def _carried(digits: list[Array]) -> list[Array]:
    for place in range(len(digits) - 1):
        digits[place + 1] += digits[place] >> 8
        digits[place] &= 255
    return digits


def from_digits(digits: list[Array]) -> Array:
    """In float32. Carrying first keeps large digits that cancel from losing the small ones."""
    highest_first = map(as_float, _carried(digits)[::-1])
    return functools.reduce(lambda high, low: high * 256 + low, highest_first)

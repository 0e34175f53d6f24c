"""Slow, obvious NumPy versions of the ops, and random inputs for them."""

import itertools

import numpy as np

import jqnn


def random_codes(rng, shape, dtype=np.int8):
    info = np.iinfo(dtype)
    return rng.integers(info.min, info.max + 1, shape).astype(dtype)


def random_qtensor(rng, shape, dtype=np.int8, axis=None, scale=0.05):
    size = () if axis is None else (shape[axis],)
    scales = scale * rng.uniform(0.5, 1.5, size)
    qparams = jqnn.QParams(scales, random_codes(rng, size, dtype), dtype, axis=axis)
    return jqnn.QTensor(random_codes(rng, shape, dtype), qparams)


def along(q, leaf):
    axis, block, leaf = q.qparams.axis, q.qparams.block_size, np.asarray(leaf)
    if block is not None:
        return leaf.take(np.arange(q.shape[axis]) // block, axis, mode="clip")
    shape = [1] * q.ndim
    if axis is not None:
        shape[axis] = leaf.size
    return leaf.reshape(shape)


def steps(q):
    return np.asarray(q.values, np.int64) - along(q, q.qparams.zero_point)


def reals(q):
    return steps(q) * along(q, q.qparams.scale).astype(np.float64)


def rounded(x, qparams):
    """Codes for exact real values. A runtime may differ from these by one step at a tie."""
    info = np.iinfo(qparams.dtype)
    codes = np.round(x / float(qparams.scale)) + int(qparams.zero_point)
    return np.clip(codes, info.min, info.max).astype(np.int64)


def assert_rounds(q, x):
    """Each code of `q` is the nearest to `x`, but for float32's error beside a tie."""
    assert q.shape == x.shape
    slack = 1e-3 * float(q.qparams.scale)
    codes = np.asarray(q.values)
    assert np.all(rounded(x - slack, q.qparams) <= codes)
    assert np.all(codes <= rounded(x + slack, q.qparams))


def windows(x, window, strides, dilation):
    """Each output position of `(batch, *space, channels)`, and the window that it sees."""
    spans = [(size - 1) * gap + 1 for size, gap in zip(window, dilation, strict=True)]
    sizes = zip(x.shape[1:-1], spans, strides, strict=True)
    counts = [max(0, (size - span) // stride + 1) for size, span, stride in sizes]

    def each():
        for position in itertools.product(*map(range, counts)):
            ranges = zip(position, strides, spans, dilation, strict=True)
            index = [slice(i * step, i * step + span, gap) for i, step, span, gap in ranges]
            yield position, x[:, *index]

    return counts, each()


def conv(x, w, strides=None, padding=None, dilation=None, groups=1):
    ones = (1,) * (x.ndim - 2)
    x = np.pad(x, [(0, 0), *(padding or [(0, 0)] * len(ones)), (0, 0)])
    counts, seen = windows(x, w.shape[:-2], strides or ones, dilation or ones)
    y = np.zeros((len(x), *counts, w.shape[-1]), np.result_type(x, w))
    depth, width = w.shape[-2], w.shape[-1] // groups
    for position, patch in seen:
        for feature in range(w.shape[-1]):
            first = feature // width * depth
            products = patch[..., first : first + depth] * w[..., feature]
            y[:, *position, feature] = products.sum(tuple(range(1, x.ndim)))
    return y


def pool(x, reduce, window, strides, padding):
    """Pads with NaN, so that `reduce` decides what padding means."""
    x = np.pad(x.astype(np.float64), [(0, 0), *padding, (0, 0)], constant_values=np.nan)
    counts, seen = windows(x, window, strides, (1,) * len(window))
    y = np.zeros((len(x), *counts, x.shape[-1]))
    for position, patch in seen:
        y[:, *position] = reduce(patch, tuple(range(1, x.ndim - 1)))
    return y

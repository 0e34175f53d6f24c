"""Each case as one call of PyTorch's quantized ops."""

import warnings

import numpy as np
import torch
import torch.ao.nn.quantized.functional as quantized
from torch.nn import functional

from tests.oracles.cases import Q

_TYPES = {"uint8": torch.quint8, "int8": torch.qint8}
_OPS = torch.ops.quantized


def run(case):
    torch.set_num_threads(1)  # each thread's share would end in a scalar tail of its own
    torch.backends.quantized.engine = _engine(case)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # these tensors are deprecated
        y = globals()[f"_{case.op}"](*case.inputs, case.out, **case.options)
        return y.int_repr().contiguous().numpy()


def _engine(case):
    """Without VNNI, "x86" never calls oneDNN. Asking for that by name stands in."""
    engine = case.numerics.removeprefix("torch-")
    has_vnni = torch.cpu.get_capabilities().get("avx512_vnni")
    return "onednn" if (engine, case.op) == ("x86", "conv") and not has_vnni else engine


def _tensor(q):
    codes = torch.from_numpy(np.array(q.codes, order="C"))
    if q.p.axis is None:
        return torch._make_per_tensor_quantized_tensor(codes, *_pair(q.p))
    return torch._make_per_channel_quantized_tensor(codes, *_vectors(q.p), q.p.axis % codes.ndim)


def _pair(p):
    return float(p.scale), int(p.zero_point)


def _vectors(p):
    return torch.tensor(p.scale, dtype=torch.float64), torch.tensor(p.zero_point, dtype=torch.int64)


def _first(q):
    """Channels first in shape, and last in memory."""
    return _tensor(q).movedim(-1, 1)


def _weight(w, order):
    axis = None if w.p.axis is None else order.index(w.codes.ndim - 1)
    return _tensor(Q(w.codes.transpose(order), w.p._replace(axis=axis)))


def _bias(bias):
    return None if bias is None else torch.tensor(bias)


def _quantize(x, out):
    dtype, x = _TYPES[out.zero_point.dtype.name], torch.tensor(x)
    if out.axis is None:
        return torch.quantize_per_tensor(x, *_pair(out), dtype)
    return torch.quantize_per_channel(x, *_vectors(out), out.axis, dtype)


def _requantize(q, out):
    return _quantize(_tensor(q).dequantize().numpy(), out)


def _linear(x, w, bias, out, activation=None):
    packed = _OPS.linear_prepack(_weight(w, [1, 0]), _bias(bias))
    return (_OPS.linear_relu if activation else _OPS.linear)(_tensor(x), packed, *_pair(out))


def _conv(x, w, bias, out, strides=1, padding=0, groups=1, activation=None):
    rank = x.codes.ndim - 2
    kernel, name = _weight(w, [rank + 1, rank, *range(rank)]), f"conv{rank}d"
    geometry = ([strides] * rank, [padding] * rank, [1] * rank, groups)
    packed = getattr(_OPS, f"{name}_prepack")(kernel, _bias(bias), *geometry)
    op = getattr(_OPS, f"{name}_relu" if activation else name)
    return op(_first(x), packed, *_pair(out)).movedim(1, -1)


def _conv_transpose(x, w, bias, out, strides):
    kernel = _weight(w._replace(codes=w.codes[::-1, ::-1]), [2, 3, 0, 1])
    geometry = ([strides] * 2, [0] * 2, [0] * 2, [1] * 2, 1)
    packed = _OPS.conv_transpose2d_prepack(kernel, _bias(bias), *geometry)
    return _OPS.conv_transpose2d(_first(x), packed, *_pair(out)).movedim(1, -1)


def _add(a, b, out, activation=None):
    return (_OPS.add_relu if activation else _OPS.add)(_tensor(a), _tensor(b), *_pair(out))


def _multiply(a, b, out):
    return _OPS.mul(_tensor(a), _tensor(b), *_pair(out))


def _concatenate(parts, out, axis):
    return _OPS.cat(list(map(_tensor, parts)), axis, *_pair(out))


def _relu(q, out):
    """PyTorch's own keeps the parameters of its input."""
    return _quantize(torch.relu(_tensor(q)).dequantize().numpy(), out)


def _leaky_relu(q, out, negative_slope):
    return _OPS.leaky_relu(_tensor(q), negative_slope, False, *_pair(out))


def _elu(q, out):
    return quantized.elu(_tensor(q), *_pair(out))


def _hardswish(q, out):
    return _OPS.hardswish(_tensor(q), *_pair(out))


def _fixed(y, out):
    assert (np.float32(y.q_scale()), y.q_zero_point()) == out[:2], "this op sets its parameters"
    return y


def _sigmoid(q, out):
    return _fixed(torch.sigmoid(_tensor(q)), out)


def _tanh(q, out):
    return _fixed(torch.tanh(_tensor(q)), out)


def _gelu(q, out):
    return _fixed(functional.gelu(_tensor(q)), out)


def _softmax(q, out):
    return _OPS.softmax(_tensor(q), -1, *_pair(out))


def _layer_norm(q, scale, bias, out, epsilon):
    arguments = (q.codes.shape[-1:], torch.tensor(scale), torch.tensor(bias), epsilon)
    return _OPS.layer_norm(_tensor(q), *arguments, *_pair(out))


def _avg_pool(q, out, window, strides, padding, count_include_pad):
    pool = getattr(functional, f"avg_pool{q.codes.ndim - 2}d")
    return _fixed(pool(_first(q), window, strides, padding, False, count_include_pad), out).movedim(
        1, -1
    )


def _adaptive_avg_pool(q, out, size):
    pool = getattr(functional, f"adaptive_avg_pool{q.codes.ndim - 2}d")
    return _fixed(pool(_first(q), size), out).movedim(1, -1)


def _global_avg_pool(q, out, keepdims):
    return _adaptive_avg_pool(q, out, 1)


def _mean(q, out, axis, keepdims):
    return _fixed(_first(q).mean([a + 1 for a in axis], keepdims), out).movedim(1, -1)


def _resize(q, out, size, method):
    y = functional.interpolate(_first(q), size, mode="bilinear")
    return _fixed(y, out).movedim(1, -1)

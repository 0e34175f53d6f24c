"""Tensors from and to PyTorch."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jqnn._util import extra
from jqnn.core import checks
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor, require_qtensor

if TYPE_CHECKING:
    import torch

_CODE_TYPES = {"quint8": "uint8", "qint8": "int8", "qint32": "int32"}


def pytorch() -> Any:
    return extra("torch", "torch")


def type_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def tensor_from_torch(tensor: "torch.Tensor") -> QTensor:
    """Copy a quantized PyTorch tensor to a `QTensor`.

    Args:
        tensor: A quint8, qint8 or qint32 tensor, quantized per tensor or per channel.

    Returns:
        A `QTensor` with the same codes. Its scales are float32, as in PyTorch's kernels.
    """
    if not isinstance(tensor, pytorch().Tensor) or not tensor.is_quantized:
        raise TypeError(f"tensor must be a quantized torch.Tensor, got {_brief(tensor)}")
    qparams = qparams_of(tensor)
    return QTensor(tensor.int_repr().cpu().numpy(), qparams)


def tensor_to_torch(q: QTensor) -> "torch.Tensor":
    """Copy a `QTensor` to a quantized PyTorch tensor.

    Args:
        q: A tensor of uint8, int8 or int32 codes, quantized per tensor or per axis.

    Returns:
        A quint8, qint8 or qint32 tensor with the same codes. PyTorch has no `bits` or `narrow`, so
        its ops may use the whole range of the type.
    """
    torch, qparams = pytorch(), require_qtensor("q", q).qparams
    if checks.is_traced(q):
        raise TypeError("q is traced: call tensor_to_torch outside jit, vmap and grad")
    if q.dtype.name not in _CODE_TYPES.values():
        raise ValueError(f"q has {q.dtype} codes, but PyTorch has only uint8, int8 and int32")
    if qparams.block_size is not None or qparams.stack_shape:
        kind = "a stack of parameters" if qparams.stack_shape else "parameters per block"
        raise ValueError(f"q has {kind}, but PyTorch quantizes only per tensor or per channel")
    codes = torch.from_numpy(np.array(q.values, order="C"))
    scale = np.asarray(qparams.scale).astype(np.float64)
    zero_point = np.round(np.asarray(qparams.zero_point)).astype(np.int64)
    if qparams.axis is None:
        return torch._make_per_tensor_quantized_tensor(codes, float(scale), int(zero_point))
    axis = qparams.axis % q.ndim
    vectors = (torch.tensor(np.resize(x, q.shape[axis])) for x in (scale, zero_point))
    return torch._make_per_channel_quantized_tensor(codes, *vectors, axis)


def qparams_of(t: Any) -> QParams:
    torch, name = pytorch(), type_name(t.dtype)
    if name not in _CODE_TYPES:
        raise ValueError(
            f"tensor has the type {name}, but jqnn reads only {', '.join(_CODE_TYPES)}"
        )
    if t.qscheme() == torch.per_tensor_affine:
        return QParams(t.q_scale(), t.q_zero_point(), _CODE_TYPES[name])
    scale, zero_point = (
        x.cpu().numpy() for x in (t.q_per_channel_scales(), t.q_per_channel_zero_points())
    )
    if t.qscheme() != torch.per_channel_affine:
        raise ValueError(
            f"tensor has the scheme {type_name(t.qscheme())}, whose zero points are fractions, "
            "but a QTensor's are codes: use tensor.dequantize()"
        )
    return QParams(scale, zero_point, _CODE_TYPES[name], axis=t.q_per_channel_axis())


def from_any(t: Any) -> Any:
    """A `QTensor`, or a NumPy array of a type that JAX has."""
    if t.is_quantized:
        return tensor_from_torch(t)
    dtype = jax.dtypes.canonicalize_dtype(jnp.dtype(type_name(t.dtype)))
    array = (t.float() if dtype == jnp.bfloat16 else t).numpy(force=True)
    if checks.is_integer(array):
        checks.require_all("a tensor", array, array == array.astype(dtype), f"within {dtype}")
    return array.astype(dtype)


def _brief(t: Any) -> str:
    return f"a tensor of {type_name(t.dtype)}" if hasattr(t, "is_quantized") else checks.brief(t)

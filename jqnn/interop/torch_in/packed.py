"""The weights that PyTorch's engines keep packed, and which engine packed them."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from jqnn._util import first_line
from jqnn.interop.torch_in.steps import mapped
from jqnn.interop.torch_in.tensors import from_any, pytorch

_LINEAR, _EMBEDDING = "LinearPackedParamsBase", "EmbeddingPackedParamsBase"
_CONVS = {"Conv2dPackedParamsBase": 2, "Conv3dPackedParamsBase": 3}


@dataclasses.dataclass(frozen=True, eq=False)
class PackedWeights:
    """A layer in PyTorch's layout. A 1-D convolution is packed as a 2-D one of height 1."""

    weight: Any
    bias: np.ndarray | None
    geometry: tuple[Any, ...] = ()  # stride, padding, dilation, transposed, output_padding, groups


@dataclasses.dataclass(frozen=True, eq=False)
class PackedEmbedding:
    """An embedding whose values are fma(code, scale, offset), with a pair for each row."""

    codes: np.ndarray
    scales: np.ndarray
    offsets: np.ndarray


@contextlib.contextmanager
def under(engine: str) -> Iterator[None]:
    """Packing, and operators without weights, follow the engine that is set at the time."""
    settings = pytorch().backends.quantized
    before, settings.engine = settings.engine, engine
    try:
        yield
    finally:
        settings.engine = before


def packed_layers(module: Any) -> Iterator[tuple[str, Any]]:
    """The packed weights of each convolution and linear layer, with its path."""
    for path, child in module.named_modules():
        for value in vars(child).values():
            if isinstance(value, pytorch().ScriptObject) and _kind(value) in (_LINEAR, *_CONVS):
                yield path.removesuffix("_packed_params").removesuffix("."), value


def is_linear(packed: Any) -> bool:
    return _kind(packed) == _LINEAR


def is_transposed(packed: Any) -> bool:
    return not is_linear(packed) and packed.transpose()


def engine_of(packed: Any) -> str:
    """Which of "fbgemm", "qnnpack" and "onednn" will run the layer. "x86" packs for either end.

    Python sees one class for all three. But each refuses int32 input in words of its own, before
    it computes or caches anything.
    """
    torch, rank = pytorch(), _CONVS.get(_kind(packed), 0)
    name = f"conv{'_transpose' * is_transposed(packed)}{rank}d" if rank else "linear"
    inputs = torch.quantize_per_tensor(torch.zeros((1,) * (rank + 2)), 1.0, 0, torch.qint32)
    message = ""
    try:
        getattr(torch.ops.quantized, name)(inputs, packed, 1.0, 0)
    except RuntimeError as error:
        message = first_line(error).lower()
    return next((engine for engine in ("qnnpack", "onednn") if engine in message), "fbgemm")


def unpack(packed: Any) -> PackedWeights | PackedEmbedding:
    if _kind(packed) == _EMBEDDING:
        return _table(packed)
    if _CONVS.get(_kind(packed)) == 3 and engine_of(packed) == "qnnpack":
        raise ValueError(
            "PyTorch cannot read back 3-D weights that it packed for qnnpack. Convert the module "
            "under the fbgemm engine, and pass numerics='torch-qnnpack'"
        )
    weight, bias = mapped(from_any, packed.unpack())
    if is_linear(packed):
        return PackedWeights(weight, bias)
    if _is_lost(packed, weight.shape):
        raise ValueError(
            f"PyTorch cannot read back transposed weights of shape {weight.shape} that it packed "
            f"for {engine_of(packed)}. Convert the module under the qnnpack engine"
        )
    settings = ("stride", "padding", "dilation", "transpose", "output_padding", "groups")
    return PackedWeights(weight, bias, tuple(getattr(packed, name)() for name in settings))


def _is_lost(packed: Any, shape: tuple[int, ...]) -> bool:
    """Whether it has fbgemm's direct kernel, which unpacks memory that it never filled.

    Running it cannot show that, since that memory sometimes holds the right codes by chance.
    """
    if not packed.transpose() or len(shape) != 4 or engine_of(packed) != "fbgemm":
        return False
    inputs, outputs, height, width = shape
    is_plain = packed.groups() == 1 and not any(packed.padding()) and max(packed.dilation()) == 1
    is_small = height == 2 and width <= 6 and max(packed.stride()) <= 2
    return is_plain and is_small and inputs % 8 == outputs % 8 == 0


def _table(packed: Any) -> PackedEmbedding:
    torch = pytorch()
    t = torch.ops.quantized.embedding_bag_unpack(packed)
    codes, scales = t.int_repr().numpy(), t.q_per_channel_scales().numpy()
    # Unpacking divides each offset by its scale, which loses the last bit. The values tell it.
    near = -t.q_per_channel_zero_points().numpy() * scales
    values = torch.ops.quantized.embedding_byte(packed, torch.arange(len(codes))).numpy()
    offsets, products = near.copy(), codes * scales[:, None].astype(np.float64)
    for guess in (np.nextafter(near, -np.inf), np.nextafter(near, np.inf), near):
        fits = ((products + guess[:, None]).astype(np.float32) == values).all(axis=1)
        offsets[fits] = guess[fits]
    return PackedEmbedding(codes, scales, offsets)


def _kind(packed: Any) -> str:
    return packed._type().name()

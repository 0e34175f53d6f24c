"""Checkpoints of compressed-tensors, as llm-compressor writes them for vLLM and transformers."""

import re
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np

from jqnn.core import checks
from jqnn.core.formats import FLOAT8
from jqnn.core.packed import PackedQTensor
from jqnn.zoo.reading.config import Config, Size
from jqnn.zoo.reading.quantized.layers import (
    SCALES,
    LayerTensors,
    QuantMethod,
    by_row,
    fields,
    in_groups,
    integer_type,
    real_scales,
)
from jqnn.zoo.reading.weights import LazyTensor
from jqnn.zoo.rounding import InputRounding, Scheme

_FORMATS = (
    *(f"{kind}-quantized" for kind in ("pack", "int", "float", "naive")),
    *(f"{kind}-quantized" for kind in ("nvfp4-pack", "mxfp4-pack", "mxfp8")),
    "mixed-precision",
)
_GROUPED = ("group", "tensor_group")
_INTEGERS = ("int8", "uint8", "int16", "int32", "int64")
_TABLES = re.compile(r"(embed_tokens|_embeddings|wte|wpe)$")


class _Arguments(NamedTuple):
    """How one operand is quantized."""

    is_float: bool
    bits: int
    symmetric: bool
    strategy: str
    block: Any  # the rows and columns that share a scale, unless whole rows do
    is_dynamic: bool
    is_mx: bool

    @classmethod
    def of(cls, config: Config, *strategies: str) -> "_Arguments":
        is_float = config.choice("type", ("int", "float"), "int") == "float"
        widths = Literal[4, 8] if is_float else Annotated[int, msgspec.Meta(ge=2, le=8)]
        size = config.get("group_size", int, None)
        implied = "tensor" if size is None else "group" if size > 0 else "channel"
        strategy, block = config.choice("strategy", strategies, implied), None
        if strategy in _GROUPED:
            block = (1, config.get("group_size", Size))
        elif strategy == "block":
            if isinstance(text := config.values.get("block_structure"), str):  # as "128x128"
                sizes = [int(each) if each.isdecimal() else each for each in text.split("x")]
                config = Config(config.where, {**config.values, "block_structure": sizes})
            block = config.get("block_structure", tuple[Size, Size])
        config.require(sub_block_structure=None, **{"symmetric": True} if is_float else {})
        is_mx = is_float and config.get("scale_dtype", str, "").endswith("uint8")
        bits, symmetric = config.get("num_bits", widths, 8), config.get("symmetric", bool, True)
        is_dynamic = config.get("dynamic", bool | Literal["local"], False)
        return cls(is_float, bits, symmetric, strategy, block, bool(is_dynamic), is_mx)


class _Group(NamedTuple):
    weights: _Arguments
    inputs: _Arguments | None


class CompressedTensors(QuantMethod):
    identifying_parts = ("weight_scale", "weight_packed")

    def __init__(self, config: Config) -> None:
        config.section("sparsity_config").choice("format", ("dense",), "dense")
        _require_folded(config.section("transform_config"))
        unapplied = ["kv_cache_scheme"] if config.values.get("kv_cache_scheme") else []
        self._groups: dict[str, _Group] = {}
        groups = config.section("config_groups")
        for name in groups.values:
            group = groups.section(name)
            unapplied += ["output_activations"] * bool(group.values.get("output_activations"))
            weights, inputs = group.section("weights"), group.section("input_activations")
            if not weights.values:
                unapplied += [f"the input_activations of {name}"] * bool(inputs.values)
                continue
            (group if group.values.get("format") else config).choice("format", _FORMATS)
            found = _Group(
                _Arguments.of(weights, "tensor", "channel", "block", *_GROUPED),
                _Arguments.of(inputs, "tensor", "token", *_GROUPED) if inputs.values else None,
            )
            if found.inputs and not found.inputs.is_dynamic:
                inputs.require(strategy="tensor", group_size=None)
            for target in group.get("targets", list[str]):
                try:
                    re.compile(target[3:] if target.startswith("re:") else "")
                except (re.error, OverflowError, RecursionError) as error:
                    group.refuse("targets", f"which is not valid: {error}")
                self._groups[target] = found
        self.unapplied = tuple(dict.fromkeys(unapplied))

    def entry(self, layer: LayerTensors) -> LazyTensor:
        weights, inputs = self._group(layer.name)
        rounding = None if inputs is None else _rounding(layer, inputs)
        return LazyTensor((_floats if weights.is_float else _integers)(layer, weights), rounding)

    def _group(self, name: str) -> _Group:
        """A layer's own name comes first, then a pattern, and then its class."""
        patterns = sorted(x for x in self._groups if x.startswith("re:") and re.match(x[3:], name))
        kind = "Embedding" if _TABLES.search(name) else "Linear"
        for target in (name, *patterns, kind, "Conv1D"):
            if target in self._groups:
                return self._groups[target]
        raise ValueError("it is quantized, but is among the targets of no group of config_groups")


def _require_folded(transforms: Config) -> None:
    """Rotations of weights are in the codes. Any other would have to run with the model."""
    groups = transforms.section("config_groups")
    for group in map(groups.section, groups.values):
        steps = group.get("apply", list[dict[str, Any]], [])
        if any(step.get("location") not in ("weight_input", "weight_output") for step in steps):
            group.refuse("apply", "but the zoo's models transform no activations")


def _integers(layer: LayerTensors, own: _Arguments) -> Any:
    is_packed, half = "weight_packed" in layer, np.uint8(2 ** (own.bits - 1))
    if is_packed:
        stored = layer.take("weight_packed", "int32", rank=2)
        shape = tuple(layer.take("weight_shape", *_INTEGERS, rank=1).whole().tolist())
        if len(shape) != 2 or shape[0] != stored.shape[0] or shape[1] < 1:
            raise ValueError(f"its weight_shape {shape} does not fit {checks.brief(stored)}")
    else:
        shape = (stored := layer.take("weight", "int8", rank=2)).shape
    scales, size = layer.take("weight_scale", *SCALES), own.block[1] if own.block else shape[1]
    take = layer.optional if own.symmetric else layer.take
    zeros = take("weight_zero_point", *_INTEGERS)
    groups = layer.optional("weight_g_idx", *_INTEGERS, rank=1)

    def signed(words: np.ndarray, count: int) -> np.ndarray:
        return (fields(words, own.bits, count) - half).view(np.int8)

    def read() -> PackedQTensor:
        codes = signed(stored.whole(), shape[1]) if is_packed else stored.whole()
        fits = (codes >= -int(half)) & (codes < int(half))
        checks.require_all("its weight", codes, fits, f"codes of {own.bits} bits")
        (codes, order), zero = in_groups(codes, groups, size), None
        if zeros is not None:
            zero = zeros.whole()
            if zero.dtype == np.int32 and zero.ndim == 2 and is_packed:
                zero = signed(zero.T, shape[0]).T
            checks.require_all("its zero point", zero, zero == zero.astype(np.int8), "within int8")
            zero = by_row(zero.astype(np.int8), shape, own.block) if zero.any() else None
        parts = {"scale": by_row(scales.whole(), shape, own.block), "zero_point": zero}
        dtype = integer_type(own.bits, is_signed=True)
        return PackedQTensor.of(codes, dtype, own.bits, size, order=order, **parts)

    return read


def _floats(layer: LayerTensors, own: _Arguments) -> Any:
    if own.bits == 4:
        stored = layer.take("weight_packed", "uint8", rank=2)
    else:
        stored = layer.take("weight", *FLOAT8, rank=2)
    shape = (stored.shape[0], stored.shape[1] * 8 // own.bits)
    scales, unit = layer.take("weight_scale", *SCALES, "uint8"), None
    if own.strategy == "tensor_group":
        unit = np.float32([[1 / layer.scale("weight_global_scale")]])
    zeros = layer.optional("weight_zero_point", *SCALES, *_INTEGERS)
    layer.optional("weight_shape", *_INTEGERS)

    def read() -> PackedQTensor:
        if zeros is not None:
            checks.require_all("its zero point", zeros.whole(), zeros.whole() == 0, "0")
        codes, dtype = stored.whole(), stored.dtype.name
        if own.bits == 4:
            codes, dtype = fields(codes, 4, shape[1]), "float4_e2m1fn"
        scale = by_row(real_scales(scales.whole()), shape, own.block)
        size = own.block[1] if own.block else shape[1]
        return PackedQTensor.of(codes, dtype, own.bits, size, scale=scale, subscale=unit)

    return read


def _rounding(layer: LayerTensors, own: _Arguments) -> InputRounding:
    dtype = {4: "float4_e2m1fn", 8: "float8_e4m3fn"}[own.bits] if own.is_float else "int8"
    if not own.is_dynamic:
        has_zero = not own.symmetric or "input_zero_point" in layer
        zero = layer.number("input_zero_point", *_INTEGERS, *SCALES) if has_zero else 0.0
        if not abs(zero) <= 2 ** (own.bits - 1):
            raise ValueError(f"its input_zero_point {zero} is no code of {own.bits} bits")
        return InputRounding(Scheme(dtype, own.bits, "static"), layer.scale("input_scale"), zero)
    scale = 1.0
    if own.strategy == "tensor_group":
        dtype, scale = f"{dtype}*float8_e4m3fn", layer.scale("input_global_scale")
    elif own.is_mx:
        dtype = f"mxfp{own.bits}"
    over = own.block[1] if own.block else own.strategy
    return InputRounding(Scheme(dtype, own.bits, over, own.symmetric), scale)

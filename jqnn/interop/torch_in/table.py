"""The operators that `from_torch` supports, by the names that PyTorch's dispatcher gives them.

One that is missing here still imports if PyTorch defines it by others that are here, or if it
works only on constants.
"""

from collections.abc import Mapping
from types import MappingProxyType

from jqnn.interop.operators import Operator
from jqnn.interop.torch_in.operators import decomposed, floats, layers, quantized, shapes, spatial

_QUANTIZED = " (quantized)"

# They take floats and quantized tensors alike.
_EITHER = {**shapes.OPERATORS, **spatial.OPERATORS}

OPERATORS: Mapping[str, Operator] = MappingProxyType(
    {
        **layers.OPERATORS,
        **decomposed.OPERATORS,
        **quantized.OPERATORS,
        **{name + _QUANTIZED: row for name, row in quantized.OVERLOADS.items()},
        **_EITHER,
        **floats.OPERATORS,
    }
)

# Overloads whose arguments differ from their namesake's, and that PyTorch defines by others.
_SPELLED_OUT = (
    *("aten::max.other", "aten::min.other", "aten::where", "aten::split.sizes"),
    *("aten::var", "aten::var.dim", "aten::std", "aten::std.dim"),
)


def operator_key(name: str, has_quantized_input: bool) -> str:
    is_overload = has_quantized_input and name.startswith("aten::") and name not in _EITHER
    return name + _QUANTIZED if is_overload else name


def is_spelled_out(overload: str) -> bool:
    return overload in _SPELLED_OUT or overload.endswith(".vec")

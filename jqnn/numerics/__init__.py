"""Each runtime's rounding and rescaling, as one object per runtime."""

from types import MappingProxyType

from jqnn._util import lookup
from jqnn.numerics.base import Numerics
from jqnn.numerics.onnx import Onnx

RUNTIMES = MappingProxyType({runtime.name: runtime for runtime in (Onnx(),)})


def runtime(numerics: str) -> Numerics:
    """The arithmetic that a `numerics=` argument names."""
    return lookup("numerics", numerics, RUNTIMES)

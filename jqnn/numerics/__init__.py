"""Each runtime's rounding and rescaling, as one object per runtime.

The formulas are in docs/concepts/arithmetic.md.
"""

from types import MappingProxyType

from jqnn._util import lookup
from jqnn.numerics.base import Numerics
from jqnn.numerics.litert import LiteRT
from jqnn.numerics.onnx import Onnx, OnnxQdq
from jqnn.numerics.pytorch import X86, Fbgemm, Pt2e, Qnnpack

RUNTIMES = MappingProxyType(
    {r.name: r for r in (Onnx(), OnnxQdq(), X86(), Fbgemm(), Qnnpack(), Pt2e(), LiteRT())}
)


def runtime(numerics: str) -> Numerics:
    """The arithmetic that a `numerics=` argument names."""
    return lookup("numerics", numerics, RUNTIMES)

"""The activation and rounding that follow an integer op, and whether ONNX Runtime fuses them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jqnn.interop.onnx_out.codes import as_real, is_plain, quantized
from jqnn.interop.onnx_out.rules.elementwise import computed
from jqnn.interop.onnx_out.writer import OnnxWriter
from jqnn.interop.writing.clamps import UNBOUNDED, Bounds, clamp_bounds
from jqnn.interop.writing.tensors import Params, Tensor, Unsupported
from jqnn.interop.writing.writer import Rule

# What ONNX Runtime runs on integers, between DequantizeLinear and QuantizeLinear of 8-bit codes.
FUSED = (
    *("Add", "Mul", "Concat", "LeakyRelu", "Sigmoid", "Softmax"),
    *("AveragePool", "GlobalAveragePool"),
)
# The last two are for layers of int16 codes, which run in float.
_UNREAD = ("numerics", "wraps", "low_bias")
_STAGE_OPTIONS = ("activation", "dtype", "within_step")

_NAMED: Mapping[str, tuple[str, dict[str, Any]]] = {
    "leaky_relu": ("LeakyRelu", {"alpha": 0.01}),
    "elu": ("Elu", {}),
    "gelu": ("Gelu", {}),
    "gelu_tanh": ("Gelu", {"approximate": "tanh"}),
    "sigmoid": ("Sigmoid", {}),
    "tanh": ("Tanh", {}),
    "hardswish": ("HardSwish", {}),
}


@dataclasses.dataclass(frozen=True)
class OnnxStage:
    out: Params | None
    activation: Any = None  # the option, in which a subgraph is a function of tensors
    dtype: str = "float32"  # of the real values in the model
    within_step: bool = False  # a float bias stays exact wherever rounding it could cost a step

    @property
    def bounds(self) -> Bounds | None:
        """Those of the activation, if it does no more than clamp."""
        return clamp_bounds(self.activation)

    @property
    def is_direct(self) -> bool:
        """Whether a QuantizeLinear that a kernel can absorb comes straight after the op."""
        out = self.out
        return out is not None and is_plain(out) and out.is_constant and self.bounds is not None

    def of(self, w: OnnxWriter, y: Tensor) -> Tensor:
        """The op's result, from its exact one in float32."""
        if self.out is not None and self.bounds is not None:
            return quantized(w, y, self.out, self.bounds)
        y = self.activated(w, y)
        if self.out is not None:
            return quantized(w, w.fenced(y, "DequantizeLinear"), self.out)
        return y if callable(self.activation) else as_real(w, y, self.dtype)

    def noted(self, w: OnnxWriter, y: Tensor, *inputs: Tensor) -> Tensor:
        """`of`, for an op on `inputs` that is not a layer, with a note if it will run in float."""
        result = self.of(w, y)
        if self.out is None:
            w.float_reasons[""] = "its result is float"
        elif not all(is_plain(x.params) for x in (*inputs, result)):
            w.float_reasons[""] = "its codes are not 8 bits with one scale"
        elif not _is_fused(w, w.name(result)):
            w.float_reasons[""] = "ONNX Runtime has no integer kernel for it"
        return result

    def activated(self, w: OnnxWriter, y: Tensor) -> Tensor:
        if self.bounds is not None:
            return y if self.bounds == UNBOUNDED else w("clamp", y, bounds=self.bounds)
        match self.activation:
            case float(slope):
                return w("leaky_relu", y, slope=slope)
            case ("elu", alpha):
                return computed("Elu", w, y, y, alpha=float(alpha))
            case "silu":
                return w("mul", y, computed("Sigmoid", w, y, y) if self.out else w("logistic", y))
            case "sigmoid" if self.out is None:
                return w("logistic", y)
            case str(name) if name in _NAMED:
                return computed(_NAMED[name][0], w, y, y, **_NAMED[name][1])
            case body if callable(body):
                return body(as_real(w, y, self.dtype))[0]
        raise Unsupported(f"ONNX has no form of the activation {self.activation!r}")


def stage_of(out: Params | None, options: Mapping[str, Any]) -> OnnxStage:
    return OnnxStage(out, **{key: options[key] for key in _STAGE_OPTIONS if key in options})


def staged(rule: Rule, *settings: Any) -> Rule:
    """Adapt a rule that takes an `OnnxStage` first, in place of the op's last input."""

    def run(w: OnnxWriter, *inputs: Any, **options: Any) -> Tensor:
        own = {key: options[key] for key in options.keys() - {*_STAGE_OPTIONS, *_UNREAD}}
        return rule(*settings, w, stage_of(inputs[-1], options), *inputs[:-1], **own)

    return run


def _is_fused(w: OnnxWriter, codes: str) -> bool:
    """Whether a single operator with an integer kernel leads from other codes to these."""
    producers = w.nodes.producers
    node = producers[codes]
    while node.op_type != "QuantizeLinear":
        node = producers[node.input[0]]
    node = producers[node.input[0]]
    return node.op_type in FUSED and all(
        name in producers and producers[name].op_type == "DequantizeLinear" for name in node.input
    )

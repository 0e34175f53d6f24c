"""The activation and rounding that follow an integer op."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jqnn.interop.tflite_out.codes import quantized
from jqnn.interop.tflite_out.writer import TFLiteWriter
from jqnn.interop.writing.clamps import Bounds, clamp_bounds
from jqnn.interop.writing.tensors import Params, Tensor, Unsupported
from jqnn.interop.writing.writer import Rule

# The operator and the options of each named activation.
KERNELS: dict[str, tuple[str, dict[str, Any]]] = {
    "sigmoid": ("LOGISTIC", {}),
    "tanh": ("TANH", {}),
    "hardswish": ("HARD_SWISH", {}),
    "elu": ("ELU", {}),
    "gelu": ("GELU", {"approximate": False}),
    "gelu_tanh": ("GELU", {"approximate": True}),
}
# Two ways to write one activation, and the one that the rules read.
_SYNONYMS: dict[Any, Any] = {"leaky_relu": 0.01, ("elu", 1.0): "elu"}


class TFLiteStage(NamedTuple):
    activation: Any  # the option, in which a subgraph is a function of tensors
    out: Params | None

    @property
    def bounds(self) -> Bounds | None:
        """Those of the activation, if it does no more than clamp."""
        return clamp_bounds(self.activation)

    def of_reals(self, w: TFLiteWriter, y: Tensor) -> Tensor:
        if self.out is not None and self.bounds is not None:
            return quantized(w, y, self.out, self.bounds)
        y = activated(w, y, self.activation)
        return y if self.out is None else quantized(w, y, self.out)


def activated(w: TFLiteWriter, x: Tensor, activation: Any) -> Tensor:
    """The activation applied to real values."""
    if (bounds := clamp_bounds(activation)) is not None:
        return w("clamp", x, bounds=bounds)
    match activation:
        case "silu":
            return w("mul", x, w("logistic", x))
        case str(name):
            return w.emit(KERNELS[name][0], x, x, **KERNELS[name][1])
        case ("elu", alpha):
            return w("select", w("gt", x, 0), w("mul", w.emit("ELU", x, x), alpha), x)
        case float(slope):
            return w("leaky_relu", x, slope=slope)
    return activation(x)[0]


def staged(rule: Callable[..., Tensor]) -> Rule:
    """Adapt a rule that takes a `TFLiteStage` first, in place of the op's last input."""

    def run(
        w: TFLiteWriter,
        *inputs: Any,
        activation: Any = None,
        dtype: str = "float32",
        **options: Any,
    ) -> Tensor:
        if dtype != "float32":
            raise Unsupported(f"LiteRT has no such op that works in {dtype}")
        activation = _SYNONYMS.get(activation, activation)
        for unread in ("numerics", "within_step", "only_clamps"):
            options.pop(unread, None)
        return rule(w, TFLiteStage(activation, inputs[-1]), *inputs[:-1], **options)

    return run

"""How an integer op ends: its activation, and its rounding."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jqnn.interop.tflite_out.codes import UNBOUNDED, Bounds, quantized
from jqnn.interop.tflite_out.writer import Writer
from jqnn.interop.writing.tensors import NoForm, Params, Tensor
from jqnn.interop.writing.writer import Rule
from jqnn.ops.functions import FUNCTIONS, Clamp

# The operator and the options of each named activation.
KERNELS: dict[str, tuple[str, dict[str, Any]]] = {
    "sigmoid": ("LOGISTIC", {}),
    "tanh": ("TANH", {}),
    "hardswish": ("HARD_SWISH", {}),
    "elu": ("ELU", {}),
    "gelu": ("GELU", {"approximate": False}),
    "gelu_tanh": ("GELU", {"approximate": True}),
}


class Stage(NamedTuple):
    activation: Any  # as the graph has it, but a clamp is its bounds and a subgraph a function
    out: Params | None

    @property
    def bounds(self) -> Bounds | None:
        """If the activation only clamps."""
        is_clamp = isinstance(self.activation, tuple) and not isinstance(self.activation[0], str)
        return self.activation if is_clamp else None

    def of_reals(self, w: Writer, y: Tensor) -> Tensor:
        if self.out is not None and self.bounds is not None:
            return quantized(w, y, self.out, self.bounds)
        y = activated(w, y, self.activation)
        return y if self.out is None else quantized(w, y, self.out)


def activated(w: Writer, x: Tensor, activation: Any) -> Tensor:
    """Of real values."""
    match activation:
        case "silu":
            return w("mul", x, w("logistic", x))
        case str(name):
            return w.emit(KERNELS[name][0], x, x, **KERNELS[name][1])
        case ("elu", alpha):
            return w("select", w("gt", x, 0), w("mul", w.emit("ELU", x, x), alpha), x)
        case (low, high):
            return w("clamp", x, bounds=(low, high))
        case float(slope):
            return w("leaky_relu", x, slope=slope)
    return activation(x)[0]


def staged(rule: Callable[..., Tensor]) -> Rule:
    """The rule for an op whose last input is its result's parameters. It gets a `Stage` first."""

    def run(
        w: Writer, *inputs: Any, activation: Any = None, dtype: str = "float32", **options: Any
    ) -> Tensor:
        if dtype != "float32":
            raise NoForm(f"LiteRT has no such op that works in {dtype}")
        function: Any = FUNCTIONS.get(activation) if isinstance(activation, str) else None
        if activation is None or isinstance(function, Clamp):
            activation = UNBOUNDED if function is None else (function.low, function.high)
        elif activation == "leaky_relu":
            activation = function.parameters[0]
        activation = "elu" if activation == ("elu", 1.0) else activation
        for unread in ("numerics", "within_step", "only_clamps"):
            options.pop(unread, None)
        return rule(w, Stage(activation, inputs[-1]), *inputs[:-1], **options)

    return run

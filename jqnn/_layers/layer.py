"""The static configuration of a layer, and the arrays that it needs."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jqnn._layers.activations import ActivationLike, for_ops
from jqnn._layers.norm import Norm
from jqnn._layers.operations import (
    Elementwise,
    InputRounding,
    Lookup,
    Operation,
    Shape,
    SumOfProducts,
    TableProduct,
    Weighted,
)
from jqnn._layers.quantizers import (
    Arrays,
    FixedRange,
    ObservedRange,
    Quantizer,
    checked_outputs,
    scale_shape,
)
from jqnn._layers.settings import LEAVES, WEIGHTS, activations_spec, weights_spec
from jqnn._layers.tensor import FakeQTensor, reals_of, require_quantized
from jqnn.core import checks
from jqnn.core.qtensor import QTensor
from jqnn.numerics import runtime
from jqnn.numerics.exact import as_float
from jqnn.ops.arguments import narrow_codes, require_uniform
from jqnn.ops.products.epilogue import SAFE_DEPTH
from jqnn.spec.specs import Spec

# The fields of a `LayerConfig` that hold a spec, by the prefix of their arrays' names.
_SPECS = {"weight": "weights", "input": "activations", "output": "outputs"}


class Trainable(NamedTuple):
    """The arrays of the trainable form."""

    params: Arrays
    ranges: Arrays
    settings: Arrays  # what `LayerConfig.split` has taken out
    mask: Array | None = None
    norm: Norm | None = None


@dataclasses.dataclass(frozen=True)
class LayerConfig:
    """All that is static about a layer. Build it with `of`, which checks the arguments."""

    op: Operation
    outputs: Spec | FixedRange | None
    numerics: str
    activation: ActivationLike
    weights: Spec
    activations: Spec | None  # None if it takes codes
    shape: Shape  # of its weight, as Flax holds it
    epsilon: float  # of the BatchNorm

    @classmethod
    def of(
        cls,
        op: Operation,
        outputs: Any,
        numerics: str,
        activation: ActivationLike = None,
        *,
        weights: Any = WEIGHTS,
        activations: Any = None,
        shape: Shape = (),
        batch_norm: Any = None,
    ) -> "LayerConfig":
        if for_ops(activation) is None and isinstance(op, Elementwise):
            raise TypeError("function must be a name, a pair or a function, got None")
        inputs = None if activations is None else activations_spec(activations)
        checked = checked_outputs(outputs, takes_floats=inputs is not None)
        if checked is None and isinstance(op, InputRounding):
            raise TypeError(
                f"Quantize needs outputs: an Outputs, a dict or a QParams, got {outputs!r}"
            )
        epsilon = 0.0 if batch_norm is None else float(batch_norm.epsilon)
        name, own = runtime(numerics).name, weights_spec(weights)
        layer = cls(op, checked, name, activation, own, inputs, shape, epsilon)
        # Refused now, if the integer op would refuse it after training.
        if not layer.holds_rows and shape and layer.matrix_shape[1] > SAFE_DEPTH:
            raise ValueError(
                f"a kernel of shape {shape} sums {layer.matrix_shape[1]} products, and more than "
                f"{SAFE_DEPTH} could overflow int32. Split the layer and add the parts"
            )
        return layer

    def split(self) -> tuple["LayerConfig", Arrays]:
        """The layer without the traced values in its specs, and those values as arrays."""
        layer, settings = self, dict[str, Any]()
        for prefix, field in _SPECS.items():
            for key in LEAVES:
                if checks.is_traced(value := getattr(spec := getattr(layer, field), key, None)):
                    settings[f"{prefix}_{key}"] = value
                    usual = spec.format.bits if key == "bits" else 1.0
                    layer = dataclasses.replace(layer, **{field: spec.replace(**{key: usual})})
        return layer, settings

    def joined(self, arrays: Arrays) -> "LayerConfig":
        """The reverse of `split`."""
        changes: dict[str, Any] = {}
        for prefix, field in _SPECS.items():
            own = {key: arrays[name] for key in LEAVES if (name := f"{prefix}_{key}") in arrays}
            if own and isinstance(spec := getattr(self, field), Spec):
                changes[field] = spec.replace(**own)
        return dataclasses.replace(self, **changes)

    def attending(self) -> "LayerConfig":
        """The layer that multiplies by the table of this embedding."""
        return dataclasses.replace(self, op=TableProduct(), outputs=None)

    @property
    def mode(self) -> str:
        """The `mode` of its activations, or "codes" if its inputs come rounded."""
        return "codes" if self.activations is None else self.activations.mode

    @property
    def matrix_shape(self) -> tuple[int, int]:
        assert isinstance(self.op, Weighted)
        return self.op.matrix_shape(self.shape)

    @property
    def holds_rows(self) -> bool:
        """Whether its codes are a matrix `(out, depth)`, since no single int32 sum can use them."""
        given = (self.weights, self.activations or self.weights)
        is_narrow = all(spec.format.is_integer and spec.format.bits <= 8 for spec in given)
        is_static = self.mode in ("codes", "static") and self.weights.block is None
        is_static &= self.weights.scale_dtype == "float32"
        return isinstance(self.op, TableProduct) or not (is_narrow and is_static)

    def sums_codes(self, x: Any) -> bool:
        """Whether the runtime's own integer kernel applies, for inputs with the codes of `x`."""
        if self.holds_rows or not isinstance(self.op, Weighted):
            return False
        return x.qparams.format.is_integer and x.qparams.format.bits <= 8

    @property
    def quantizers(self) -> dict[str, Quantizer]:
        """Its static ranges, by the prefix of their arrays' names."""
        found: dict[str, Quantizer] = {}
        if self.activations and self.mode == "static" and isinstance(self.op, SumOfProducts):
            found |= {role: ObservedRange(self.activations, f"{role}_") for role in self.op.roles}
        if (outputs := self.outputs) is not None:
            found["output"] = ObservedRange(outputs, "") if isinstance(outputs, Spec) else outputs
        return found

    @property
    def observes(self) -> bool:
        """Whether training changes its ranges."""
        return any(isinstance(each, ObservedRange) for each in self.quantizers.values())

    def initial_factors(self) -> Arrays:
        """The learned factors on the scales. Each is a logarithm, and starts at 0."""
        shapes: dict[str, Shape] = {
            role: ()
            for role, each in self.quantizers.items()
            if isinstance(each, ObservedRange) and each.spec.learn
        }
        if isinstance(self.op, Weighted) and self.weights.learn:
            shapes["weight"] = scale_shape(self.matrix_shape, self.weights)
        return {f"{role}_log_factor": jnp.zeros(own, jnp.float32) for role, own in shapes.items()}

    def initial_ranges(self) -> Arrays:
        return {name: x for q in self.quantizers.values() for name, x in q.initial_ranges().items()}

    def accept(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """The inputs, once they are known to be of the right kind."""
        if not isinstance(self.op, SumOfProducts) or isinstance(self.op, Lookup):
            return self.op.accept(*inputs)
        if self.activations is not None:
            return tuple(as_float(checks.real_array("inputs", reals_of(x))) for x in inputs)
        # Training does not run the op, and must not succeed where the integer form would fail.
        for x in inputs:
            require_quantized("inputs", x, ", or give this one activations= to take floats")
            codes: QTensor = x.codes if isinstance(x, FakeQTensor) else x
            if codes.qparams.format.is_integer:
                narrow_codes("inputs", codes, 16)
            require_uniform("inputs", codes, range(codes.ndim))
        return tuple(inputs)

"""TFLite files whose values and parameters are drawn at random."""

import numpy as np

from tests.interop.tflite_files import File, Tensor, constant

EXAMPLES = 4
ALL = ("int8", "uint8", "int16", "float32")
FUSED = ("NONE", "RELU", "RELU6", "RELU_N1_TO_1")


def case(*types):
    """Marks a function that fills a `Draw` of any of these types."""

    def mark(function):
        function.tensor_types = types
        return function

    return mark


class Draw(File):
    """A file of one type. The seed, modulo 3, picks how its scales are drawn.

    0: Powers of two, which put many values on ties.
    1: Multipliers within an ulp of 3/4 of a power of two. Those values then fall beside the ties,
       on a side that shows which steps toward the multiplier were float32.
    2: Any.
    """

    def __init__(self, type, seed):
        super().__init__()
        self.type, self.rng, self.kind = type, np.random.default_rng(seed), seed % 3
        self.has_codes = type in ("int8", "uint8", "int16")
        self.mantissa = float(np.float32(self.rng.uniform(0.7, 1.4))) if self.kind == 1 else 1.0

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def scale(self, near, count=None):
        powers = np.log2(near) + self.rng.uniform(-1, 1, count)
        return np.float32(2 ** (powers if self.kind == 2 else np.round(powers)) * self.mantissa)

    def parameters(self, near=0.05):
        if not self.has_codes:
            return Tensor(self.type)
        if self.type == "int16":
            return Tensor(self.type, self.scale(near / 256))
        zero_point = int(self.rng.integers(-40, 40)) + 128 * (self.type == "uint8")
        return Tensor(self.type, self.scale(near), zero_point)

    def out(self, near=0.05, degree=1):
        """For a result that is a product of `degree` inputs."""
        out = self.parameters(near)
        if self.has_codes and self.kind == 1:
            out.scale = np.float32(float(out.scale) * self.mantissa ** (degree - 1) / 0.75)
        return out

    def values(self, shape, type=None):
        type = type or self.type
        if type == "float32":
            # Sums of products of these are exact in float32, in any order.
            return np.float32(self.rng.integers(-64, 65, shape) / 16)
        if type == "int16":  # a few at the ends
            codes = self.rng.integers(-(2**15) - 2000, 2**15 + 2000, shape)
            return np.int16(np.clip(codes, -(2**15), 2**15 - 1))
        low = 0 if type == "uint8" else -128
        return self.rng.integers(low, low + 256, shape).astype(type)

    def x(self, *shape, like=None):
        like = like or self.parameters()
        return self.input(self.values((EXAMPLES, *shape)), like.scale, like.zero_point)

    def fixed(self, *shape, like=None):
        like = like or self.parameters()
        return constant(self.values(shape), like.scale, like.zero_point)

    def layer(self, x, shape, axis, per_channel=True):
        """A weight and a bias."""
        if not self.has_codes:
            return [self.values(shape), self.values(shape[axis])]
        # Small weights keep the sums within reach of a multiplier that gives ties.
        steps, zero_point = self.rng.integers(-3, 4, shape), 120 * (self.type == "uint8")
        scale = self.scale(0.1, shape[axis] if per_channel and self.type != "uint8" else None)
        if self.type == "int16":
            bias = constant(self.rng.integers(-70_000, 70_000, shape[axis]), x.scale * scale)
            return [constant(np.int8(steps), scale, 0, axis), bias]
        bias = constant(np.int32(self.rng.integers(-300, 300, shape[axis])), x.scale * scale)
        return [constant((steps + zero_point).astype(self.type), scale, zero_point, axis), bias]

    def window(self, **options):
        drawn = {"padding": self.pick("SAME", "VALID"), "stride_h": self.pick(1, 2, 3)}
        return {**drawn, "stride_w": self.pick(1, 2), **self.fused(), **options}

    def fused(self):
        return {"fused_activation_function": self.pick(*FUSED)}

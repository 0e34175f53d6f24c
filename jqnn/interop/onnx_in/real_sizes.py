"""Open sizes that a model casts to float, as in `floor(0.5 * height)`, kept as exact fractions."""

import dataclasses
from fractions import Fraction
from typing import Any

from jax.errors import InconclusiveDimensionOperation

_FINEST = 256  # float32 rounds products with finer fractions, which these would not


@dataclasses.dataclass(frozen=True)
class RealSize:
    numerator: Any  # an int or a symbolic size
    denominator: int = 1

    @classmethod
    def of(cls, x: Any) -> "RealSize":
        if not isinstance(x, float):
            return x if isinstance(x, RealSize) else cls(x)
        if not (x * _FINEST).is_integer():
            raise InconclusiveDimensionOperation(f"{x} is not a short binary fraction")
        return cls(*Fraction(x).as_integer_ratio())

    def add(self, other: "RealSize") -> "RealSize":
        total = self.numerator * other.denominator + other.numerator * self.denominator
        return RealSize(total, self.denominator * other.denominator)

    def subtract(self, other: "RealSize") -> "RealSize":
        return self.add(RealSize(-other.numerator, other.denominator))

    def multiply(self, other: "RealSize") -> "RealSize":
        if _FINEST % (denominator := self.denominator * other.denominator):
            raise InconclusiveDimensionOperation("float32 would have rounded a factor")
        return RealSize(self.numerator * other.numerator, denominator)

    def divide(self, other: "RealSize") -> "RealSize":
        if not isinstance(other.numerator, int) or other.numerator <= 0:
            raise InconclusiveDimensionOperation("the divisor is not a positive constant")
        return RealSize(self.numerator * other.denominator, self.denominator * other.numerator)

    def floor(self) -> "RealSize":
        return RealSize(self.numerator // self.denominator)

    def ceil(self) -> "RealSize":
        return RealSize((self.numerator + self.denominator - 1) // self.denominator)

    def truncated(self) -> Any:
        return (
            (self if self.denominator == 1 or self.numerator >= 0 else self.ceil())
            .floor()
            .numerator
        )

"""Observers, rounding rules and transforms: the methods that choose ranges and codes from data.

Recipes select the built-in methods by name, so you need this module only to use a method by
itself, to configure it, or to write your own.

- An **observer** finds the `Range` that a tensor's codes should cover. `MinMax`, `MovingAverage`,
  `Percentile` and `MSE` are pure functions of a state of fixed size, so they work under `jit`,
  `scan` and `vmap`. After NaN, infinity or no data, the range is not finite. The same holds for a
  traced setting that is out of bounds.
- A **rounding rule** picks the codes of a `Weight`, and may tune a whole `Block` of layers.
  `GPTQ` and `Learned` are the built-in ones.
- A **transform** returns a `Rescaling`, which makes a layer's input and weight easier to round.
  `hadamard` is the built-in one.
"""

from jqnn.calibration.gptq import GPTQ
from jqnn.calibration.learned import Learned
from jqnn.calibration.observers import MSE, MinMax, MovingAverage, Percentile, Range
from jqnn.calibration.rescaling import Rescaling
from jqnn.calibration.rotations import hadamard
from jqnn.calibration.rounding import Block, Weight

__all__ = [
    "GPTQ",
    "MSE",
    "Block",
    "Learned",
    "MinMax",
    "MovingAverage",
    "Percentile",
    "Range",
    "Rescaling",
    "Weight",
    "hadamard",
]

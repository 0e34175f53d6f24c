"""Choosing ranges and codes from data: observers, rounding rules and transforms."""

from jqnn.calibration.gptq import GPTQ
from jqnn.calibration.hadamard import hadamard
from jqnn.calibration.learned import Learned
from jqnn.calibration.observers import MSE, MinMax, MovingAverage, Percentile, Range
from jqnn.calibration.rescaling import Rescaling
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

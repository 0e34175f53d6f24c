"""Choosing ranges and codes from data: observers, weight rounding and bias correction."""

from jqnn.calibration.observers import MSE, MinMax, MovingAverage, Percentile, Range

__all__ = ["MSE", "MinMax", "MovingAverage", "Percentile", "Range"]

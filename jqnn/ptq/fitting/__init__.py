"""Fitting the layers of a model to its calibration samples, in the order in which they run."""

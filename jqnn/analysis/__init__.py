"""Measuring quantized models: the report, sweeps and searches."""

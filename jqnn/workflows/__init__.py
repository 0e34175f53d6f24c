"""Whole-model jobs: recipes, calibration and `quantize_model`."""

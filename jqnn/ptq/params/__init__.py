"""Weights that are quantized without their model, and running unedited code on them."""

"""Quantized layers for Flax NNX."""

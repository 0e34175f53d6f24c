"""Quantized layers for Flax Linen."""

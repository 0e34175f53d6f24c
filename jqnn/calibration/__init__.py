"""Observers, which turn a stream of tensors into the range that quantization should cover."""

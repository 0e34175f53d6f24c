"""Quantization-aware training of a model that knows nothing of it.

What to quantize is decided on the model in evaluation mode, as `quantize_model` decides it. Each
training step traces the model again, finds the same tensors there, and rounds them.
"""

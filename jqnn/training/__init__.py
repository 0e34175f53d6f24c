"""Quantization-aware training and adapters, for models that need no changes.

What to quantize is decided on the model in evaluation mode, as `quantize_model` decides it. Each
training step traces the model again, finds the same layers and tensors there, and rounds them.
"""

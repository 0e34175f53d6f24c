"""Measuring a quantized model, finding what costs it accuracy, and repairing that."""

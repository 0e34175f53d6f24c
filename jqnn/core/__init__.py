"""Quantization parameters, quantized tensors, and the conversions between them and floats."""

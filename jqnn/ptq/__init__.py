"""Post-training quantization: planning, calibrating and fitting a model."""

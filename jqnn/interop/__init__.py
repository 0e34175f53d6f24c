"""Models from and to PyTorch, ONNX and TFLite."""

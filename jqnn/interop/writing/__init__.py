"""What the ONNX and TFLite writers share: one walk of the graph, and common rules."""

"""How each of the graph's ops is written in ONNX."""

"""`QModel` and `EntryPoints`: running, inspecting and changing a quantized model."""

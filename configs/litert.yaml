# For jqnn.interop.to_tflite: the preset auto, restricted to what LiteRT runs on integers. The
# exported file returns exactly the same results as the quantized model.
numerics: litert
target: litert
repair: all
samples: auto

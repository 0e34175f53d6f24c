# auto, held to what LiteRT runs on integers. jqnn.interop.to_tflite then gives exactly its results.
numerics: litert
target: litert
repair: all
samples: auto

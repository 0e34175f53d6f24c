# Weight-only quantization to 4 bits, or 4.4 with the scales. The weights are rescaled (AWQ),
# rotated, and rounded with GPTQ, so it needs calibration data. Embedding tables and the output head
# keep 8 bits.
samples: 64

default:
  weights:
    dtype: int4
    symmetric: false
    granularity: block
    block_size: 64
    scale_dtype: float16
    observer: mse
    rounding: gptq
  activations: {mode: float}
  rescale: awq
  transform: hadamard

rules:
  - {match: ":embeddings", weights: {dtype: int8, bits: 8}}
  - {match: ":head", weights: {dtype: int8, bits: 8, rounding: nearest}, transform: none}

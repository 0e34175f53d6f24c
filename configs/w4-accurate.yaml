# 4-bit weights at 4.4 bits each: rescaled, rotated, and rounded to suit the calibration data.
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

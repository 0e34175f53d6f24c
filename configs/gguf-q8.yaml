# For `interop.to_gguf`: GGUF's type Q8_0 at 8.5 bits a weight, rounded to suit the calibration data.
samples: 64

default:
  weights: {granularity: block, block_size: 32, scale_dtype: float16, rounding: gptq}
  activations: {mode: float}
  correct_bias: false

rules:
  - {match: ":head", weights: {rounding: nearest}}

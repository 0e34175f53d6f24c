# For jqnn.interop.to_gguf: weights in GGUF's type Q8_0, at 8.5 bits each, rounded with GPTQ.
samples: 64

default:
  weights: {granularity: block, block_size: 32, scale_dtype: float16, rounding: gptq}
  activations: {mode: float}
  correct_bias: false

rules:
  - {match: ":head", weights: {rounding: nearest}}

# For `interop.to_gguf`: GGUF's type IQ4_NL at 4.5 bits a weight, rounded to suit the calibration
# data. Tables and the head are Q8_0. It adds no bias, gain or rotation, for which GGUF has no place.
samples: 64

default:
  weights:
    dtype: iq4_nl
    granularity: block
    block_size: 32
    scale_dtype: float16
    observer: mse
    rounding: gptq
  activations: {mode: float}
  correct_bias: false

rules:
  - {match: ":embeddings", weights: {dtype: int8, bits: 8, observer: minmax}}
  - {match: ":head", weights: {dtype: int8, bits: 8, observer: minmax, rounding: nearest}}

# For jqnn.interop.to_gguf: weights in GGUF's type IQ4_NL, at 4.5 bits each, rounded with GPTQ.
# Embedding tables and the output head use Q8_0. Bias correction, rescaling and rotation are off,
# because a GGUF file cannot hold their results.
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

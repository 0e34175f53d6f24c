# The 4-bit weights of w4-accurate, with the dynamic 8-bit activations of w8a8-dynamic.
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
  activations: {mode: dynamic}
  rescale: awq
  transform: hadamard

rules:
  - {match: ":embeddings", weights: {dtype: int8, bits: 8}}
  - match: ":head"  # With 8-bit weights, most of its error comes from its input.
    weights: {dtype: int8, bits: 8, symmetric: true, granularity: channel, rounding: nearest}
    rescale: smooth
    transform: none

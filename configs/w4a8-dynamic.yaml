# The 4-bit weights of w4, rescaled with AWQ, and the dynamic 8-bit activations of w8a8-dynamic.
samples: 64

default:
  weights: {dtype: int4, symmetric: false, granularity: block, block_size: 128}
  activations: {mode: dynamic}
  rescale: awq
  correct_bias: false

rules:
  - match: ":head"  # With 8-bit weights, most of its error comes from its input.
    weights: {dtype: int8, bits: 8, symmetric: true, granularity: channel}
    rescale: smooth

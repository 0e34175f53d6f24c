# The weights of w4 with the activations of w8a8-dynamic.
samples: 64

default:
  weights: {dtype: int4, symmetric: false, granularity: block, block_size: 128}
  activations: {mode: dynamic}
  rescale: awq
  correct_bias: false

rules:
  - match: ":head"  # at 8 bits, its input loses more than its weights
    weights: {dtype: int8, bits: 8, symmetric: true, granularity: channel}
    rescale: smooth

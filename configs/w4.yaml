# 4-bit weights in groups of 128, and float activations. It needs no data but one batch, for its
# shapes. The output head of a language model is fragile, so it keeps 8 bits.
default:
  weights: {dtype: int4, symmetric: false, granularity: block, block_size: 128}
  activations: {mode: float}
  correct_bias: false

rules:
  - {match: ":head", weights: {dtype: int8, bits: 8}}

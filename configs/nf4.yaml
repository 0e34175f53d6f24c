# 4-bit NormalFloat weights in groups of 64, as QLoRA has them, and float activations. It needs no
# data but one batch, for its shapes. The output head of a language model keeps 8 bits.
default:
  weights: {dtype: nf4, granularity: block, block_size: 64}
  activations: {mode: float}
  correct_bias: false

rules:
  - {match: ":head", weights: {dtype: int8, bits: 8}}

# Weight-only quantization to 4 bits, in blocks of 128. It reads only the shapes of a batch. The
# output head of a language model is sensitive to rounding, so it keeps 8 bits.
default:
  weights: {dtype: int4, symmetric: false, granularity: block, block_size: 128}
  activations: {mode: float}
  correct_bias: false

rules:
  - {match: ":head", weights: {dtype: int8, bits: 8}}

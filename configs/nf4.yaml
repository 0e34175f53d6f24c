# Weight-only quantization to 4-bit NormalFloat in blocks of 64, as in QLoRA. It reads only the
# shapes of a batch. The output head of a language model keeps 8 bits.
default:
  weights: {dtype: nf4, granularity: block, block_size: 64}
  activations: {mode: float}
  correct_bias: false

rules:
  - {match: ":head", weights: {dtype: int8, bits: 8}}

# Weight-only quantization to 8 bits. It reads only the shapes of a batch.
default:
  activations: {mode: float}
  correct_bias: false

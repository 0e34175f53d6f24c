# 8-bit weights and float activations. It needs no data but one batch, for its shapes.
default:
  activations: {mode: float}
  correct_bias: false

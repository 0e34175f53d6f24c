# Weights and activations in the float8 type e4m3, scaled for each channel and each token.
samples: 64

default:
  weights: {dtype: float8_e4m3fn}
  activations: {mode: dynamic, dtype: float8_e4m3fn, symmetric: true}
  rescale: smooth
  correct_bias: false

# Weights and activations in the float8 type e4m3. Weights have a scale for each channel, and
# activations get one for each token as the model runs.
samples: 64

default:
  weights: {dtype: float8_e4m3fn}
  activations: {mode: dynamic, dtype: float8_e4m3fn, symmetric: true}
  rescale: smooth
  correct_bias: false

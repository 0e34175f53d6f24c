# 8-bit weights, and 8-bit activations whose range is found for each token as the model runs.
# Calibration only moves the difficulty of outlier channels into the weights.
samples: 64

default:
  activations: {mode: dynamic}
  rescale: smooth
  correct_bias: false

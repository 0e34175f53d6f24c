# Dynamic 8-bit quantization: the activations get a range for each token as the model runs. The
# calibration data serves only to scale down outlier channels (SmoothQuant).
samples: 64

default:
  activations: {mode: dynamic}
  rescale: smooth
  correct_bias: false

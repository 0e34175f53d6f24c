# Static 8-bit quantization with GPTQ rounding, and ranges that minimize the squared error. It keeps
# some calibration examples in memory, and takes a few times as long as w8a8.
default:
  weights: {rounding: gptq}
  # clip widens the range, which would otherwise cut off the peaks of new inputs.
  activations: {observer: mse, clip: 1.15}

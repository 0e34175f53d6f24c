# 8-bit weights and activations, as near to float as jqnn gets without training. It keeps some
# calibration examples in memory, and takes a few times as long as w8a8.
default:
  weights: {rounding: gptq}
  # The best range for the calibration data would clip the peaks of unseen inputs.
  activations: {observer: mse, clip: 1.15}

# Static quantization with 4-bit weights, rounded with GPTQ, and 8-bit activations. The first and
# the last layer are small and sensitive to rounding, so they keep 8 bits.
default:
  weights: {bits: 4, symmetric: false, observer: mse, rounding: gptq}
  activations: {observer: mse, clip: 1.15}

rules:
  - {match: ":first", weights: {bits: 8}}
  - {match: ":last", weights: {bits: 8}}

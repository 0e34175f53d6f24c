# 4-bit weights and 8-bit activations, with error-compensating rounding. The first and the last
# layer are small and fragile, so they keep 8 bits.
default:
  weights: {bits: 4, symmetric: false, observer: mse, rounding: gptq}
  activations: {observer: mse, clip: 1.15}

rules:
  - {match: ":first", weights: {bits: 8}}
  - {match: ":last", weights: {bits: 8}}

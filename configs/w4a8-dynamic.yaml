# The weights of w4 with the activations of w8a8-dynamic.
samples: 32

default:
  weights: {dtype: int4, symmetric: false, granularity: block, block_size: 128, observer: mse}
  activations: {mode: dynamic}
  rescale: awq
  correct_bias: false

rules:
  - {match: ":head", weights: {dtype: int8, symmetric: true, granularity: channel, observer: minmax}}

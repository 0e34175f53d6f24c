# The types of w4, with the weights rescaled and rounded to suit the calibration data.
samples: 64

default:
  weights:
    {dtype: int4, symmetric: false, granularity: block, block_size: 128, observer: mse, rounding: gptq}
  activations: {mode: float}
  rescale: awq

rules:
  - {match: ":head", weights: {dtype: int8, bits: 8, rounding: nearest}}

# Static 8-bit quantization, with ranges from the minimum and maximum seen in calibration.
numerics: onnx
fuse_activations: runtime

default:
  weights: {dtype: int8, symmetric: true, granularity: channel}
  activations: {dtype: int8, symmetric: false}
  correct_bias: true

# Each rule changes the layers that it matches, in order. For example:
#   - {match: fc, skip: true}
#   - {match: "layer4/*/conv2", weights: {bits: 6}}
rules: []

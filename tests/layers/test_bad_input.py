import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

from jqnn import QParams, QTensor
from jqnn import linen as qlinen
from jqnn import nnx as qnn
from jqnn.calibration import MinMax, MovingAverage

CODES = QTensor(np.zeros((2, 5, 4), np.int8), QParams(1.0))
WIDE = QTensor(CODES.values, QParams(1.0, 0, "int32"))
PER_CHANNEL = QTensor(CODES.values, QParams([1, 2, 3, 4], axis=-1))


def conv(*arguments, kind=qnn.Conv, **options):
    zeros = nnx.initializers.zeros
    return kind(4, 6, *arguments, **options, kernel_init=zeros, rngs=nnx.Rngs(0))


def linen(module, *inputs):
    return module.init(jax.random.key(0), *inputs)


class Custom(nnx.Linear):
    pass


def stack():
    return nnx.vmap(lambda _: conv(kind=nnx.Linear))(np.zeros(2))


BAD = {
    r"padding='SOME' is not one of.*'SAME'\?": lambda: conv(3, padding="SOME"),
    "padding='CAUSAL' needs a 1-D": lambda: conv((3, 3), padding="CAUSAL"),
    "padding='REFLECT' is not": lambda: conv(3, kind=qnn.ConvTranspose, padding="REFLECT"),
    r"input_dilation=\(2,\) needs padding in numbers": lambda: conv(3, input_dilation=2),
    r"strides=\(1, 2\) needs one entry": lambda: conv(3, (1, 2)),
    "sums 36000 products": lambda: conv(9000),
    "kernel_size needs at least one": lambda: conv(()),
    "feature_group_count=4 must divide 4 input and 6": lambda: conv(3, feature_group_count=4),
    r"mask must have shape \(3, 4, 6\)": lambda: conv(3, mask=np.ones((3, 1, 1))),
    r"mask must have shape \(2, 4, 6\)": lambda: linen(qlinen.Conv(6, 2, mask=np.ones(6)), CODES),
    "unexpected keyword argument 'precision'": lambda: conv(3, precision="high"),
    "activation='rellu' is not": lambda: conv(3, activation="rellu"),
    r"activation\[0\]='gelu' is not": lambda: conv(3, activation=("gelu", 1)),
    "must be a pair of a name and a finite": lambda: conv(3, activation=("elu", np.nan)),
    "got a PReLU module": lambda: conv(3, activation=nnx.PReLU()),
    "pure function, got a PReLU": lambda: linen(qlinen.Activation(nn.PReLU()), CODES),
    "function must be a name": lambda: qnn.Activation(None),
    "numerics='tflight'": lambda: qnn.Add(numerics="tflight"),
    "weights must be a Weights or a dict.*got 4": lambda: conv(3, weights=4),
    "outputs must be an Outputs.*'int8'": lambda: conv(3, outputs="int8"),
    "outputs must be concrete, per tensor": lambda: conv(3, outputs=PER_CHANNEL.qparams),
    "Quantize needs outputs": lambda: qnn.Quantize(None),
    "at most 16 bits, got 'int32'": lambda: qnn.Weights("int32"),
    r"weights: .*'bitz'.*'bits'\?": lambda: conv(3, weights={"bitz": 4}),
    "rounding='gptq' has no effect": lambda: conv(3, weights={"rounding": "gptq"}),
    "symmetric=False has no effect.*nf4": lambda: qnn.Weights("nf4", symmetric=False),
    "learn=True has no effect.*powers of two": lambda: qnn.Weights("mxfp4", learn=True),
    "observer='robust' needs all the data": lambda: qnn.Quantize({"observer": "robust"}),
    "percentile=99.0 has no effect": lambda: qnn.Quantize({"percentile": 99}),
    "activations: learn=True has no effect.*dynamic": lambda: conv(
        3, activations={"mode": "dynamic", "learn": True}
    ),
    "bits=4 has no effect.*float": lambda: conv(3, activations={"mode": "float", "bits": 4}),
    "outputs cannot have mode='dynamic'": lambda: conv(3, outputs={"mode": "dynamic"}),
    "For a function, write activation=": lambda: conv(3, activations="relu"),
    "is quantized, write activations=": lambda: conv(3, activation={"mode": "dynamic"}),
    "bits must be a whole number from 2 to 8": lambda: qnn.Outputs(bits=9),
    "observer must be an observer": lambda: qnn.Outputs(observer=MinMax),
    "batch_norm must be exactly.*LayerNorm": lambda: linen(
        qlinen.Dense(2, batch_norm=nn.LayerNorm()), CODES
    ),
    "axis=-1, got axis=1": lambda: conv(3, batch_norm=nnx.BatchNorm(6, axis=1, rngs=nnx.Rngs(0))),
    r"batch_norm's mean must have shape \(6,\)": lambda: conv(
        3, batch_norm=nnx.BatchNorm(5, rngs=nnx.Rngs(0))
    )(CODES),
    "layer must be exactly.*Custom": lambda: qnn.Linear.from_float(conv(kind=Custom)),
    "layer has dot_general=": lambda: qnn.Linear.from_float(conv(kind=nnx.Linear, dot_general=max)),
    "for a stack of layers, use nnx.vmap": lambda: qnn.Linear.from_float(stack()),
    "Put a Quantize layer before": lambda: conv(3)(np.zeros((2, 5, 4))),
    "inputs is quantized already": lambda: qnn.Quantize()(CODES),
    "inputs must be quantized": lambda: qnn.Dequantize()(np.zeros(2)),
    "inputs must have codes of at most 16 bits": lambda: conv(3)(WIDE),
    "inputs must have the same parameters": lambda: conv(3)(PER_CHANNEL),
    r"shape \(..., \*space, 4\), got \(2, 5, 3\)": lambda: conv(3)(CODES[..., :3]),
    "with 3 spatial axes": lambda: conv((1, 1, 1))(CODES),
    "less than the window": lambda: qnn.MaxPool(2, padding=2),
    "from 0 to 2, got 3": lambda: qnn.Embed(3, 2, rngs=nnx.Rngs(0))([3]),
    "inputs must hold integers": lambda: qnn.Embed(3, 2, rngs=nnx.Rngs(0))([1.0]),
    "a and b must broadcast together": lambda: qnn.Add()(CODES, CODES[..., :3]),
}


@pytest.mark.parametrize("message", BAD)
def test_the_error_names_the_argument(message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(BAD[message])


def test_settings_compare_by_value():
    assert qnn.Outputs(np.int8, bits=8, observer=MinMax()) == qnn.Outputs(observer=MinMax())
    assert qnn.Outputs(observer=MovingAverage(0.5)) != qnn.Outputs()


@pytest.mark.thorough
def test_importing_jqnn_does_not_import_flax():
    code = "import sys, jqnn; sys.exit('flax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_no_argument_is_ignored_or_taken_for_another():
    with pytest.raises(TypeError, match="symmetric must be True or False, got 'false'"):
        qnn.Weights(symmetric="false")
    with pytest.raises(ValueError, match=r"outputs.bits must have shape \(\)"):
        jax.jit(lambda bits: qnn.Outputs(bits=bits).bits)(np.int32([4, 6]))
    with pytest.raises(TypeError, match="takes no param_dtype"):
        qnn.Linear.from_float(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), param_dtype="bfloat16")

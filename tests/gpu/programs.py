import math

import jax
import jax.numpy as jnp

HOPPER = 9  # the compute capability of an H100


def call(model, *inputs):
    return model(*inputs)


def bfloat16(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def largest_floats(program):
    """The number of values in the largest array of floats that a kernel writes."""
    written = (buffer for kernel in program.kernels for buffer in kernel)
    floats = (buffer for buffer in written if buffer.dtype in ("f32", "f16", "bf16"))
    return max((math.prod(buffer.shape) for buffer in floats), default=0)

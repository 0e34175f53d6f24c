"""Rotating a layer's input, so that no channel stands out (QuaRot; Ashkboos et al., 2024).

A rotation spreads a large channel over many, in the input and in the weight, and `x · w` stays the
same. Both then look like Gaussian noise, which few levels cover well.
"""

import functools
from typing import Any

import numpy as np

from jqnn.calibration.rescaling import Rescaling

# Channels are rotated in blocks. Larger ones gain little, and take longer when the model runs.
_LEAST, _MOST = 16, 64


def hadamard(kernel: Any, inputs: Any) -> Rescaling:
    """Choose a rotation that spreads large channels over many: `transform: hadamard`.

    It is a Hadamard matrix with random signs, for blocks of up to 64 channels (QuaRot, by Ashkboos
    et al., 2024). If 16 does not divide the number of channels, it is a Hartley matrix for up to
    128. No rotation fits a depthwise layer, or a prime number of channels above 128.

    The layer computes the rotation as it runs, and layers share the matrix. A residual stream with
    RMS norms, as in Llama, stays rotated instead, at no cost: the rotation and the norms' gains are
    folded into the weights that read and write it. That needs linear layers outside loops and
    without `rescale`, and no static activations in the model, and is not done in training. The
    weights and `intermediates` of the layers that write to such a stream are rotated too.

    Args:
        kernel: The layer's weight in Flax's layout. Only its number of input channels matters.
        inputs: A sample of the layer's inputs, which this transform ignores.

    Returns:
        A `Rescaling` with only a `rotation`, which is None if none fits.
    """
    return Rescaling(rotation=rotation_for(kernel.shape[-2]))


@functools.lru_cache(64)
def rotation_for(channels: int) -> np.ndarray | None:
    """An orthogonal matrix with entries of about one size, for blocks that fill `channels`."""
    if (size := int(np.gcd(channels, _MOST))) >= _LEAST:
        place = np.arange(size)
        matrix = (-1.0) ** np.bitwise_count(place[:, None] & place)
    else:  # Hartley's matrix exists at every size
        size = next(n for n in range(min(channels, 2 * _MOST), 0, -1) if channels % n == 0)
        angles = 2 * np.pi * np.outer(*[np.arange(size)] * 2) / size
        matrix = np.cos(angles) + np.sin(angles)
    # Without the signs, what all channels have in common would end up in one.
    signs = np.random.default_rng(0).choice([-1, 1], (size, 1))
    return (signs * matrix / size**0.5).astype(np.float32) if size > 1 else None

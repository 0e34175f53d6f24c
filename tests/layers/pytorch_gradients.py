"""Cases for gradients, and what PyTorch's autograd gives for them.

    python -m tests.layers.pytorch_gradients tests/layers/pytorch_gradients.npz

Needs the `oracles` extra. Scales are powers of two, so that both sides round the same values.
"""

import sys
from pathlib import Path

import numpy as np

f32 = np.float32


def draw(*shape):
    return f32(np.random.default_rng(shape).normal(size=shape))


def cotangent(shape):
    return f32(np.random.default_rng(0).uniform(0.5, 1.5, shape))


# fake_quantize to 4 bits: values inside the range and outside it, and at both ends.
VALUES = np.concatenate([3 * draw(3, 9), f32([[0, 3, 3.125, -4.5, -4.625]] * 3)], 1)
LEARNABLE = {"tensor": (f32(0.5), f32(1)), "channel": (f32([0.5, 0.25, 1]), f32([1, -2, 0]))}

# Activations, at every code of their input: 0 and the other kinks are among them.
EVERY_CODE = f32(np.arange(-128, 128) / 16)
ACTIVATION_OUT = (1 / 32, -50)
ACTIVATIONS = [
    *("relu", "relu6", "leaky_relu", ("leaky_relu", 0.25), "elu", ("elu", 0.5)),
    *("gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "hardswish"),
]

# Fused convolutions, on values so coarse that many sums are exactly 0.
CONV_IN, CONV_OUT = (0.5, 1), (1 / 64, 10)
CONVS = {
    f"{name}-{rank}d": (activation, rank)
    for name, activation, rank in [
        ("leaky_relu", ("leaky_relu", 0.125), 2),
        ("relu", "relu", 1),
        ("elu", ("elu", 0.5), 3),
        ("gelu", "gelu", 2),
    ]
}


def conv_arrays(rank):
    """The input, the kernel and the bias. Each channel's 3-bit scale is 1/4."""
    kernel = np.clip(draw(*(2,) * rank, 2, 4) / 3, -0.75, 0.75)
    kernel.reshape(-1, 4)[0] = 0.75
    return draw(2, *(4,) * rank, 2), kernel, f32([0, 0.25, -0.125, 0.5])


def record():
    import torch
    from torch.nn import functional as F

    def activate(activation, x):
        name, *parameters = (activation,) if isinstance(activation, str) else activation
        if name == "gelu_tanh":
            return F.gelu(x, approximate="tanh")
        return getattr(F, name)(x, *parameters)

    def fake(x, scale, zero_point):
        return torch.fake_quantize_per_tensor_affine(x, scale, zero_point, -128, 127)

    def learnable(x, scale, zero_point):
        if scale.ndim:
            return torch._fake_quantize_learnable_per_channel_affine(x, scale, zero_point, 0, -8, 7)
        return torch._fake_quantize_learnable_per_tensor_affine(
            x, scale[None], zero_point[None], -8, 7
        )

    def conv(activation, rank, x, kernel, bias, weight_log_factor, output_log_factor):
        kernel, scales = kernel.permute(-1, -2, *range(rank)), 0.25 * weight_log_factor.exp()
        kernel = torch._fake_quantize_learnable_per_channel_affine(
            kernel, scales, torch.zeros(4), 0, -3, 3
        )
        y = getattr(F, f"conv{rank}d")(fake(x, *CONV_IN).movedim(-1, 1), kernel, bias, padding=1)
        scale, zero_point = CONV_OUT[0] * output_log_factor.exp(), torch.tensor(float(CONV_OUT[1]))
        return torch._fake_quantize_learnable_per_tensor_affine(
            activate(activation, y.movedim(1, -1)), scale[None], zero_point[None], -128, 127
        )

    results = {}

    def run(name, function, *arrays):
        leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
        y = function(*leaves)
        y.backward(torch.tensor(cotangent(y.shape)))
        for index, array in enumerate([y.detach(), *(leaf.grad for leaf in leaves)]):
            results[f"{name}/{index}"] = array.numpy()

    for name, parameters in LEARNABLE.items():
        run(name, learnable, VALUES, *parameters)
    for a in ACTIVATIONS:
        run(a, lambda x, a=a: fake(activate(a, fake(x, 1 / 16, 0)), *ACTIVATION_OUT), EVERY_CODE)
    for name, (a, rank) in CONVS.items():
        factors = np.zeros(4, f32), f32(0)
        run(name, lambda *x, a=a, rank=rank: conv(a, rank, *x), *conv_arrays(rank), *factors)
    run(
        "max_pool",
        lambda x: F.max_pool2d(fake(x, 1.0, 0).movedim(-1, 1), 2, 1).movedim(1, -1),
        draw(1, 5, 5, 2),
    )
    return results


def stored(name):
    """PyTorch's result for a case, and then its gradient for each argument."""
    with np.load(Path(__file__).with_suffix(".npz")) as arrays:
        return [arrays[key] for key in sorted(arrays) if key.startswith(f"{name}/")]


if __name__ == "__main__":
    np.savez_compressed(sys.argv[1], **record())

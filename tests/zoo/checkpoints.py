"""Quantized checkpoints from plain NumPy packers, with the real values that they stand for.

Where no zero point is 0, the packers give the words of AutoGPTQ 0.7.1 and AutoAWQ 0.2.9.
"""

import zlib

import numpy as np

from tests.zoo import gguf_files, references


def words(fields, bits):
    """Each row as int32 words, which hold a stream of fields from the lowest bit on."""
    stream = np.uint8(fields[..., None] >> np.arange(bits) & 1).reshape(len(fields), -1)
    return np.ascontiguousarray(np.packbits(stream, 1, "little")).view("<i4")


def _drawn(rng, shape, bits, size):
    codes = rng.integers(0, 2**bits, shape)
    zeros = rng.integers(0, 2**bits, (shape[0], -(-shape[1] // size)))
    # auto-round's scales have either sign.
    scales = np.float16(rng.normal(size=zeros.shape) / 2**bits / 4)
    return codes, zeros, scales


def gptq(rng, shape, bits=4, group_size=32, desc_act=False, checkpoint_format="gptq"):
    size = shape[1] if group_size < 0 else group_size
    (codes, zeros, scales), groups = _drawn(rng, shape, bits, size), np.arange(shape[1]) // size
    groups = rng.permutation(groups) if desc_act else groups
    held = {"qweight": words(codes, bits).T, "scales": scales.T, "g_idx": np.int32(groups)}
    held["qzeros"] = words(zeros.T - (checkpoint_format == "gptq"), bits)
    return held, np.float32(codes - zeros[:, groups]) * np.float32(scales[:, groups])


def awq(rng, shape, group_size=32):
    def packed(x):
        return words(x.reshape(len(x), -1, 4, 2).swapaxes(2, 3).reshape(x.shape), 4)

    codes, zeros, scales = _drawn(rng, shape, 4, group_size)
    held = {"qweight": packed(codes.T), "qzeros": packed(zeros.T), "scales": scales.T}
    zeros, scales = (x.repeat(group_size, 1) for x in (zeros, scales))
    return held, np.float32(codes - zeros) * np.float32(scales)


def fp8(rng, shape, weight_block_size=None, activation_scheme="dynamic", by_row=False):
    codes = (rng.normal(size=shape) * 50).astype("float8_e4m3fn")
    block = weight_block_size or (1 if by_row else shape[0], shape[1])
    scales = np.float32(rng.uniform(1e-3, 4e-3, -(-np.array(shape) // block)))
    each = scales.repeat(block[0], 0).repeat(block[1], 1)[: shape[0], : shape[1]]
    held = {"weight_scale_inv": scales} if weight_block_size else {"weight_scale": scales.squeeze()}
    held |= {"input_scale": np.float32(0.01)} if activation_scheme == "static" else {}
    return held | {"weight": codes}, np.float32(codes) * each


def compressed(rng, shape):
    codes, zeros, scales = _drawn(rng, shape, 4, 16)
    groups = rng.permutation(shape[1]) // 16
    held = {"weight_packed": words(codes, 4), "weight_zero_point": words(zeros.T, 4).T}
    held |= {"weight_scale": scales, "weight_shape": np.array(shape), "weight_g_idx": groups}
    return held, np.float32(codes - zeros[:, groups]) * np.float32(scales[:, groups])


_WEIGHTS = {"num_bits": 4, "symmetric": False, "strategy": "group", "group_size": 16}
_METHODS = {
    "gptq": (gptq, {"bits": 4, "group_size": 32}),
    "awq": (awq, {"bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}),
    "fp8": (fp8, {}),
    "compressed-tensors": (
        compressed,
        {
            "format": "pack-quantized",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": _WEIGHTS}},
        },
    ),
}


def quantized(method, case=None, **options):
    """A config, its tensors, and the float tensors that have the same values."""
    config, reals = references.stored(case)[:2] if case else gguf_files.llama(64)
    (pack, settings), tensors = _METHODS[method], dict(reals)
    for name, x in list(reals.items()):
        if x.ndim == 2 and any(part in name for part in (".layers.", ".layer.", ".h.")):
            turn = np.transpose if config["model_type"] == "gpt2" else np.asarray
            rng = np.random.default_rng(zlib.crc32(name.encode()))
            held, values = pack(rng, turn(tensors.pop(name)).shape, **options)
            reals[name] = np.ascontiguousarray(turn(values))
            owner = name.removesuffix("weight")
            tensors |= {owner + part: np.asarray(x, order="C") for part, x in held.items()}
    settings = {"quant_method": method, **settings, **options}
    return config | {"quantization_config": settings}, tensors, reals

"""Files of the integer LSTM."""

import numpy as np

from tests.interop.tflite_draws import case
from tests.interop.tflite_files import Tensor, constant


def lstm(f, x, cells, *features, width=None, power=-11, gain=1.0, **options):
    """`features` are "cifg", "peephole" and "norm". A `width` asks for a projection."""
    is_time_major = options.setdefault("time_major", False)
    batch, depth = x.shape[int(is_time_major)], x.shape[2]
    kept, has_norm = ["cifg" not in features, True, True, True], "norm" in features

    def weights(rows, columns, source):
        scale = f.scale(gain * 4e-4 / source.scale / np.sqrt(columns))
        return constant(f.values((rows, columns), "int8"), scale)

    def vector(type, most, scale):
        return constant(f.rng.integers(-most, most, cells).astype(type), scale)

    def of_gates(make, which=kept):
        return [make() if is_kept else None for is_kept in which]

    out, hidden = f.parameters(0.007), f.parameters(0.007)
    out, outputs = (out, width) if width else (hidden.like(), cells)
    state = Tensor("int8", out.scale, out.zero_point, shape=(batch, outputs))
    cell = Tensor("int16", 2.0**power, shape=(batch, cells))
    state.fields = cell.fields = {"is_variable": True}
    peepholes = [is_kept and "peephole" in features for is_kept in kept[:3]]
    projection = [None, None]
    if width:
        bias = constant(np.int32(f.rng.integers(-3000, 3000, width)), 1.0)
        projection = [
            constant(f.values((width, cells), "int8"), f.scale(0.003)),
            f.pick(bias, None),
        ]
    inputs = [
        x,
        *of_gates(lambda: weights(cells, depth, x)),
        *of_gates(lambda: weights(cells, outputs, out)),
        *of_gates(lambda: vector("int16", 2**15, f.scale(2e-5)), peepholes),
        *of_gates(lambda: vector("int32", 2**23 if has_norm else 4000, 1.0)),
        *projection,
        state,
        cell,
        *of_gates(lambda: vector("int16", 2**15, f.scale(5e-5)), np.logical_and(kept, has_norm)),
    ]
    inner = [*(Tensor("int16", f.scale(3e-4), shape=(0,)) for _ in range(4)), hidden]
    options |= {"fused_activation_function": "TANH", "intermediates": inner}
    return f.op("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, out, **options)


def several(f, *shape):
    """An input that is not one example."""
    like = f.parameters()
    return f.input(f.values(shape), like.scale, like.zero_point, shape=shape)


@case("int8")
def plain_lstm(f):
    lstm(f, f.x(30, 9), 20, cell_clip=f.pick(0.0, 1.3), gain=f.pick(1, 8))


@case("int8")
def full_lstm(f):
    options = {"cell_clip": 2.5, "proj_clip": f.pick(0.0, 0.4), "power": f.pick(-12, -13, -15)}
    lstm(f, f.x(30, 9), f.pick(16, 21), "peephole", "norm", width=f.pick(16, 5), **options)


@case("int8")
def time_major_lstm(f):
    x = several(f, 60, 3, 5)
    options = {"time_major": True, "power": f.pick(-9, -10, -14), "gain": f.pick(1, 30)}
    lstm(f, x, 12, "cifg", "peephole", width=f.pick(12, 7), **options)


@case("int8")
def stacked_lstms(f):
    x = several(f, 2, 25, 4)
    f.feeds[-1][0, :3] = x.zero_point  # the gates then have no variance
    y = lstm(f, x, 10, "cifg", "norm", gain=f.pick(0.01, 1, 30))
    y.shape = (2, 25, 10)
    lstm(f, y, 6, width=9)

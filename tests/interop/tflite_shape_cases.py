"""Files of the operators that resize, move and pick values."""

import numpy as np

from tests.interop.tflite_draws import ALL, EXAMPLES, case


@case(*ALL)
def resizes(f):
    x = f.x(5, 8, 6)
    modes = [{"align_corners": False}, {"align_corners": True}, {"half_pixel_centers": True}]
    for options in modes:
        for name in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"):
            f.op(name, [x, [f.pick(10, 13, 3, 1), f.pick(16, 12, 6, 21)]], **options)


@case("int8", "int16", "float32")
def moves(f):
    x = f.x(4, 6, 8)
    f.op("RESHAPE", [x, [-1, 3, 4]])
    f.op("RESHAPE", [x], new_shape=np.int32([1, -1]))
    f.op("SQUEEZE", [f.op("EXPAND_DIMS", [x, -2])], squeeze_dims=np.int32([-2]))
    f.op("TRANSPOSE", [x, [3, 0, 2, 1]])
    f.op("REVERSE_V2", [x, [2]])
    f.op("TILE", [x, [2, 1, 3, 1]])
    f.op("BROADCAST_TO", [x, [2, 3, 4, 6, 8]])
    f.op("CONCATENATION", [x, f.fixed(2, 4, 6, 8, like=x)], axis=0)
    f.op("PACK", [x, f.x(4, 6, 8, like=x)], axis=-2, values_count=2)
    f.op("UNPACK", [x], [x.like() for _ in range(4)], axis=1, num=4)
    f.op("SPLIT", [-1, x], [x.like(), x.like()], num_splits=2)
    f.op("SPLIT_V", [x, [1, -1, 2], 2], [x.like() for _ in range(3)], num_splits=3)
    widths = [[0, 0], [1, 2], [3, 0], [0, 1]]
    f.op("PAD", [x, widths])
    f.op("PADV2", [x, widths, f.fixed(1, like=x)])
    for mode in ("REFLECT", "SYMMETRIC"):
        f.op("MIRROR_PAD", [x, widths], mode=mode)
    for name in ("DEPTH_TO_SPACE", "SPACE_TO_DEPTH") * (f.type != "int16"):
        f.op(name, [x], block_size=2)
    blocks = f.op("SPACE_TO_BATCH_ND", [x, [2, 3], [[1, 1], [2, 1]]])
    f.op("BATCH_TO_SPACE_ND", [blocks, [3, 2], [[1, 2], [0, 1]]])


@case("int8", "int16", "float32")
def indexing(f):
    x, indices = f.x(4, 6, 8), f.input(np.int32(f.rng.integers(0, 4, (EXAMPLES, 4, 2))))
    f.op("SLICE", [x, [0, 1, 2, 0], [1, -1, 3, 5]])
    f.op("STRIDED_SLICE", [x, [0, 3, -2, 1], [1, 0, 9, 99], [1, -2, 1, 3]], shrink_axis_mask=4)
    masks = {"begin_mask": 4, "end_mask": 4, "ellipsis_mask": 1, "new_axis_mask": 2}
    f.op("STRIDED_SLICE", [x, [0, 0, 2], [0, 0, 3], [1, 1, -1]], **masks)
    f.op("STRIDED_SLICE", [x, [0, 1, 2, 3], [1, 2, 3, 4], [1] * 4], offset=True)
    f.op("GATHER", [x, [[5, 0], [1, 1]]], axis=-2)
    f.op("GATHER", [f.fixed(4, 3), indices], axis=0)
    f.op("GATHER", [x, indices], axis=3, batch_dims=2)
    f.op("GATHER_ND", [f.fixed(4, 5, 2), indices])
    on, off = (f.fixed(like=x) for _ in range(2))
    if f.type != "int16":
        f.op("ONE_HOT", [indices, 3, on, off], x.like(), axis=f.pick(-1, 1))
    corner = f.op(
        "CONCATENATION",
        [[0, 1], f.op("RESHAPE", [f.input(np.int32([[0, 1], [2, 2], [3, 0], [1, 4]])), [2]])],
        axis=0,
    )
    f.op("SLICE", [x, corner, [1, 2, 3, 4]])
    f.op("DYNAMIC_UPDATE_SLICE", [x, f.fixed(1, 2, 3, 4, like=x), corner])


@case("int8", "int16", "float32")
def open_picture(f):
    x = f.x(9, 12, 3)
    x.shape, x.fields = (1, 1, 1, 3), {"shape_signature": np.int32([-1, -1, -1, 3])}
    window = f.window(padding="SAME", stride_h=2)
    y = f.op("CONV_2D", [x, *f.layer(x, (4, 3, 3, 3), 0)], f.out(degree=2), **window)
    y = f.op("MAX_POOL_2D", [y], **window, filter_height=2, filter_width=3)
    f.op("MEAN", [y, [1, 2]], f.out(), keep_dims=False)


@case("float32")
def open_sequence(f):
    size = {"shape": (1, 1), "fields": {"shape_signature": np.int32([-1, -1])}}
    tokens = f.input(np.int32(f.rng.integers(0, 9, (EXAMPLES, 5))), **size)
    mask = f.input(np.float32(f.rng.random((EXAMPLES, 5)) < 0.8), **size)
    shape = f.op("SHAPE", [tokens], "int32", out_type=2)
    length = f.op("STRIDED_SLICE", [shape, [1], [2], [1]], shrink_axis_mask=1)
    places = f.op("GATHER", [f.fixed(16, 6), f.op("RANGE", [0, length, 1])], axis=0)
    x = f.op("ADD", [f.op("GATHER", [f.fixed(9, 6), tokens], axis=0), places])
    x = f.op("MUL", [x, f.op("EXPAND_DIMS", [mask, -1])])
    width = f.op(
        "DIV",
        [f.op("REDUCE_PROD", [f.op("SHAPE", [x], "int32", out_type=2), [0]], keep_dims=False), 3],
    )
    x = f.op("RESHAPE", [x, f.op("PACK", [1, width, 3], axis=0, values_count=3)])
    x = f.op("FULLY_CONNECTED", [x, *f.layer(x, (4, 3), 0)], keep_num_dims=True)
    f.op("DIV", [f.op("BATCH_MATMUL", [x, x], adj_y=True), f.op("CAST", [length], "float32")])


@case("float32")
def shapes(f):
    x = f.x(4, 6)
    shape = f.op("SHAPE", [x], "int32", out_type=2)
    rows, columns = (
        f.op("STRIDED_SLICE", [shape, [i], [i + 1], [1]], shrink_axis_mask=1) for i in (1, 2)
    )
    half = f.op("DIV", [f.op("MUL", [rows, columns]), 2])
    target = f.op("PACK", [1, half, 2], axis=0, values_count=3)
    f.op("ADD", [f.op("RESHAPE", [x, target]), f.op("FILL", [target, np.float32(3)], "float32")])
    steps = f.op("RANGE", [f.op("RANK", [x], "int32"), columns, 2])
    f.op("GATHER", [x, steps], axis=2)
    f.op("BROADCAST_TO", [x, f.op("BROADCAST_ARGS", [shape, [3, 1, 1]])])

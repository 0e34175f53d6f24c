"""Files with sparse weights."""

import dataclasses

import numpy as np
import tflite

from tests.interop.tflite_draws import case
from tests.interop.tflite_files import Tensor, constant


def sparse(dense, levels, blocks=(), order=None, index_type="int32", **parameters):
    """`levels` has "d" or "s" for each level in its order, and `blocks` has (axis, size) pairs."""
    sizes, rank = dict(blocks), dense.ndim
    split = dense.reshape(
        [
            n
            for a, size in enumerate(dense.shape)
            for n in (size // sizes.get(a, 1), sizes.get(a, 1))
        ]
    )
    inner = [2 * a + 1 for a in sizes]
    unit = [2 * a + 1 for a in range(rank) if a not in sizes]
    tree = split.transpose(*range(0, 2 * rank, 2), *inner, *unit)
    order = order or range(rank + len(sizes))
    nodes, metadata = [tree.reshape(tree.shape[: len(order)]).transpose(order)], []
    for level in levels:
        size = len(nodes[0])
        kept = [[i for i in range(size) if level == "d" or node[i].any()] for node in nodes]
        nodes = [node[i] for node, indices in zip(nodes, kept, strict=True) for i in indices]
        fields = {"dense_size": size}
        if level == "s":
            kind, fields = (
                f"{index_type.title()}Vector",
                {"format": tflite.DimensionType.SPARSE_CSR},
            )
            vectors = np.cumsum([0, *map(len, kept)]), np.concatenate(kept)
            for name, values in zip(("array_segments", "array_indices"), vectors, strict=True):
                fields[f"{name}_type"] = getattr(tflite.SparseIndexVector, kind)
                fields[name] = kind, {"values": values.astype(index_type)}
        metadata.append(("DimensionMetadata", fields))
    fields = {"traversal_order": np.int32(order), "dim_metadata": metadata}
    fields["block_map"] = np.int32(list(sizes)) if sizes else None
    return dataclasses.replace(
        constant(np.array(nodes, dense.dtype), **parameters),
        shape=dense.shape,
        fields={"sparsity": ("SparsityParameters", fields)},
    )


def pruned(f, shape, block, type=None):
    """Values of which most blocks along the last axis are 0."""
    is_kept = f.rng.random((*shape[:-1], shape[-1] // block)) < 0.4
    is_kept.flat[0] = True
    values = f.values(shape, type)
    return np.where(is_kept.repeat(block, -1), values, values.dtype.type(0))


@case("int8", "float32")
def densified_weights(f):
    x, scale = f.x(5, 5, 8), f.scale(0.002) if f.has_codes else None
    forms = [
        ("ddds", (), None, "int32"),
        ("sdsd", (), (3, 1, 0, 2), "uint8"),
        ("dddsdd", ((0, 2), (3, 4)), None, "uint16"),
        ("ssssd", ((3, 2),), (1, 0, 3, 2, 4), "int32"),
    ]
    bias = constant(np.int32([9, 0, -99, 4, 0, 1]), x.scale * scale) if scale else f.values(6)
    for form in forms:
        w = sparse(pruned(f, (6, 2, 3, 8), 4), *form, scale=scale)
        dense = f.op("DENSIFY", [w], dataclasses.replace(w.like(), shape=w.shape))
        f.op("CONV_2D", [x, dense, bias], f.out(degree=2), **f.window())
    if not f.has_codes:
        w = sparse(np.float16(pruned(f, (6, 8), 1)), "ds")
        half = f.op("DENSIFY", [w], Tensor("float16", shape=w.shape))
        f.op("FULLY_CONNECTED", [x, f.op("DEQUANTIZE", [half], "float32"), bias], **f.fused())


@case("int8")
def block_sparse_layers(f):
    x = f.x(40, 48)
    for count, options in [(None, f.fused()), (9, {"keep_num_dims": True})]:
        scale = f.scale(0.1, count)
        w = sparse(pruned(f, (9, 48), 16) // 40, "dsd", ((1, 16),), scale=scale)
        bias = constant(np.int32(f.rng.integers(-300, 300, 9)), x.scale * scale)
        f.op("FULLY_CONNECTED", [x, w, bias], f.out(0.1, 2), **options)


@case("float32")
def sparse_layers(f):
    x, bias = f.x(7, 32), f.values(9)
    f.op("FULLY_CONNECTED", [x, sparse(pruned(f, (9, 32), 1), "ds"), bias], **f.fused())
    w = sparse(pruned(f, (9, 32), 4), "dsd", ((1, 4),))
    f.op("FULLY_CONNECTED", [x, w, bias], **f.fused())
    for is_asymmetric in (False, True):
        w = sparse(
            pruned(f, (9, 32), 16, "int8").clip(-127), "dsd", ((1, 16),), scale=f.scale(0.01)
        )
        f.op("FULLY_CONNECTED", [x, w, bias], asymmetric_quantize_inputs=is_asymmetric)

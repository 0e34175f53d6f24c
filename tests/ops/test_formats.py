"""Every op but the contractions, on each format, against the same op on real values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jqnn
from jqnn import QParams, ops, testing
from tests import reference

SHAPE = (2, 4, 5, 3)
PADS = [(0, 0), (1, 2), (0, 1), (1, 0)]
PICKS = np.int32([2, 0, 2, 1]).reshape(1, 1, 1, 4)
slow = pytest.mark.thorough


def pool(x, reduce, padding=((0, 0), (0, 0))):
    return reference.pool(x, reduce, (2, 2), (2, 2), padding)


def uneven(x, reduce):
    """Adaptive pooling of 4 x 5 to 2 x 2."""
    return np.stack([reduce(x[:, :, a:b].reshape(2, 2, 6, 3), 2) for a, b in ((0, 3), (2, 5))], 2)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def rms_norm(x):
    return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 0.1)


def activation(name, function, *arguments):
    op = getattr(ops, name)
    return name, (lambda q, **out: op(q, *arguments, **out), lambda x: function(np.float32(x)))


COMPUTING = dict(
    [
        activation("relu", lambda x: np.maximum(x, 0)),
        activation("relu6", lambda x: np.clip(x, 0, 6)),
        activation("clip", lambda x: np.clip(x, -0.4, 0.9), -0.4, 0.9),
        activation("leaky_relu", lambda x: np.maximum(x, 0.3 * x), 0.3),
        activation("prelu", lambda x: np.maximum(x, 0.2 * x), [0.2] * 3),
        activation("elu", lambda x: np.where(x > 0, x, np.expm1(x))),
        activation("gelu", jax.nn.gelu, True),
        activation("silu", lambda x: x / (1 + np.exp(-x))),
        activation("sigmoid", lambda x: 1 / (1 + np.exp(-x))),
        activation("tanh", np.tanh),
        activation("hardswish", lambda x: x * np.clip(x + 3, 0, 6) / 6),
        activation("elementwise", np.sin, jnp.sin),
        activation("softmax", softmax),
    ],
    add=(lambda q, **out: ops.add(q, q[0], **out), lambda x: x + x[0]),
    subtract=(lambda q, **out: ops.subtract(q, q[0], **out), lambda x: x - x[0]),
    multiply=(lambda q, **out: ops.multiply(q, q[0], **out), lambda x: x * x[0]),
    concatenate=(lambda q, **out: ops.concatenate([q, q], 3, **out), lambda x: np.tile(x, 2)),
    rms_norm=(lambda q, **out: ops.rms_norm(q, epsilon=0.1, **out), rms_norm),
    layer_norm=(
        lambda q, **out: ops.layer_norm(q, epsilon=0.1, **out),
        lambda x: rms_norm(x - x.mean(-1, keepdims=True)),
    ),
    resize=(
        lambda q, **out: ops.resize(q, (4, 9), method="linear", coordinates="align_corners", **out),
        lambda x: (x[:, :, np.arange(9) // 2] + x[:, :, np.arange(1, 10) // 2]) / 2,
    ),
    mean=(lambda q, **out: ops.mean(q, 2, **out), lambda x: x.mean(2)),
    avg_pool=(lambda q, **out: ops.avg_pool(q, 2, **out), lambda x: pool(x, np.mean)),
    adaptive_avg_pool=(
        lambda q, **out: ops.adaptive_avg_pool(q, 2, **out),
        lambda x: uneven(x, np.mean),
    ),
    global_avg_pool=(ops.global_avg_pool, lambda x: x.mean((1, 2))),
)
MOVING = {
    "reshape": (lambda q: ops.reshape(q, (8, 15)), lambda x: x.reshape(8, 15)),
    "transpose": (ops.transpose, np.transpose),
    "squeeze": (lambda q: ops.squeeze(q[..., :1]), lambda x: x[..., 0]),
    "expand_dims": (lambda q: ops.expand_dims(q, 4), lambda x: x[..., None]),
    "broadcast_to": (lambda q: ops.broadcast_to(q, (2, *SHAPE)), lambda x: np.stack([x, x])),
    "flip": (lambda q: ops.flip(q, (0, 3)), lambda x: x[::-1, ..., ::-1]),
    "split": (lambda q: ops.split(q, [1], 3)[1], lambda x: x[..., 1:]),
    "take": (lambda q: ops.take(q, [3, 0], 1), lambda x: x[:, [3, 0]]),
    "take_along_axis": (lambda q: ops.take_along_axis(q, PICKS), lambda x: x[..., PICKS.ravel()]),
    "embedding": (lambda q: ops.embedding(q[0, 0], [[4, 1]]), lambda x: x[0, 0][None, [4, 1]]),
    "pad": (lambda q: ops.pad(q, PADS), lambda x: np.pad(x, PADS)),
    "sort": (ops.sort, np.sort),
    "top_k": (
        lambda q: ops.top_k(q, jnp.asarray(2) + 0, max_k=3)[0],
        lambda x: -np.sort(-x) * [1, 1, 0],
    ),
    "argsort": (ops.argsort, lambda x: np.argsort(x, kind="stable")),
    "argmax": (ops.argmax, lambda x: x.argmax(-1)),
    "argmin": (ops.argmin, lambda x: x.argmin(-1)),
    "max_pool": (
        lambda q: ops.max_pool(q, 2, padding=1),
        lambda x: pool(x, np.nanmax, [(1, 1)] * 2),
    ),
    "adaptive_max_pool": (lambda q: ops.adaptive_max_pool(q, 2), lambda x: uneven(x, np.max)),
    "global_max_pool": (ops.global_max_pool, lambda x: x.max((1, 2))),
}
ACROSS_SPACE = [name for name in (*COMPUTING, *MOVING) if name.endswith(("pool", "mean"))]


def test_the_tables_leave_no_op_out():
    contractions = {"linear", "dot_general", "einsum", "conv", "conv_transpose"}
    contractions |= {"quantized_dot_general"}
    functions = {name for name in ops.__all__ if callable(getattr(ops, name))}
    assert functions - contractions == {*COMPUTING, *MOVING}


def reals(y):
    return np.asarray(jqnn.dequantize(y) if isinstance(y, jqnn.QTensor) else y, np.float64)


def tensor(rng, dtype, **granularity):
    x = rng.normal(size=SHAPE).astype("float32")
    return jqnn.quantize(x, jqnn.choose_qparams(x, dtype, **granularity))


@pytest.mark.sampled(quick=0, thorough=3)
@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("int4", "nf4"),
        pytest.param("nf4", None, marks=slow),
        pytest.param("uint2", "uint4", marks=slow),
        pytest.param("fp8", "int2", marks=slow),
        pytest.param("mxfp4", "e5m2", marks=slow),
        pytest.param("int8", "float4_e2m1fn", marks=slow),
    ],
)
def test_ops_that_compute(source, target, rng):
    q = tensor(rng, source)
    out = target and jqnn.choose_qparams([-1.37, 2.71], target)
    names = [name for name in COMPUTING if not (source == "mxfp4" and name in ACROSS_SPACE)]
    found = jax.jit(lambda q: {name: COMPUTING[name][0](q, out_qparams=out) for name in names})(q)
    for name, y in found.items():
        expected = np.asarray(COMPUTING[name][1](reals(q)), np.float32)
        if out is None:
            np.testing.assert_allclose(y, expected, atol=1e-5, err_msg=name)
            continue
        assert (y.dtype, y.shape) == (out.dtype, expected.shape), name
        if name == "softmax" and q.qparams.format.is_integer and out.format.is_integer:
            testing.assert_within_steps(jqnn.quantize(expected, out), y)  # the runtime's kernel
            continue
        # Beside a tie, either neighbour is right.
        low, high = (reals(jqnn.quantize(expected + slack, out)) for slack in (-1e-4, 1e-4))
        assert np.all((low <= reals(y)) & (reals(y) <= high)), name


@pytest.mark.sampled(quick=0, thorough=2)
@pytest.mark.parametrize(
    ("dtype", "granularity"),
    [
        ("float4_e2m1fn", {"axis": -1}),
        pytest.param("int4", {"axis": -1, "block_size": 2}, marks=slow),
        pytest.param("uint2", {}, marks=slow),
        pytest.param("nf4", {}, marks=slow),
        pytest.param("fp8", {}, marks=slow),
    ],
)
def test_ops_that_move(dtype, granularity, rng):
    q = tensor(rng, dtype, **granularity)
    names = [name for name in MOVING if not ("block_size" in granularity and name in ACROSS_SPACE)]
    found = jax.jit(lambda q: {name: MOVING[name][0](q) for name in names})(q)
    for name, y in found.items():
        np.testing.assert_array_equal(reals(y), MOVING[name][1](reals(q)), err_msg=name)
        assert name.startswith("arg") or y.dtype == q.dtype


@pytest.mark.parametrize("name", ACROSS_SPACE)
def test_windows_across_blocks_are_refused(name, rng):
    with pytest.raises(ValueError, match=r"q must have the same parameters.*mxfp8"):
        (COMPUTING | MOVING)[name][0](tensor(rng, "mxfp8"))


def region(out):
    def fn(q):
        x = jqnn.dequantize(q)
        y = jqnn.fake_quantize(-x[:, ::-1], out)
        return jqnn.quantize(jax.nn.relu(y + x), out)

    return fn


@pytest.mark.thorough
def test_integerize_takes_narrow_integers(rng):
    q, fn = tensor(rng, "uint4"), region(QParams(0.4, -1, "int4"))
    on_integers = jax.jit(jqnn.integerize(fn, strict=True))
    testing.assert_within_steps(fn(q), on_integers(q))
    testing.assert_runs_on_integers(on_integers, q)


@pytest.mark.parametrize(("source", "target"), [("nf4", "int8"), ("int8", "float8_e5m2")])
def test_integerize_leaves_other_formats_as_they_are(source, target, rng):
    q, fn = tensor(rng, source), region(QParams(0.5, dtype=target))
    testing.assert_equal(jax.jit(fn)(q), jax.jit(jqnn.integerize(fn))(q))
    message = f"{source if target == 'int8' else target} codes"
    with pytest.raises(ValueError, match=f"{message} are not integers"):
        jqnn.integerize(fn, strict=True)(q)
    with pytest.raises(AssertionError, match=message):
        testing.assert_runs_on_integers(
            lambda: ops.add(q, q, out_qparams=QParams(1.0, dtype=target))
        )

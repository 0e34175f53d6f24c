"""The workloads in jqnn."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jqnn
from _speed.networks import SLOPE, Conv, Linear
from _speed.on_jax import compiled, language_call, network, noise, text_inputs
from _speed.worker import Ready, Setting
from _speed.workloads import (
    MAPPED,
    ONNX_FILE,
    PROMPT,
    TEXT_FILE,
    TFLITE_FILE,
    Language,
    Layer,
    Mapped,
    Model,
)
from jqnn import interop, ops, zoo
from jqnn.data.pictures import Preprocessing, find_pictures

_ready = functools.partial(Ready, f"jqnn {jqnn.__version__}")
_CLS, _SEP = 101, 102  # the tokens around each text of a BERT


def native(workload: Any, setting: Setting, recipe: str | None = None) -> Ready:
    if isinstance(workload, Layer):
        function, operands = _layer(workload)
        return _ready(lambda: compiled(function, *operands))
    if isinstance(workload, Mapped):
        function, sets, axes = _mapped(workload)
        stacked = [
            parts[0] if axis is None else jax.tree.map(lambda *x: jnp.stack(x), *parts)
            for axis, parts in zip(axes, zip(*sets, strict=True), strict=True)
        ]
        return _ready(lambda: compiled(jax.vmap(function, axes), *stacked))
    recipe = recipe or workload.recipe
    file = setting.kept(
        f"{recipe}.jqnn", lambda new: jqnn.save(_quantized(workload, setting, recipe), new)
    )
    model = jqnn.load(file)
    if isinstance(workload, Model):
        inputs = (noise(workload.shape),)
    elif workload.job == "call":
        model, inputs = model if workload.onnx else model["score"], text_inputs(workload)
    else:
        return _ready(lambda: language_call(model, workload))
    return _ready(lambda: _plain_call(model, *inputs))


def one_by_one(workload: Mapped, _: Setting) -> Ready:
    function, sets, _ = _mapped(workload)
    each = jax.jit(function)
    return _ready(lambda: lambda: jax.block_until_ready([each(*operands) for operands in sets]))


def from_onnx(workload: Model, setting: Setting) -> Ready:
    return _imported(interop.from_onnx, ONNX_FILE, workload, setting)


def from_tflite(workload: Model, setting: Setting) -> Ready:
    return _imported(interop.from_tflite, TFLITE_FILE, workload, setting)


def _imported(read: Callable[..., Any], file: str, workload: Model, setting: Setting) -> Ready:
    pictures = jnp.asarray(np.random.default_rng(0).integers(0, 256, workload.shape, np.uint8))
    return _ready(lambda: _plain_call(read(setting.data / file), pictures))


def _plain_call(qmodel: jqnn.QModel, *inputs: jax.Array) -> Callable[[], object]:
    return lambda: jax.block_until_ready(qmodel(*inputs))


def _quantized(workload: Model | Language, setting: Setting, recipe: str) -> Any:
    # Only `auto` chooses types by the data, so one example is enough for the others.
    count = 8 if recipe == "auto" else 1
    if isinstance(workload, Model):
        shape = (count, *workload.shape[1:])
        x = _examples(setting.data, shape) if recipe == "auto" else noise(shape)
        return jqnn.quantize_model(network(workload), [x], recipe)
    model = zoo.load(workload.name)
    windows = np.array(model.tokenizer.windows(setting.data / TEXT_FILE, len(PROMPT), count))
    if not workload.onnx:
        return zoo.quantize(model, windows, recipe)
    windows[:, 0], windows[:, -1] = _CLS, _SEP
    return jqnn.quantize_model(model, [text_inputs(workload, windows)], recipe)


def _examples(data: Path, shape: tuple[int, ...]) -> np.ndarray:
    """Real ones. A network gives nearly one output for all noise, and `auto` would repair that."""
    if len(shape) == 5:
        voxels = np.load(data / "modelnet10_30.npz")["x_train"]
        return np.float32(voxels[:: len(voxels) // shape[0]][: shape[0]]).reshape(shape)
    files = find_pictures(data / "imagenet")
    prepared = Preprocessing(shape[1:3], mean=(0.45,) * 3, std=(0.225,) * 3)
    return np.stack([*map(prepared, files[:: len(files) // shape[0]][: shape[0]])])


def _layer(layer: Layer, seed: int = 0) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    random, op, rank = np.random.default_rng(seed), layer.op, len(layer.shape) - 2
    zero = 3 + 128 * (layer.dtype == "uint8")
    codes = random.integers(0, 256, layer.shape, np.uint8).view(layer.dtype)
    codes = np.moveaxis(codes, -1, 1) if layer.channels_first else codes
    x = jqnn.QTensor(codes, jqnn.QParams(0.02, zero, layer.dtype))
    out = jqnn.QParams(0.05 + seed / 100, zero, layer.dtype)
    if op == "top_k":
        return lambda x: ops.top_k(x, 50), (x,)
    if op == "sort":
        return lambda x: ops.top_k(x, 0), (x,)
    if op == "leaky_relu":
        return lambda x, out: ops.leaky_relu(x, SLOPE, out_qparams=out), (x, out)

    match op:
        case Linear():
            shape, function = (op.inputs, op.outputs), ops.linear
        case Conv():
            shape = (*[op.size] * rank, op.inputs // op.groups, op.outputs)
            function = functools.partial(
                ops.conv_transpose if op.is_transposed else ops.conv,
                strides=op.stride,
                padding="SAME" if op.is_transposed else op.padding,
                groups=op.groups,
                channels_first=layer.channels_first,
            )
    reals = random.standard_normal(shape, np.float32) / np.float32(np.prod(shape[:-1]) ** 0.5)
    w = jqnn.quantize(reals, jqnn.choose_qparams(reals, symmetric=True, axis=-1))
    w = w.transpose(rank + 1, rank, *range(rank)) if layer.channels_first else w
    operands = (x, w, noise((op.outputs,)), out)
    return lambda x, w, bias, out: function(x, w, bias, out_qparams=out), operands


def _mapped(workload: Mapped) -> tuple[Callable[..., Any], list[Any], tuple[int | None, ...]]:
    """The function, the operands of each call, and which of them differ."""
    index = {"inputs": 0, "weights": 1, "scales": 3}[workload.over]
    function, first = _layer(workload.layer)
    varying = (_layer(workload.layer, seed)[1][index] for seed in range(MAPPED))
    sets = [jax.device_put((*first[:index], own, *first[index + 1 :])) for own in varying]
    return function, sets, tuple(0 if place == index else None for place in range(len(first)))

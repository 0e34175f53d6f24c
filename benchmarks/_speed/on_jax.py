"""The workloads in plain Flax: in floats, and as Qwix quantizes them."""

import functools
import importlib.metadata
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from _speed.networks import SLOPE, Conv, Head, Linear, MaxPool, Residual
from _speed.rounds import Call, generating
from _speed.worker import Ready, Setting
from _speed.workloads import PROMPT, TOP_K, Language, Layer, Model
from jqnn import zoo

_ACTIVATIONS = {
    None: lambda x: x,
    "relu": nnx.relu,
    "relu6": nnx.relu6,
    "leaky_relu": functools.partial(nnx.leaky_relu, negative_slope=SLOPE),
}
_PLAIN_OPS = {
    "top_k": lambda x: lax.top_k(x, 50),
    "sort": lambda x: lax.sort_key_val(x, lax.broadcasted_iota(jnp.int32, x.shape, 1)),
    "leaky_relu": _ACTIVATIONS["leaky_relu"],
}


class Network(nnx.Module):
    def __init__(self, layers: tuple[Any, ...], rank: int, rngs: nnx.Rngs) -> None:
        self.layers = layers
        self.parts = nnx.List([_part(layer, rank, rngs) for layer in layers])

    def __call__(self, x: Array) -> Array:
        for layer, part in zip(self.layers, self.parts, strict=True):
            rank = x.ndim - 2
            match layer:
                case Residual():
                    x = part[0](x) + part[1](x)
                case MaxPool(size, stride, padding):
                    x = nnx.max_pool(x, (size,) * rank, (stride,) * rank, [(padding,) * 2] * rank)
                case Head(averages):
                    x = x.mean(range(1, rank + 1)) if averages else x.reshape(x.shape[0], -1)
                case _:
                    x = part(x)
            x = _ACTIVATIONS[getattr(layer, "activation", None)](x)
        return x


def _part(layer: Any, rank: int, rngs: nnx.Rngs) -> Any:
    def drawn(_: Any, shape: tuple[int, ...], dtype: Any) -> Array:
        return jnp.asarray(noise(shape) * (2 / np.prod(shape[:-1])) ** 0.5, dtype)

    shared = {"rngs": rngs, "kernel_init": drawn, "bias_init": lambda _, s, __: noise(s) / 10}
    match layer:
        case Conv(inputs, outputs, size, stride, is_transposed=True):
            return nnx.ConvTranspose(inputs, outputs, (size,) * rank, (stride,) * rank, **shared)
        case Conv(inputs, outputs, size, stride):
            geometry = {"padding": layer.padding, "feature_group_count": layer.groups}
            return nnx.Conv(inputs, outputs, (size,) * rank, stride, **geometry, **shared)
        case Linear(inputs, outputs):
            return nnx.Linear(inputs, outputs, **shared)
        case Residual(main, shortcut):
            return nnx.List([Network(main, rank, rngs), Network(shortcut, rank, rngs)])
    return None


def noise(shape: tuple[int, ...]) -> Array:
    return jnp.asarray(np.random.default_rng(shape).standard_normal(shape, np.float32))


def network(workload: Model) -> Network:
    return Network(workload.layers, len(workload.shape) - 2, nnx.Rngs(0))


def compiled(function: Callable[..., Any], *args: Any) -> Callable[[], object]:
    """A call whose arguments are on the device, and already flat."""
    leaves, structure = jax.tree.flatten(jax.device_put(args))
    flat = jax.jit(lambda leaves: function(*structure.unflatten(leaves)))
    return lambda: jax.block_until_ready(flat(leaves))


def text_inputs(workload: Language, tokens: Any = (PROMPT,)) -> tuple[Array, ...]:
    """An encoder also takes a mask."""
    tokens = jnp.asarray(np.int32(tokens))
    return (tokens, jnp.ones_like(tokens)) if workload.onnx else (tokens,)


def language_call(model: Any, workload: Language) -> Call:
    if workload.job == "call":
        return compiled(lambda model, *x: model(*x), model, *text_inputs(workload))
    prompt = np.int32(PROMPT)
    return generating(workload, lambda count: zoo.generate(model, prompt, count, top_k=TOP_K))


def _narrowed(tree: Any) -> Any:
    """Accelerators run floats in bfloat16."""
    dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    return jax.tree.map(lambda x: x.astype(dtype), tree)


def in_floats(workload: Any, _: Setting) -> Ready:
    version = f"JAX {jax.__version__}"
    if isinstance(workload, Language):
        model = _narrowed(zoo.load(workload.name))
        return Ready(version, lambda: language_call(model, workload))
    x = _narrowed(noise(workload.shape))
    if isinstance(workload, Layer):
        if isinstance(workload.op, str):
            return Ready(version, lambda: compiled(_PLAIN_OPS[workload.op], x))
        workload = Model(workload.shape, (workload.op,))
    model = _narrowed(network(workload))
    return Ready(version, lambda: compiled(lambda model, x: model(x), model, x))


def in_qwix(workload: Model | Language, _: Setting) -> Ready:
    import _qwix
    import qwix

    version = f"Qwix {importlib.metadata.version('qwix')}"
    if isinstance(workload, Language):
        method = "__call__" if workload.job == "call" else "step"
        model = _qwix.quantized(zoo.load(workload.name), "qwix-w8a8", method)
        return Ready(version, lambda: language_call(model, workload))
    x, rule = noise(workload.shape), qwix.QuantizationRule(weight_qtype="int8", act_qtype="int8")
    model = qwix.quantize_model(network(workload), qwix.PtqProvider([rule]), x[:1])
    return Ready(version, lambda: compiled(lambda model, x: model(x), model, x))

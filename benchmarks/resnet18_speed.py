"""Time ResNet-18 in jqnn, float JAX and ONNX Runtime's own int8, in one run on pinned cores."""

import argparse
import functools
import tempfile
from pathlib import Path
from typing import Any

import _timing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cores", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    _timing.pin(options.cores)

    import _onnx_resnet
    import jax
    import numpy as np
    import onnxruntime
    from flax import nnx

    import jqnn
    import jqnn.zoo

    model = jqnn.zoo.load("timm/resnet18.a1_in1k")
    # The time of integer arithmetic does not depend on the values, so noise serves as pictures.
    pictures = np.random.default_rng(0).normal(size=(16, 224, 224, 3)).astype(np.float32)
    qmodel = jqnn.quantize_model(model, [pictures])
    with tempfile.TemporaryDirectory() as folder:
        session = _onnx_resnet.int8_session(model, [pictures], Path(folder), options.cores)

    graphdef, state = nnx.split(model)
    weights, structure = jax.tree.flatten(state)
    apply = jax.jit(lambda w, x: nnx.merge(graphdef, structure.unflatten(w))(x))
    first = pictures.transpose(0, 3, 1, 2).copy()
    qmodel_first = jqnn.quantize_model(lambda x: _channels_first(model, x), [first])

    def finished(function: Any, *args: Any) -> Any:
        return lambda: jax.block_until_ready(function(*args))

    print(
        f"{_timing.processor()}, {options.cores} pinned core(s), median of {options.rounds} rounds"
    )
    print(f"JAX {jax.__version__}, ONNX Runtime {onnxruntime.__version__}\n")
    print("| Batch | Model | ms | Times as fast as float | Time against ONNX Runtime |")
    print("|---|---|---|---|---|")
    for batch in (1, 16):
        x, x_first = jax.device_put((pictures[:batch], first[:batch]))
        calls = {
            "float32 JAX": finished(apply, weights, x),
            "ONNX Runtime int8": functools.partial(session.run, None, {"x": first[:batch]}),
            "jqnn": finished(qmodel, x),
            "`jax.jit(qmodel)`": finished(jax.jit(qmodel), x),
            "jqnn, written channels-first": finished(qmodel_first, x_first),
        }
        ms = _timing.median_ms(calls, options.rounds)
        for name, own in ms.items():
            ratios = f"{ms['float32 JAX'] / own:.2f} | {own / ms['ONNX Runtime int8']:.2f}"
            print(f"| {batch} | {name} | {own:.1f} | {ratios} |")


def _channels_first(model: Any, x: Any) -> Any:
    """The same network as a port from PyTorch would write it: every tensor is NCHW."""
    import jax
    from jax import lax

    def conv(x: Any, layer: Any, norm: Any) -> Any:
        kernel = layer.kernel[...].transpose(3, 2, 0, 1)
        y = lax.conv_general_dilated(x, kernel, (layer.strides,) * 2, [(layer.padding,) * 2] * 2)
        mean, var, scale, bias = (
            v[...].reshape(1, -1, 1, 1) for v in (norm.mean, norm.var, norm.scale, norm.bias)
        )
        return (y - mean) * lax.rsqrt(var + norm.epsilon) * scale + bias

    x = jax.nn.relu(conv(x, model.conv1, model.bn1))
    padding = ((0, 0), (0, 0), (1, 1), (1, 1))
    x = lax.reduce_window(x, -float("inf"), lax.max, (1, 1, 3, 3), (1, 1, 2, 2), padding)
    for block in (*model.layer1, *model.layer2, *model.layer3, *model.layer4):
        y = conv(jax.nn.relu(conv(x, block.conv1, block.bn1)), block.conv2, block.bn2)
        x = jax.nn.relu(y + (conv(x, *block.downsample) if block.downsample else x))
    return model.fc(x.mean((2, 3)))


if __name__ == "__main__":
    main()

"""Writes the samples of a new format version. Those of a released one are never written again.

python -m tests.graph.released FOLDER

A name that starts with "float" marks a model whose last bits may depend on the CPU.
"""

import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy
from onnxruntime.quantization import QuantFormat

import jqnn
from jqnn import interop, zoo
from tests import language, models, transformers
from tests.graph import exchange
from tests.interop import onnx_files
from tests.interop.tflite_draws import Draw

_FORMATS = ("int4", "uint2", "nf4", "float8_e5m2", "mxfp4", "mxfp8")


def _every_format(x):
    return sum(x @ models.weight(seed, 40, 4) for seed in range(len(_FORMATS)))


def _quantized(folder):
    rows, tokens = models.normal(0, 64, 40), transformers.tokens(8, 8)
    narrow = {"default": {"weights": {"bits": 3}, "equalize": True}}
    args = (rows[:, :16],)
    exchange.write(folder, "narrow", jqnn.quantize_model(models.mlp, [args], narrow), args)
    exchange.write(
        folder, "float-dynamic", jqnn.quantize_model(models.mlp, [args], "w4a8-dynamic"), args
    )
    rules = [{"match": f"linear_{i}", "weights": {"dtype": d}} for i, d in enumerate(_FORMATS)]
    default = {"activations": {"mode": "float"}, "weights": {"block_size": 32}, "rescale": "awq"}
    qmodel = jqnn.quantize_model(_every_format, [rows], {"default": default, "rules": rules})
    exchange.write(folder, "float-formats", qmodel, (rows,))
    qmodel = jqnn.quantize_model(
        transformers.scanned, [tokens], "w4", variables=transformers.weights()
    )
    exchange.write(folder, "float-scanned", qmodel, (tokens,))
    text = language.tokenizer().encode(language.TEXT)[:16].reshape(4, 4)
    entries = zoo.quantize(language.gpt2(depth=1, width=16), text, "w8")
    exchange.write(folder, "float-entry-points", entries, (text,))


def _imported(folder, scratch):
    x = models.normal(0, 4, 3, 16, 16)
    file = onnx_files.quantized_by_runtime(
        onnx_files.cnn(scratch / "a.onnx"), scratch / "b.onnx", [x], quant_format=QuantFormat.QDQ
    )
    exchange.write(folder, "onnx", interop.from_onnx(file), (x[:1],))
    draw = Draw("int8", 0)
    x = draw.x(3, 3, 2)
    y = draw.op("CONV_2D", [x, *draw.layer(x, (2, 2, 2, 2), 0)], **draw.window(padding="SAME"))
    draw.op("ADD", [y, y])
    qmodel = interop.from_tflite(draw.write(scratch / "a.tflite"))
    exchange.write(folder, "tflite", qmodel, tuple(draw.feeds))


def _checkpoint(folder, scratch):
    tensors = {"fc.weight": models.normal(0, 4, 200), "conv.weight": models.normal(1, 4, 2, 3, 3)}
    safetensors.numpy.save_file({**tensors, "step": np.arange(3)}, scratch / "source")
    jqnn.quantize_checkpoint(scratch / "source", folder / "checkpoint.safetensors")
    np.savez(folder / "checkpoint.out.npz", **checkpoint_values(folder))


def checkpoint_values(folder):
    loaded = jqnn.load_checkpoint(folder / "checkpoint.safetensors")
    return {k: jqnn.dequantize(x) if isinstance(x, jqnn.QTensor) else x for k, x in loaded.items()}


if __name__ == "__main__":
    (target := Path(sys.argv[1])).mkdir()
    exchange.save(target)
    _quantized(target)
    with tempfile.TemporaryDirectory() as temporary:
        _imported(target, Path(temporary))
        _checkpoint(target, Path(temporary))
    print(f"wrote {target} with JAX {jax.__version__}")

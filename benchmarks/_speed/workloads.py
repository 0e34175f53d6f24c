"""What is timed. An engine is a module of this package, a function in it, and its options."""

from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from _speed import networks
from _speed.networks import Conv, Linear

PRESETS = tuple(sorted(f.stem for f in (Path(__file__).parents[2] / "configs").glob("*.yaml")))
ENGINES = MappingProxyType(
    {
        "jqnn": "on_jqnn.native",
        "jqnn, from ONNX": "on_jqnn.from_onnx",
        "jqnn, from TFLite": "on_jqnn.from_tflite",
        "jqnn, one by one": "on_jqnn.one_by_one",
        "float JAX": "on_jax.in_floats",
        "Qwix": "on_jax.in_qwix",
        "ONNX Runtime": "on_onnx.build",
        "PyTorch": "on_torch.build",
        "LiteRT": "on_litert.build",
        "llama.cpp Q8_0": "on_llama.build Q8_0",
        "llama.cpp Q4_0": "on_llama.build Q4_0",
        **{f"jqnn, {preset}": f"on_jqnn.native {preset}" for preset in PRESETS},
    }
)
SAME_BITS = MappingProxyType(
    {"jqnn, w8a8-dynamic": "llama.cpp Q8_0", "jqnn, w4a8-dynamic": "llama.cpp Q4_0"}
)
_IN_JAX = ("jqnn", "float JAX", "Qwix")
_FOR_FILES = ("jqnn, from ONNX", "jqnn, from TFLite", "ONNX Runtime", "LiteRT")
ONNX_FILE = "models/st_mobilenet_v2_224_per_tensor.onnx"
TFLITE_FILE = "models/coral_mobilenet_v2_224_ptq.tflite"
TEXT_FILE = "wikitext2/wiki.valid.tokens"
MAPPED = 8
PROMPT = tuple(range(1000, 1128))
NEW_TOKENS, TOP_K = 32, 40


class Model(NamedTuple):
    """Floats in and out."""

    shape: tuple[int, ...]
    layers: tuple[Any, ...]
    engines: tuple[str, ...] = (*_IN_JAX, "ONNX Runtime", "PyTorch")
    recipe: str = "w8a8"


class Language(NamedTuple):
    """A pretrained transformer that reads `PROMPT`.

    The job "call" gives the outputs of all tokens, "prompt" gives the first new token, and "token"
    gives each later one.
    """

    name: str
    job: str
    engines: tuple[str, ...] = _IN_JAX
    recipe: str = "w8a8-dynamic"
    onnx: str | None = None  # an encoder's float model, on the hub


class Layer(NamedTuple):
    """One op, from codes to codes. jqnn gets its weights as arguments, so nothing is prepared."""

    shape: tuple[int, ...]
    op: Conv | Linear | str
    dtype: str = "int8"
    channels_first: bool = False
    engines: tuple[str, ...] = ("jqnn", "float JAX", "PyTorch")


class Mapped(NamedTuple):
    """A layer under `vmap`."""

    layer: Layer
    over: str
    engines: tuple[str, ...] = ("jqnn", "jqnn, one by one")


_PICTURE, _CONV = (224, 224, 3), Layer((1, 28, 28, 128), Conv(128, 128, 3))
_GPT2 = Language("openai-community/gpt2", "call")
_SMOLLM2 = Language(
    "HuggingFaceTB/SmolLM2-135M-Instruct", "prompt", (*SAME_BITS, "float JAX", *SAME_BITS.values())
)
_MINILM = Language(
    "sentence-transformers/all-MiniLM-L6-v2",
    "call",
    ("jqnn", "float JAX", "ONNX Runtime"),
    recipe="auto",
    onnx="Xenova/all-MiniLM-L6-v2",
)
# Workloads whose names agree up to the comma share their quantized models.
WORKLOADS = MappingProxyType(
    {
        "ResNet-18": Model((1, *_PICTURE), networks.resnet18()),
        "ResNet-18, batch 16": Model((16, *_PICTURE), networks.resnet18()),
        "MobileNetV2": Model((1, *_PICTURE), networks.mobilenet_v2(), (*_IN_JAX, *_FOR_FILES)),
        "3-D CNN": Model((1, 30, 30, 30, 1), networks.voxnet()),
        "Darknet": Model((1, *_PICTURE), networks.darknet()),
        "MiniLM, 128 tokens": _MINILM,
        "GPT-2, prefill of 128": _GPT2,
        "GPT-2, each token": _GPT2._replace(job="token"),
        "SmolLM2, prompt of 128": _SMOLLM2,
        "SmolLM2, each token": _SMOLLM2._replace(job="token"),
        "matmul 1024³": Layer((1024, 1024), Linear(1024, 1024)),
        "uint8 matmul 128×768×3072": Layer((128, 768), Linear(768, 3072), "uint8"),
        "vector × 4096²": Layer((1, 4096), Linear(4096, 4096)),
        "conv 3×3, 8×28²×128": _CONV._replace(shape=(8, 28, 28, 128)),
        "conv 3×3, 7²×512": Layer((1, 7, 7, 512), Conv(512, 512, 3)),
        "conv 7×7/2, 3 channels": Layer((1, *_PICTURE), Conv(3, 64, 7, 2)),
        "conv 3×3, channels first": _CONV._replace(channels_first=True),
        "conv 1-D, 784×128": Layer((1, 784, 128), Conv(128, 128, 9)),
        "conv 3-D, 16×28²×64": Layer((1, 16, 28, 28, 64), Conv(64, 64, 3)),
        "depthwise 3×3, 56²×144": Layer((1, 56, 56, 144), Conv(144, 144, 3, groups=144)),
        "transposed conv 4×4/2": Layer((1, 28, 28, 128), Conv(128, 64, 4, 2, is_transposed=True)),
        "top-50 of 8×50,257": Layer((8, 50257), "top_k"),
        "sort 64×4096": Layer((64, 4096), "sort"),
        "leaky_relu, 4M": Layer((4096, 1024), "leaky_relu"),
        **{f"vmap over 8 {over}": Mapped(_CONV, over) for over in ("inputs", "scales", "weights")},
    }
)

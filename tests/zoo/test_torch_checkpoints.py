"""Checkpoints that compressed-tensors and transformers write give what those compute."""

import jax
import numpy as np
import pytest

import jqnn
from jqnn import zoo

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
compressed_tensors = pytest.importorskip("compressed_tensors")

TOKENS = np.array([[3, 1, 4, 1, 5, 9, 2, 6]])
GROUPS = {"strategy": "group", "group_size": 32}
STATIC = {"num_bits": 8, "strategy": "tensor"}
SCHEMES = {
    "W4A16_ASYM": {"weights": {"num_bits": 4, "symmetric": False, **GROUPS}},
    "W8A8": None,
    "NVFP4": None,
    "FP8_BLOCK": None,
    "FP8": None,
    "MXFP4": None,
    "FP8_DYNAMIC": None,
    "MXFP8": None,
    "W4A8": None,
    "W8A16": None,
    "3 bits": {"weights": {"num_bits": 3, "symmetric": False, "strategy": "channel"}},
    "static": {"weights": STATIC, "input_activations": STATIC | {"symmetric": False}},
    "asymmetric tokens": {
        "weights": {"num_bits": 8, "strategy": "channel", "symmetric": False},
        "input_activations": {"strategy": "token", "dynamic": True, "symmetric": False},
    },
}


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 32}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=4, **sizes)
    config.initializer_range = 0.1
    return transformers.LlamaForCausalLM(config).eval()


def calibrate(layer, name, args, x):
    """Ranges from the extremes of `x`, by the package's own formulas."""
    utils, unit = compressed_tensors.quantization.utils, None
    if args.strategy == "tensor_group":
        unit = utils.generate_gparam(x.min(), x.max())
        getattr(layer, f"{name}_global_scale").copy_(unit)
    if not args.dynamic:
        rows, columns = (scale := getattr(layer, f"{name}_scale")).reshape(len(scale), -1).shape
        sets = x.reshape(rows, len(x) // rows, columns, -1)
        found = utils.calculate_qparams(sets.amin((1, 3)), sets.amax((1, 3)), args, unit)
        for part, value in zip(("scale", "zero_point"), found, strict=True):
            if (held := getattr(layer, f"{name}_{part}", None)) is not None:
                held.copy_(value.reshape(held.shape))


@pytest.mark.sampled(quick=5, thorough=0)
@pytest.mark.parametrize("name", SCHEMES)
@torch.no_grad()
def test_compressed_tensors(tmp_path, name):
    model, tools = llama(), compressed_tensors.quantization
    groups = {"group_0": {"targets": ["Linear"], **own}} if (own := SCHEMES[name]) else None
    config = tools.QuantizationConfig(
        config_groups=groups or {name: ["Linear"]}, ignore=["lm_head"]
    )
    tools.apply_quantization_config(model, config)
    for layer in model.modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            calibrate(layer, "weight", scheme.weights, layer.weight)
            if scheme.input_activations:
                calibrate(layer, "input", scheme.input_activations, torch.tensor([[-3.0, 5.0]]))
    x = torch.randn(1, 8, 128)
    layer = model.model.layers[0].mlp.up_proj(x).numpy()
    logits = model(torch.tensor(TOKENS)).logits.numpy()
    compressor = compressed_tensors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)

    loaded = zoo.load(tmp_path)
    run = jax.jit(lambda module, x: jqnn.lift(module)(x))
    assert jqnn.compare(layer, run(loaded.layers[0].mlp.up_proj, x.numpy())).sqnr_db > 100
    # The last bit of a float can tip an input's code.
    assert jqnn.compare(logits, run(loaded, TOKENS)).sqnr_db > 50


def test_fp8_blocks_of_transformers(tmp_path):
    llama().save_pretrained(tmp_path)
    config = transformers.FineGrainedFP8Config(weight_block_size=(64, 32))
    quantizer = transformers.quantizers.AutoHfQuantizer.from_config(config)
    tools = pytest.importorskip("transformers.integrations.finegrained_fp8")
    files = pytest.importorskip("safetensors.torch")
    tensors = files.load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if "_proj" in name]:
        tensors |= tools.Fp8Quantize(quantizer).convert({name: [tensors[name]]})
    files.save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    saved = transformers.AutoConfig.from_pretrained(tmp_path)
    saved.quantization_config = config.to_dict()
    saved.save_pretrained(tmp_path)

    config.dequantize = True
    load = transformers.AutoModelForCausalLM.from_pretrained
    expected = load(tmp_path, quantization_config=config, dtype=torch.float32).model.layers[0]
    found = jqnn.dequantize(zoo.load(tmp_path).layers[0].mlp.down_proj.kernel[...])
    np.testing.assert_array_equal(found, expected.mlp.down_proj.weight.detach().numpy().T)

"""What needs no PyTorch. test_torch_compressed_tensors.py runs the checkpoints."""

import pytest

import jqnn
from jqnn import zoo
from tests.interop import language_models as lm


def quantized(model, dtype="int8"):
    """With codes in its last layer."""
    block = (
        model.h[-1].mlp.c_proj if isinstance(model, zoo.GPT2) else model.layers[-1].mlp.down_proj
    )
    x = block.kernel[...]
    block.kernel.set_value(jqnn.quantize(x, jqnn.choose_qparams(x, dtype, axis=1)))
    return model


@pytest.mark.thorough
@pytest.mark.sampled(thorough=1)
@pytest.mark.parametrize("name", ["llama3-untied", "qwen3-yarn", "qwen2-yarn", "biases-linear"])
def test_the_zoo_reads_the_checkpoint_back(name, tmp_path):
    model = jqnn.quantize_params(lm.MODELS[name](depth=1), "w4")
    jqnn.interop.to_compressed_tensors(model, tmp_path)
    loaded, tokens = zoo.load(tmp_path), lm.WINDOWS[0]
    assert isinstance(loaded.layers[0].mlp.down_proj.kernel.get_value(), jqnn.QTensor)
    assert (loaded.tokenizer.chat_template, loaded.tokenizer.end) == (lm.TEMPLATE, 1)
    assert lm.sqnr(lm.logits(model, tokens), lm.logits(loaded, tokens)) > 90


def test_only_its_own_folder_is_replaced(tmp_path):
    jqnn.interop.to_compressed_tensors(quantized(lm.llama()), own := tmp_path / "own")
    assert (own / "tokenizer.json").read_text() == lm.tokenizer().definition
    jqnn.interop.to_compressed_tensors(model := quantized(lm.llama(tokenizer=None)), own)
    names = {"config.json", "generation_config.json", "model.safetensors"}
    assert {file.name for file in own.iterdir()} == names
    with pytest.raises(FileExistsError, match="holds other files"):
        jqnn.interop.to_compressed_tensors(model, tmp_path)
    with pytest.raises(NotADirectoryError, match="is a file"):
        jqnn.interop.to_compressed_tensors(model, own / "config.json")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        jqnn.interop.to_compressed_tensors(model, tmp_path / "a" / "b")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lm.llama, "no quantized linear layer"),
        (lambda: quantized(lm.llama(), "nf4"), "'layers/1/mlp/down_proj' is nf4"),
        (lambda: quantized(lm.llama(rope_stretch=range(1, 9))), "rope_stretch="),
        (lambda: quantized(lm.llama(windows=[4, 8])), r"windows=\(4, 8\)"),
        (lambda: quantized(lm.llama(windows=[4, 4], biased=["up_proj"])), "0/mlp/up_proj' has a b"),
        (lambda: quantized(lm.gpt2(epsilon=0.1)), "epsilon=0.1"),
    ],
)
def test_what_it_cannot_hold_is_refused(make, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        jqnn.interop.to_compressed_tensors(make(), tmp_path / "new")
    assert not list(tmp_path.iterdir())

"""GGUF files as the `gguf` package reads them. test_llama_cpp.py runs them."""

import dataclasses
import json

import gguf
import jax
import numpy as np
import pytest
from flax import nnx

import jqnn
from jqnn import zoo
from jqnn.model.language import KEY
from tests.interop import language_models as lm

LAYERS = {"attn_v": "self_attn/v_proj", "ffn_up": "mlp/up_proj", "ffn_down": "mlp/down_proj"}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.gguf"


def written(model, file):
    """The type and the real values of each tensor."""
    jqnn.interop.to_gguf(model, file)
    return {
        each.name: (each.tensor_type.name, gguf.dequantize(np.array(each.data), each.tensor_type))
        for each in gguf.GGUFReader(file).tensors
    }


def with_codes(*arguments, **options):
    """A Llama whose one quantized layer is `down_proj`."""
    model = lm.llama(depth=1)
    kernel = model.layers[0].mlp.down_proj.kernel
    q = jqnn.quantize(kernel[...], jqnn.choose_qparams(kernel[...], *arguments, **options))
    kernel.set_value(q)
    return model


BLOCKS = {"axis": 0, "block_size": 32, "scale_dtype": "float16", "symmetric": True}
TYPES = [
    ("Q8_0", "int8", BLOCKS),
    ("Q4_0", "int4", BLOCKS),
    ("MXFP4", "mxfp4", {"axis": 0}),
    ("Q5_0", "int8", BLOCKS | {"bits": 5}),
    ("IQ4_NL", "iq4_nl", BLOCKS),
    ("Q4_0", "uint4", BLOCKS | {"block_size": 64}),
    ("Q8_0", "int8", BLOCKS | {"axis": 1, "block_size": None}),
    ("Q4_0", "int8", BLOCKS | {"bits": 3, "axis": None, "block_size": None}),
]


@pytest.mark.sampled(quick=1, thorough=3)
@pytest.mark.parametrize(("kind", "dtype", "options"), TYPES)
def test_codes_keep_their_real_values(kind, dtype, options, file):
    model = with_codes(dtype, **options)
    q = model.layers[0].mlp.down_proj.kernel.get_value()
    exact = jax.tree.map(lambda x: x.astype("float32") if x.dtype == "float16" else x, q)
    found = written(model, file)["blk.0.ffn_down.weight"]
    assert found[0] == kind
    np.testing.assert_array_equal(found[1], jqnn.dequantize(exact).T)


def test_a_loaded_file_with_a_scale_of_zero_is_written_again(file, tmp_path):
    name = "blk.0.ffn_down.weight"
    jqnn.interop.to_gguf(with_codes("iq4_nl", **BLOCKS), file)
    (tensor,) = (each for each in gguf.GGUFReader(file, "r+").tensors if each.name == name)
    tensor.data[0, :2] = 0
    expected = gguf.dequantize(np.array(tensor.data), tensor.tensor_type)
    found = written(zoo.load(file), tmp_path / "again.gguf")[name]
    np.testing.assert_array_equal(found[1], expected)


@pytest.mark.thorough
@pytest.mark.sampled(thorough=2)
@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        ("int8", BLOCKS | {"scale_dtype": "float32"}, "scales that GGUF's float16 would round"),
        ("nf4", BLOCKS, "is nf4 in blocks of 32, for which GGUF has no type"),
        ("int4", BLOCKS | {"symmetric": False}, "int4 in blocks of 32, with zero points"),
        ("int8", BLOCKS | {"block_size": 16}, "int8 in blocks of 16, for which"),
        ("int8", BLOCKS | {"axis": 1}, "other scales from one input to the next"),
    ],
)
def test_other_codes_are_refused_by_name(dtype, options, message, file):
    file.write_bytes(b"before")
    with pytest.raises(ValueError, match=f"layer 'layers/0/mlp/down_proj' .*{message}"):
        jqnn.interop.to_gguf(with_codes(dtype, **options), file)
    assert [each.read_bytes() for each in file.parent.iterdir()] == [b"before"]


@pytest.mark.thorough
def test_the_preset_writes_its_own_codes_after_saving(file, tmp_path):
    entries = lm.entries("llama", "gguf-q4")
    jqnn.save(entries, tmp_path / "saved", metadata={"note": "more"})
    found = written(jqnn.load(tmp_path / "saved"), file)
    names = {f"blk.0.{key}": f"layers/0/{name}" for key, name in LAYERS.items()}
    for key, name in (names | {"token_embd": "embed_tokens/embedding"}).items():
        q, (kind, values) = entries["score"].layers[name].weight, found[f"{key}.weight"]
        assert kind == ("Q8_0" if key == "token_embd" else "IQ4_NL")
        assert (q.qparams.scale < 0).any() == (kind == "IQ4_NL")
        exact = jax.tree.map(lambda x: x.astype("float32") if x.dtype == "float16" else x, q)
        np.testing.assert_array_equal(values, jqnn.dequantize(exact).T)
    assert not [name for name in found if name.endswith("bias") or name == "output.weight"]
    fields = gguf.GGUFReader(file).fields
    assert fields["tokenizer.chat_template"].contents() == lm.TEMPLATE
    assert fields["tokenizer.ggml.eos_token_id"].contents() == 1
    assert fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_IQ4_NL


@pytest.mark.thorough
@pytest.mark.sampled(thorough=1)
@pytest.mark.parametrize("name", ["gguf-q4", *lm.MODELS])
def test_the_zoo_reads_the_file_back(name, file):
    model = lm.MODELS[name](depth=1) if name in lm.MODELS else lm.entries("llama", name)
    jqnn.interop.to_gguf(model, file)
    tokens = (loaded := zoo.load(file)).tokenizer.encode(lm.TEXT)
    np.testing.assert_array_equal(tokens, lm.tokenizer().encode(lm.TEXT))
    assert lm.sqnr(lm.logits(model, tokens), lm.logits(loaded, tokens)) > 90
    first = written(model, file.with_name("first"))
    np.testing.assert_equal(written(loaded, file.with_name("again")), first)


@pytest.mark.thorough
def test_norms_are_read_from_the_leaves(file):
    def doubled(x):
        return 2 * x if x.shape == (1, 1, 64) else x

    found = written(jax.tree.map(doubled, lm.entries("llama", "gguf-q4")), file)
    expected = 2 * lm.llama(depth=1).norm.scale[...]
    np.testing.assert_array_equal(found["output_norm.weight"][1], expected)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.update(architecture=3), "metadata 'language_model' is damaged"),
        (lambda d: d.update(definition="AAAA"), "tokenizer is damaged"),
        (lambda d: d["settings"].update(other=1), "tokenizer is damaged"),
        (lambda d: d["architecture"].update(hidden=32), "'layers/0/mlp/gate_proj' is no part"),
        (lambda d: d["architecture"].update(depth=10**12), "depth"),
        (lambda d: d["architecture"].update(windows=[]), "windows"),
        (lambda d: d["places"].update({"norm/scale": "mul_0"}), "no longer holds 'norm/scale'"),
        (lambda d: d["places"].pop("norm/scale"), "lacks the layer 'norm'"),
    ],
)
def test_a_damaged_description_is_refused(change, message, file):
    entries = lm.entries("llama", "gguf-q4")
    change(description := json.loads(entries.metadata[KEY]))
    program = dataclasses.replace(
        entries["score"]._program, metadata=((KEY, json.dumps(description)),)
    )
    damaged = jqnn.EntryPoints({"score": jqnn.QModel(program, entries["score"]._constants)})
    with pytest.raises(ValueError, match=message):
        jqnn.interop.to_gguf(damaged, file)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"transform": "hadamard"}, "'layers/0/self_attn/q_proj' needs a rotation"),
        ({"activations": {"mode": "dynamic"}}, "'embed_tokens/embedding' rounds its input to int8"),
        ({"correct_bias": True}, "'embed_tokens/embedding' has a bias"),
        ({"rescale": "awq"}, "rescales its input"),
        ({"products": True, "activations": {"mode": "dynamic"}}, "product.* two activations"),
    ],
)
def test_steps_that_llama_cpp_lacks_are_refused_by_name(settings, message, file):
    recipe = lm.recipe(weights=lm.in_blocks("int4"), **settings)
    entries = zoo.quantize(lm.with_loud_channels(lm.llama(depth=1)), lm.WINDOWS, recipe)
    with pytest.raises(ValueError, match=message):
        jqnn.interop.to_gguf(entries, file)


@pytest.mark.exhaustive
def test_skipped_layers_and_fresh_norms_are_written_as_floats(file):
    model = zoo.GPT2(vocabulary=64, context=64, width=32, depth=1, heads=2, rngs=nnx.Rngs(0))
    skipped = [{"match": name, "skip": True} for name in ("wpe", "*/c_fc", ":head")]
    entries = zoo.quantize(
        model, lm.WINDOWS % 64, lm.recipe(*skipped, weights=lm.in_blocks("int8"))
    )
    found, expected = written(entries, file), written(model, file)
    assert found.keys() == expected.keys()
    coded = {name for name, (kind, _) in found.items() if kind != "F32"}
    assert coded == {f"blk.0.{name}.weight" for name in ("attn_qkv", "attn_output", "ffn_down")}
    for name in found.keys() - coded:
        np.testing.assert_array_equal(found[name][1], expected[name][1])


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lm.llama, {"windows": [None, 8]}, "'layers/1/self_attn' has a sliding window.*context=8"),
        (lm.llama, {"activation": "relu"}, "activation='relu'"),
        (lm.gpt2, {"activation": "gelu"}, "activation='gelu'"),
        (lm.gpt2, {"scales": [0.25, 0.125]}, "'h/1/attn' multiplies its scores by 0.125"),
        (lm.llama, {"normalizes_heads": True, "biased": ["o_proj"]}, "0/self_attn/o_proj' has a b"),
        (lm.llama, {"normalizes_heads": True, "rope_stretch": range(1, 9)}, "rope_stretch="),
        (lm.llama, {"vocabulary": 300}, "tokenizer has the token .* table 300 rows"),
    ],
)
def test_other_architectures_are_refused(make, options, message, file):
    with pytest.raises(ValueError, match=message):
        jqnn.interop.to_gguf(make(**options), file)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"normalizer": {"type": "Lowercase"}}, "normalizer .*Lowercase"),
        ({"pre_tokenizer": lm.split_at(r"\w+")}, r"splits at .*w\+"),
        ({"pre_tokenizer": lm.BYTES | {"add_prefix_space": True}}, "pre-tokenizer .*ByteLevel"),
        ({"pre_tokenizer": {"type": "Whitespace"}}, "step .*Whitespace"),
        ({"ignore_merges": True}, "ignore_merges=True"),
    ],
)
def test_tokenizers_that_llama_cpp_lacks_are_refused(options, message, file):
    with pytest.raises(ValueError, match=f"{message}.* other tokens"):
        jqnn.interop.to_gguf(lm.llama(depth=1, tokenizer=lm.tokenizer(**options)), file)


def test_bad_arguments(file):
    with pytest.raises(
        TypeError, match=r"entries must be the result of zoo\.quantize.* got 'gpt2'"
    ):
        jqnn.interop.to_gguf("gpt2", file)
    with pytest.raises(ValueError, match="context=257 must be at most the model's own, 256"):
        jqnn.interop.to_gguf(lm.llama(), file, context=257)
    with pytest.raises(FileNotFoundError, match="folder does not exist"):
        jqnn.interop.to_gguf(lm.llama(), file / "below")

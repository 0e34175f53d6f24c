"""The zoo follows its models' files, as transformers and timm write them."""

import json
from types import SimpleNamespace

import huggingface_hub
import jax
import jax.numpy as jnp
import msgspec
import numpy as np
import pytest
from huggingface_hub import errors
from PIL import Image
from safetensors.numpy import save_file

from jqnn import zoo
from jqnn.cli import inputs, sources
from tests import language
from tests.zoo import references

PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 451, 3), np.uint8))
TIMM = {"input_size": [3, 224, 224], "crop_pct": 0.95, "interpolation": "bicubic"}
TIMM |= {"mean": [0.5, 0.4, 0.3], "std": [0.1, 0.2, 0.3]}
ONE = np.ones(1, np.float32)


@pytest.fixture
def folder(tmp_path):
    """A case's files, with changes. None removes a tensor."""

    def write(case, config=(), tensors=(), pictures=None):
        own, drawn, _ = references.stored(case)
        if pictures is not None:
            (tmp_path / "preprocessor_config.json").write_text(json.dumps(pictures))
        kept = {name: x for name, x in (drawn | dict(tensors)).items() if x is not None}
        return references.write(tmp_path, own | dict(config), kept)

    return write


def assert_same_weights(found, expected):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def assert_follows_its_library(case, folder):
    config, _, expected = references.stored(case)
    found = jax.jit(lambda model, *x: model(*x))(zoo.load(folder(case)), *references.inputs(config))
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


@pytest.mark.sampled(quick=1)
@pytest.mark.parametrize("case", references.TRANSFORMERS)
def test_models_match_transformers(case, folder):
    assert_follows_its_library(case, folder)


@pytest.mark.sampled(quick=0, thorough=8)
@pytest.mark.parametrize("case", references.TIMM)
def test_models_match_timm(case, folder):
    assert_follows_its_library(case, folder)


@pytest.mark.sampled(quick=0)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_shards_of_narrow_floats(folder, dtype):
    narrow = {name: x.astype(dtype) for name, x in references.stored("qwen2")[1].items()}
    path = folder("qwen2", tensors={name: np.float32(x) for name, x in narrow.items()})
    expected = zoo.load(path)
    (path / "model.safetensors").unlink()
    places = {name: f"part{index % 2}.safetensors" for index, name in enumerate(narrow)}
    for file in set(places.values()):
        save_file({name: x for name, x in narrow.items() if places[name] == file}, path / file)
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert_same_weights(zoo.load(path), expected)
    (path / "part1.safetensors").unlink()
    with pytest.raises(ValueError, match=r"has no part1\.safetensors"):
        zoo.load(path)


@pytest.mark.thorough
def test_an_early_bert_has_other_names(folder):
    config, tensors, _ = references.stored("bert-pretraining")
    expected = zoo.load(path := folder("bert-pretraining"))
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x
        for name, x in tensors.items()
    }
    references.write(path, config, old | {"bert.embeddings.position_ids": np.arange(64)[None]})
    assert_same_weights(zoo.load(path), expected)


@pytest.mark.thorough
def test_a_tied_table_may_have_either_name_or_both(folder):
    table = references.stored("llama-tied")[1][name := "model.embed_tokens.weight"]
    expected = zoo.load(folder("llama-tied"))
    for changes in ({"lm_head.weight": table}, {"lm_head.weight": table, name: None}):
        assert_same_weights(zoo.load(folder("llama-tied", tensors=changes)), expected)


def test_a_folder_may_be_at_home_and_have_a_tokenizer(folder, monkeypatch):
    path = folder("gpt2", {"eos_token_id": [7, 8]})
    monkeypatch.setenv("HOME", str(path.parent))
    model, _ = sources.load_model(f"~/{path.name}")
    with pytest.raises(ValueError, match=r"no tokenizer\.json to read"):
        inputs.examples_for_model(model, None, path / "a.txt", (), {})
    (path / "tokenizer.json").write_text(language.tokenizer().definition)
    tokenizer = zoo.load(path).tokenizer
    assert (tokenizer.encode("cab").tolist(), tokenizer.end) == ([2, 0, 1], 7)
    assert zoo.load(folder("gpt2", {"eos_token_id": -1})).tokenizer.end is None


@pytest.mark.sampled(quick=1)
@pytest.mark.parametrize(
    ("pictures", "resample", "mean", "std"),
    [
        (
            {"size": 16, "resample": 3, "image_mean": 0.25, "image_std": [1, 2, 3]},
            3,
            0.25,
            [1, 2, 3],
        ),
        ({"size": {"height": 16, "width": 16}, "do_normalize": False}, 2, 0, 1),
        (None, 2, 0.5, 0.5),
    ],
)
def test_vit_resizes_the_whole_picture(folder, pictures, resample, mean, std):
    expected = (np.float32(PICTURE.resize((16, 16), resample)) / 255 - mean) / std
    found = zoo.load(folder("vit", pictures=pictures)).preprocessing(PICTURE)
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_resnet_resizes_the_shorter_side_and_crops(folder):
    pixels = np.float32(PICTURE.resize((353, 235), Image.Resampling.BICUBIC))[6:230, 64:288]
    expected = (pixels / 255 - TIMM["mean"]) / TIMM["std"]
    found = zoo.load(folder("resnet18", {"pretrained_cfg": TIMM})).preprocessing(PICTURE)
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_a_preprocessing_saved_without_the_crop_field_crops():
    saved = msgspec.json.decode('{"size": 300, "crop_fraction": 1.0}', type=zoo.Preprocessing)
    np.testing.assert_array_equal(saved(PICTURE), np.float32(PICTURE)[:, 76:376] / 255)


@pytest.mark.parametrize(
    ("case", "config", "message"),
    [
        ("bert", {"model_type": "roberta"}, "model_type='roberta'"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type='relative"),
        ("bert", {"is_decoder": True}, "is_decoder=True"),
        ("bert", {"hidden_size": "32"}, "hidden_size='32'"),
        ("bert", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map="),
        ("vit", {"hidden_act": "prelu"}, "hidden_act='prelu'"),
        ("vit", {"head_dim": 4}, "head_dim=4"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention=True"),
        ("gpt2", {"num_attention_heads": 4}, "num_attention_heads=4"),
        ("gpt2", {"n_layer": None}, "no n_layer"),
        ("gpt2-untied", {"tie_word_embeddings": True}, "tie_word_embeddings=True"),
        ("llama", {"rope_scaling": {"factor": 2}}, "factor=2"),
        ("llama", {"rope_scaling": {"type": "longrope"}}, "type='longrope'"),
        ("llama", {"rope_parameters": {"type": "yarn", "factor": 2, "mscale": 3}}, "mscale=3"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("llama", {"sliding_window": 4}, "sliding_window=4"),
        ("llama", {"is_causal": False}, "is_causal=False"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config="),
        ("mistral", {"layer_types": ["full_attention"] * 2}, "layer_types="),
        ("qwen3-sliding", {"layer_types": ["linear_attention"] * 2}, "layer_types="),
        ("resnet18", {"architecture": "seresnet18"}, "architecture='seresnet18'"),
        ("resnet18", {"global_pool": "max"}, "global_pool='max'"),
        ("resnet18", {"model_args": {"output_stride": 8}}, "output_stride=8"),
        ("resnet18", {"model_args": {"act_layer": "silu"}}, "act_layer='silu'"),
        ("resnet18", {"pretrained_cfg": TIMM | {"crop_mode": "squash"}}, "crop_mode='squash'"),
    ],
)
def test_a_key_that_the_model_cannot_follow_is_refused(folder, case, config, message):
    with pytest.raises(ValueError, match=f"has {message}"):
        zoo.load(folder(case, config))


@pytest.mark.parametrize("pictures", [{"do_center_crop": True}, {"size": {"shortest_edge": 16}}])
def test_so_is_a_key_of_the_pictures(folder, pictures):
    with pytest.raises(ValueError, match=f"has {next(iter(pictures))}="):
        zoo.load(folder("vit", pictures=pictures))


@pytest.mark.sampled(quick=1)
@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"score.weight": ONE}, "hold score.weight, for which"),
        (
            {"model.layers.0.self_attn.q_proj.bias": ONE},
            "hold model.layers.0.self_attn.q_proj.bias",
        ),
        ({"lm_head.weight": None}, "lack lm_head.weight"),
        ({"norm.weight": ONE}, "hold norm.weight twice"),
        ({"model.norm.weight": ONE}, r"norm.weight of .* has shape \(1,\)"),
        ({"model.norm.weight": np.ones(32, np.int8)}, "is int8, not one of"),
    ],
)
def test_tensors_that_do_not_fit_the_config_are_refused(folder, tensors, message):
    with pytest.raises(ValueError, match=message):
        zoo.load(folder("llama", tensors=tensors))


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", "{", "is not JSON"),
        ("model.safetensors", None, "save them as safetensors"),
        ("model.safetensors", "version https://git-lfs", "cannot read model.safetensors"),
        ("adapter_config.json", "{}", "merge the adapter"),
    ],
)
def test_broken_folders(folder, file, content, message):
    path = folder("gpt2") / file
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(ValueError, match=message):
        zoo.load(path.parent)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("timm/resnet18", r"neither a folder nor .* Did you mean 'timm/resnet18\.a1_in1k'"),
        ("./gpt2", "the folder './gpt2' does not exist"),
        (__file__, "is a file"),
    ],
    ids=["hub", "folder", "file"],
)
def test_unknown_names(monkeypatch, name, message):
    def fail(*_):
        error = errors.EntryNotFoundError("no")
        error.response = SimpleNamespace(status_code=404)
        raise error

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    with pytest.raises(ValueError, match=message):
        zoo.load(name)


def test_a_file_that_a_mirror_lacks_is_absent_and_not_a_failed_download(monkeypatch, folder):
    served = folder("gpt2")
    (served / "tokenizer.json").write_text(language.tokenizer().definition)

    def download(_, file):
        if (served / file).exists():
            return served / file
        # A mirror's 404 lacks the hub's headers, so the client wraps it in an error of no response.
        answer, error = OSError("404"), errors.LocalEntryNotFoundError("no")
        answer.response, error.response = SimpleNamespace(status_code=404), None
        raise error from answer

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert_same_weights(zoo.load("someone/gpt2"), zoo.load(served))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", zoo.names())
def test_the_listed_models_load_with_what_prepares_their_input(name):
    model = zoo.load(name)
    assert getattr(model, "preprocessing", None) or model.tokenizer

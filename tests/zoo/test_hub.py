"""The zoo follows its models' configs. These are small ones, with the keys of the real files."""

import json

import msgspec
import numpy as np
import pytest
from flax import nnx
from PIL import Image

from jqnn import zoo
from jqnn.zoo import hub
from tests import language

VIT, RESNET = "google/vit-base-patch16-224", "timm/resnet18.a1_in1k"
GPT2, LLAMA = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 451, 3), np.uint8))
LAYERS = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
LAYERS |= {"num_attention_heads": 2, "vocab_size": 31, "eos_token_id": 0}
TIMM = {"input_size": [3, 224, 224], "crop_pct": 0.95, "interpolation": "bicubic"}
TIMM |= {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
CONFIGS = {
    VIT: LAYERS | {"image_size": 224, "patch_size": 16, "id2label": {0: ""}, "layer_norm_eps": 1},
    RESNET: {"architecture": "resnet18", "num_classes": 2, "pretrained_cfg": TIMM},
    GPT2: LAYERS | dict.fromkeys(("n_positions", "n_embd", "n_layer", "n_head"), 2),
    LLAMA: LAYERS | {"tie_word_embeddings": True},
}


@pytest.fixture
def load(monkeypatch, tmp_path):
    """The model that `zoo.load` makes of changed files, without its weights."""

    def run(name, config=(), pictures=()):
        usual = {"size": 224, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(usual | dict(pictures)))
        (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name] | dict(config)))
        (tmp_path / "tokenizer.json").write_text(language.tokenizer().definition)
        monkeypatch.setattr(hub, "_download", lambda _, file: tmp_path / file)
        make = hub._MODELS[name].maker(name, json.loads(hub._text(name, "config.json")))
        return nnx.eval_shape(lambda: make(dtype=np.float32, rngs=nnx.Rngs(0)))

    return run


@pytest.mark.parametrize(("pictures", "resample"), [({}, 2), ({"resample": 3}, 3)])
def test_vit_resizes_the_whole_picture(load, pictures, resample):
    expected = np.float32(PICTURE.resize((224, 224), resample)) / 127.5 - 1
    found = load(VIT, pictures=pictures).preprocessing(PICTURE)
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_resnet_resizes_the_shorter_side_and_crops(load):
    pixels = np.float32(PICTURE.resize((353, 235), Image.Resampling.BICUBIC))[6:230, 64:288]
    expected = (pixels / 255 - TIMM["mean"]) / TIMM["std"]
    np.testing.assert_allclose(load(RESNET).preprocessing(PICTURE), expected, atol=1e-6)


def test_a_preprocessing_saved_without_the_crop_field_crops():
    saved = msgspec.json.decode('{"size": 300, "crop_fraction": 1.0}', type=zoo.Preprocessing)
    np.testing.assert_array_equal(saved(PICTURE), np.float32(PICTURE)[:, 76:376] / 255)


@pytest.mark.parametrize(
    ("name", "config", "pictures", "key"),
    [
        (VIT, {"hidden_act": "relu"}, {}, "hidden_act"),
        (VIT, {}, {"do_normalize": False}, "do_normalize"),
        (VIT, {}, {"size": {"shortest_edge": 256}}, "size"),
        (RESNET, {"global_pool": "max"}, {}, "global_pool"),
        (RESNET, {"pretrained_cfg": TIMM | {"crop_mode": "squash"}}, {}, "crop_mode"),
        (GPT2, {"scale_attn_weights": False}, {}, "scale_attn_weights"),
        (LLAMA, {"rope_scaling": {"factor": 2}}, {}, "rope_scaling"),
        (LLAMA, {"tie_word_embeddings": False}, {}, "tie_word_embeddings"),
    ],
)
def test_a_key_that_the_model_cannot_follow_is_refused(load, name, config, pictures, key):
    with pytest.raises(ValueError, match=f"has {key}="):
        load(name, config, pictures)


@pytest.mark.thorough
@pytest.mark.parametrize("name", zoo.names())
def test_the_real_configs_are_followed(name):
    assert callable(hub._MODELS[name].maker(name, json.loads(hub._text(name, "config.json"))))

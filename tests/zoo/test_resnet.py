import jax
import numpy as np
import pytest
from flax import nnx

import jqnn
from jqnn import zoo
from tests.compiled import contraction_operands


def assert_only_int8_contractions(qmodel, layers):
    # One row does not pay for a matmul kernel, so at batch 1 the head is a loop instead.
    for batch, count in ((1, layers - 1), (16, layers)):
        x = jax.ShapeDtypeStruct((batch, 224, 224, 3), np.float32)
        assert contraction_operands(qmodel, x) == [("s8", "s8")] * count


@pytest.mark.exhaustive
def test_pretrained_resnet18_on_the_standard_split(shared_data, tmp_path):
    model = zoo.load("timm/resnet18.a1_in1k")
    files, labels = sorted((shared_data / "imagenet").glob("*.jpg")), np.arange(1000)

    def batches(indices):
        for batch in indices.reshape(-1, 25):
            yield np.stack([model.preprocessing(files[index]) for index in batch])

    jqnn.save(jqnn.quantize_model(model, batches(labels[::8])), tmp_path / "r18.jqnn")
    assert (tmp_path / "r18.jqnn").stat().st_size <= 12.2e6
    qmodel, apply = jqnn.load(tmp_path / "r18.jqnn"), nnx.jit(lambda model, x: model(x))
    assert qmodel.summary().float_ops == ()
    assert_only_int8_contractions(qmodel, 21)

    held_out = labels[labels % 8 != 0]
    pairs = [(apply(model, x), qmodel(x)) for x in batches(held_out)]
    expected, found = map(np.concatenate, zip(*pairs, strict=True))
    assert np.mean(expected.argmax(1) == held_out) == pytest.approx(0.792, abs=0.002)
    assert np.mean(expected.argmax(1) == found.argmax(1)) >= 0.95
    assert jqnn.compare(expected, found).sqnr_db >= 31


@pytest.mark.thorough
def test_the_pretrained_mobilenet_matches_timm():
    x = np.sin(np.arange(224 * 224 * 3) / 50).astype(np.float32).reshape(1, 224, 224, 3)
    found = jax.jit(lambda model: model(x))(zoo.load("timm/mobilenetv3_small_100.lamb_in1k"))
    np.testing.assert_allclose(found[0, :4], [-3.6538, -1.2060, -2.7444, -3.0449], atol=2e-4)

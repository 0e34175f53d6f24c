"""The zoo's models, lowered for CUDA and TPU, give what the CPU's forms give."""

import jax
import numpy as np
import pytest
from flax import nnx

import jqnn
from jqnn import zoo
from tests import language
from tests.compiled import as_on_accelerators
from tests.models import normal

pytestmark = pytest.mark.thorough
TOKENS = language.tokenizer().encode(language.TEXT)[:48].reshape(4, 12)


def apply(model, *inputs):
    return model(*inputs)


def assert_close_everywhere(qmodel, *inputs):
    """Floats between the layers may be summed in another order."""
    expected = jax.tree.leaves(qmodel(*inputs))[0]
    for found in as_on_accelerators(apply, qmodel, *inputs):
        np.testing.assert_allclose(jax.tree.leaves(found)[0], expected, atol=1e-4)


def test_resnet():
    model, x = zoo.ResNet((1, 1), width=24, rngs=nnx.Rngs(0)), normal(0, 2, 32, 32, 3)
    model.eval()
    qmodel = jqnn.quantize_model(model, [x], "w8a8")
    for found in as_on_accelerators(apply, qmodel, x):
        np.testing.assert_array_equal(found, qmodel(x))


@pytest.mark.sampled(thorough=0)
def test_vit():
    model = zoo.ViT(size=8, patch=4, width=32, hidden=32, depth=1, heads=2, rngs=nnx.Rngs(0))
    x = normal(0, 2, 8, 8, 3)
    assert_close_everywhere(jqnn.quantize_model(model, [x], "w8a8-dynamic"), x)


@pytest.mark.sampled(thorough=1)
@pytest.mark.parametrize(
    ("make", "recipe"), [(language.gpt2, "w8a8-dynamic"), (language.llama, "w4")]
)
def test_language_models(make, recipe):
    model = make(depth=1)
    entries = zoo.quantize(model, TOKENS, recipe)
    assert_close_everywhere(entries["score"], TOKENS)
    assert_close_everywhere(entries["step"], TOKENS[:1, :1], model.cache(1, 4))

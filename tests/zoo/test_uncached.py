import jax
import numpy as np
import pytest
from flax import nnx

import jqnn
from jqnn import zoo
from tests.models import normal

TOKENS = np.random.default_rng(0).integers(32, size=(2, 8), dtype=np.int32)


def test_a_model_with_adapters_generates_what_its_logits_choose():
    model = zoo.GPT2(vocabulary=32, context=16, width=16, depth=1, heads=2, rngs=nnx.Rngs(0))
    lora = jqnn.prepare_lora(model, [TOKENS], rank=2)
    qmodel = lora.convert(jax.tree.map(lambda x: normal(1, *x.shape), lora.params), lora.state)
    found = zoo.generate(qmodel, TOKENS[:, :3], 6, top_k=1)
    logits = qmodel(np.concatenate([TOKENS[:, :3], found], 1))
    np.testing.assert_array_equal(found, logits[:, 2:-1].argmax(-1))
    assert len(np.unique(found)) > 2
    with pytest.raises(ValueError, match="<= 16"):
        zoo.generate(qmodel, TOKENS[:, :3], 20)


def test_a_model_that_returns_no_logits_for_each_token_is_refused():
    table = normal(0, 32, 8)
    qmodel = jqnn.quantize_model(lambda w, x: w[x].mean(1), [TOKENS], "w8", variables=table)
    with pytest.raises(TypeError, match=r"must return logits of shape \(batch, length, vocab"):
        zoo.generate(qmodel, TOKENS[:, :3], 6)
    with pytest.raises(ValueError, match="cache_dtype='int8' cannot change a quantized model"):
        zoo.generate(qmodel, TOKENS[:, :3], 6, cache_dtype="int8")

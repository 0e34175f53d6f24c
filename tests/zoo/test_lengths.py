import numpy as np
import pytest
from flax import nnx

import jqnn
from jqnn import zoo

SIZES = {"vocabulary": 32, "context": 16, "width": 16, "depth": 1, "heads": 2}


def tokens(length):
    return np.random.default_rng(length).integers(32, size=(2, length), dtype=np.int32)


@pytest.mark.parametrize("lengths", [(8,), (8, 5)])
@pytest.mark.parametrize("kind", [zoo.BERT, zoo.GPT2])
def test_a_quantized_model_refuses_a_length_past_its_context(kind, lengths):
    qmodel = jqnn.quantize_model(kind(**SIZES, rngs=nnx.Rngs(0)), map(tokens, lengths), "w8")
    assert np.isfinite(qmodel(tokens(16))).all()
    with pytest.raises(ValueError, match="<= 16"):
        qmodel(tokens(17))
    with pytest.raises(ValueError, match="carries no tokenizer"):
        zoo.tokenizer_of(qmodel)


def test_text_in_place_of_tokens_is_refused_with_advice():
    model = zoo.GPT2(**SIZES, rngs=nnx.Rngs(0))
    with pytest.raises(TypeError, match="prompt must be token ids, got the text 'Hello'"):
        zoo.generate(model, "Hello", 2)
    with pytest.raises(TypeError, match="window 0 must be token ids"):
        zoo.perplexity(model, "Hello")
    with pytest.raises(TypeError, match="Tokenize text first"):
        jqnn.quantize_model(model, ["Hello"])

"""Pretrained models in Flax NNX, with their tokenizers and picture preprocessing.

Import it with `from jqnn import zoo`. `load` reads a model from the Hugging Face hub, a folder or a
GGUF file. Pass a classifier or an encoder to `jqnn.quantize_model`. For a language model, use this
module's `quantize`, `perplexity` and `generate`. Each class can also be built at any size, with
random weights.

Downloading, tokenizing and reading pictures need the extra `zoo`. Reading GGUF files needs the
extra `gguf`.
"""

from jqnn.data.pictures import Preprocessing
from jqnn.data.text import Tokenizer
from jqnn.zoo.bert import BERT
from jqnn.zoo.generation import generate
from jqnn.zoo.gpt2 import GPT2
from jqnn.zoo.hub import load, names
from jqnn.zoo.language import perplexity, quantize, tokenizer_of
from jqnn.zoo.llama import Llama
from jqnn.zoo.mobilenet import MobileNet
from jqnn.zoo.resnet import ResNet
from jqnn.zoo.vit import ViT

__all__ = [
    "BERT",
    "GPT2",
    "Llama",
    "MobileNet",
    "Preprocessing",
    "ResNet",
    "Tokenizer",
    "ViT",
    "generate",
    "load",
    "names",
    "perplexity",
    "quantize",
    "tokenizer_of",
]

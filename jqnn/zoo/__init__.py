"""Reference models in Flax NNX, with pretrained weights and their preprocessing."""

from jqnn.data.pictures import Preprocessing
from jqnn.data.text import Tokenizer
from jqnn.zoo.bert import BERT
from jqnn.zoo.generation import generate
from jqnn.zoo.gpt2 import GPT2
from jqnn.zoo.hub import load, names
from jqnn.zoo.language import perplexity, quantize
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
]

"""Reference models in Flax NNX, with pretrained weights and their preprocessing."""

from jqnn.data.pictures import Preprocessing
from jqnn.zoo.hub import load, names
from jqnn.zoo.resnet import ResNet

__all__ = ["Preprocessing", "ResNet", "load", "names"]

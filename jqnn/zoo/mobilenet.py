"""MobileNets V2 (Sandler et al., 2018) and V3 (Howard et al., 2019), with timm's layer names."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
from flax import nnx
from jax import Array

from jqnn._util import lookup
from jqnn.data.pictures import Preprocessing

Activation = Callable[[Array], Array]
Conv = Callable[..., nnx.Conv]
Norm = Callable[[int], nnx.BatchNorm]


class _Row(NamedTuple):
    """Blocks of one kind, as a row of the papers' tables."""

    stage: int
    repeats: int
    window: int
    stride: int
    expansion: float
    channels: int
    excites: bool = False
    is_hard: bool = False  # whether its activation is the hard swish


# The stem's channels, the blocks, and the channels of the head's one or two convolutions.
_VERSIONS = {
    "v2": (
        32,
        [
            _Row(0, 1, 3, 1, 1, 16),
            _Row(1, 2, 3, 2, 6, 24),
            _Row(2, 3, 3, 2, 6, 32),
            _Row(3, 4, 3, 2, 6, 64),
            _Row(4, 3, 3, 1, 6, 96),
            _Row(5, 3, 3, 2, 6, 160),
            _Row(6, 1, 3, 1, 6, 320),
        ],
        (1280, 0),
    ),
    "v3-small": (
        16,
        [
            _Row(0, 1, 3, 2, 1, 16, True),
            _Row(1, 1, 3, 2, 4.5, 24),
            _Row(1, 1, 3, 1, 3.67, 24),
            _Row(2, 1, 5, 2, 4, 40, True, True),
            _Row(2, 2, 5, 1, 6, 40, True, True),
            _Row(3, 2, 5, 1, 3, 48, True, True),
            _Row(4, 3, 5, 2, 6, 96, True, True),
        ],
        (576, 1024),
    ),
    "v3-large": (
        16,
        [
            _Row(0, 1, 3, 1, 1, 16),
            _Row(1, 1, 3, 2, 4, 24),
            _Row(1, 1, 3, 1, 3, 24),
            _Row(2, 3, 5, 2, 3, 40, True),
            _Row(3, 1, 3, 2, 6, 80, False, True),
            _Row(3, 1, 3, 1, 2.5, 80, False, True),
            _Row(3, 2, 3, 1, 2.3, 80, False, True),
            _Row(4, 2, 3, 1, 6, 112, True, True),
            _Row(5, 3, 5, 2, 6, 160, True, True),
        ],
        (960, 1280),
    ),
}


def _rounded(channels: float) -> int:
    """To the nearest multiple of 8 that loses at most a tenth."""
    nearest = max(8, int(channels + 4) // 8 * 8)
    return nearest + 8 if nearest < 0.9 * channels else nearest


class SqueezeExcitation(nnx.Module):
    def __init__(self, channels: int, conv: Conv) -> None:
        self.conv_reduce = conv(channels, _rounded(channels / 4), use_bias=True)
        self.conv_expand = conv(_rounded(channels / 4), channels, use_bias=True)

    def __call__(self, x: Array) -> Array:
        squeezed = nnx.relu(self.conv_reduce(x.mean((1, 2), keepdims=True)))
        return x * jax.nn.hard_sigmoid(self.conv_expand(squeezed))


class InvertedResidual(nnx.Module):
    """A 1×1 expansion, unless its ratio is 1, a depthwise convolution and a 1×1 projection."""

    def __init__(
        self, inputs: int, row: _Row, activation: Activation, conv: Conv, norm: Norm
    ) -> None:
        self.activation, self.expands = activation, row.expansion != 1
        self.has_shortcut = row.stride == 1 and inputs == row.channels
        wide = _rounded(inputs * row.expansion)
        self.conv_dw = conv(wide, wide, row.window, row.stride, feature_group_count=wide)
        self.se = SqueezeExcitation(wide, conv) if row.excites else None
        if self.expands:
            self.conv_pw, self.bn1, self.bn2 = conv(inputs, wide), norm(wide), norm(wide)
            self.conv_pwl, self.bn3 = conv(wide, row.channels), norm(row.channels)
        else:
            self.bn1, self.conv_pw = norm(wide), conv(wide, row.channels)
            self.bn2 = norm(row.channels)

    def __call__(self, x: Array) -> Array:
        y = self.activation(self.bn1(self.conv_pw(x))) if self.expands else x
        y = self.activation((self.bn2 if self.expands else self.bn1)(self.conv_dw(y)))
        y = y if self.se is None else self.se(y)
        y = self.bn3(self.conv_pwl(y)) if self.expands else self.bn2(self.conv_pw(y))
        return y + x if self.has_shortcut else y


class ConvNorm(nnx.Module):
    def __init__(self, conv: nnx.Conv, norm: nnx.BatchNorm, activation: Activation) -> None:
        self.conv, self.bn1, self.activation = conv, norm, activation

    def __call__(self, x: Array) -> Array:
        return self.activation(self.bn1(self.conv(x)))


class MobileNet(nnx.Module):
    """The MobileNetV2 or MobileNetV3 image classifier.

    `load` reads timm's V2 and V3 at any width, V2's `110d` and `120d`, and V3's `tf_` and `minimal`
    forms. Of their `model_args`, it follows `num_classes`, `in_chans`, `bn_eps` and `pad_type`. It
    refuses `mobilenetv3_rw` and `mobilenetv3_large_150d`.

    Args:
        version: "v2", "v3-small" or "v3-large".
        width: The multiplier of every block's channels.
        depth: The multiplier of the number of blocks in V2's inner stages. Unless it is 1, the stem
            and the head keep their channels, whatever the `width`.
        minimal: Whether V3 leaves out squeeze-and-excitation, the hard swish and 5×5 kernels.
        same_padding: Whether to pad as TensorFlow does, instead of equally on all sides.
        epsilon: The epsilon of the normalization layers.
        channels: The number of channels of a picture.
        num_classes: The number of classes. With 0, the model returns the pooled features.
        preprocessing: How a picture becomes its input. It is kept as an attribute.
        rngs: The random streams that initialize the weights.
    """

    def __init__(
        self,
        version: str = "v3-small",
        *,
        width: float = 1.0,
        depth: float = 1.0,
        minimal: bool = False,
        same_padding: bool = False,
        epsilon: float = 1e-5,
        channels: int = 3,
        num_classes: int = 1000,
        preprocessing: Preprocessing | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        def conv(
            inputs: int, outputs: int, size: int = 1, stride: int = 1, **options: int
        ) -> nnx.Conv:
            padding = "SAME" if same_padding else size // 2
            make: Conv = functools.partial(nnx.Conv, padding=padding, use_bias=False, rngs=rngs)
            return make(inputs, outputs, (size, size), stride, **options)

        norm = functools.partial(nnx.BatchNorm, momentum=0.9, epsilon=epsilon, rngs=rngs)
        stem, rows, (last, features) = lookup("version", version, _VERSIONS)
        self.preprocessing, self.is_v2 = preprocessing, version == "v2"
        if minimal if self.is_v2 else depth != 1:
            raise ValueError(f"{version=} cannot have {minimal=} and {depth=}")
        plain = jax.nn.relu6 if self.is_v2 else jax.nn.relu
        self.activation: Activation = plain if self.is_v2 or minimal else jax.nn.hard_swish
        keeps_ends = depth != 1 if self.is_v2 else width < 0.75
        stem = stem if keeps_ends else _rounded(stem * width)
        self.conv_stem, self.bn1, channels = conv(channels, stem, 3, 2), norm(stem), stem

        stages: list[list[nnx.Module]] = [[] for _ in range(rows[-1].stage + 1)]
        for row in rows:
            own = row._replace(channels=_rounded(row.channels * width))
            own = own._replace(window=3, excites=False) if minimal else own
            activation = self.activation if row.is_hard else plain
            for _ in range(math.ceil(row.repeats * depth) if row.repeats > 1 else 1):
                stages[row.stage].append(InvertedResidual(channels, own, activation, conv, norm))
                channels, own = own.channels, own._replace(stride=1)
        if self.is_v2:
            features = last if keeps_ends else max(last, _rounded(last * width))
            self.conv_head, self.bn2 = conv(channels, features), norm(features)
        else:
            last = _rounded(last * width)
            stages.append([ConvNorm(conv(channels, last), norm(last), self.activation)])
            self.conv_head = conv(last, features, use_bias=True)
        self.blocks = nnx.List(nnx.List(stage) for stage in stages)
        self.classifier = nnx.Linear(features, num_classes, rngs=rngs) if num_classes else None

    def __call__(self, x: Array) -> Array:
        """Classify a batch of pictures.

        Args:
            x: Preprocessed pictures of shape `(batch, height, width, channels)`, at any size.

        Returns:
            Logits of shape `(batch, num_classes)`, or the pooled features if there are no classes.
        """
        x = self.activation(self.bn1(self.conv_stem(x)))
        for stage in self.blocks:
            for block in stage:
                x = block(x)
        if self.is_v2:
            x = self.activation(self.bn2(self.conv_head(x))).mean((1, 2))
        else:
            x = self.activation(self.conv_head(x.mean((1, 2), keepdims=True)))
            x = x.reshape(x.shape[0], x.shape[-1])
        return x if self.classifier is None else self.classifier(x)

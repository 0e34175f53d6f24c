"""ResNet (He et al., 2015) in Flax NNX, with the layer names of timm's checkpoints."""

import itertools
from collections.abc import Sequence
from typing import Any

from flax import nnx
from jax import Array

from jqnn.data.pictures import Preprocessing

Shape = tuple[int, int, int, int, int]


def _conv(inputs: int, outputs: int, size: int, stride: int, groups: int, rngs: nnx.Rngs) -> Any:
    options: Any = {"padding": size // 2, "feature_group_count": groups, "use_bias": False}
    return nnx.Conv(inputs, outputs, (size, size), stride, **options, rngs=rngs)


def _norm(channels: int, rngs: nnx.Rngs) -> nnx.BatchNorm:
    return nnx.BatchNorm(channels, momentum=0.9, epsilon=1e-5, rngs=rngs)


def _halved(x: Array) -> Array:
    return nnx.avg_pool(x, (2, 2), (2, 2), "SAME", count_include_pad=False)


def _same(x: Array) -> Array:
    return x


class ResidualBlock(nnx.Module):
    """Convolutions and a shortcut. Each shape is (inputs, outputs, size, stride, groups)."""

    def __init__(self, shapes: Sequence[Shape], stride: int, pools: bool, rngs: nnx.Rngs) -> None:
        inputs, outputs, self.depth = shapes[0][0], shapes[-1][1], len(shapes)
        for number, shape in enumerate(shapes, 1):
            setattr(self, f"conv{number}", _conv(*shape, rngs))
            setattr(self, f"bn{number}", _norm(shape[1], rngs))
        projection = []
        if stride != 1 or inputs != outputs:
            conv = _conv(inputs, outputs, 1, 1 if pools else stride, 1, rngs)
            projection = [_same if stride == 1 else _halved] * pools + [conv, _norm(outputs, rngs)]
        self.downsample = nnx.List(projection)

    def __call__(self, x: Array) -> Array:
        y = x
        for number in range(1, self.depth + 1):
            y = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(y))
            y = nnx.relu(y) if number < self.depth else y
        for layer in self.downsample:
            x = layer(x)
        return nnx.relu(y + x)


class ResNet(nnx.Module):
    """The ResNet image classifier. The defaults are those of ResNet-18.

    `load` reads timm's ResNets of depth 10 to 200, their `c`, `d`, `s` and `t` forms, `wide_resnet`
    and `resnext`. Of their `model_args`, it follows `num_classes`, `in_chans`, `layers`,
    `channels`, `cardinality`, `base_width`, `stem_width`, `stem_type` and `avg_down`. It refuses
    variants with attention, blurring or GroupNorm, such as `seresnet50`.

    Args:
        depths: The number of blocks in each stage.
        bottleneck: Whether the blocks are bottlenecks, as in ResNet-50 and deeper ones.
        width: The channels of each stage, or of the first one if they double at each stage.
        stem: The channels of the stem's one 7×7 convolution, or of its three 3×3 ones.
        groups: The number of groups in a bottleneck's 3×3 convolution, as in ResNeXt.
        group_share: The channels of each group, as a multiple of the stage's channels.
        pools_shortcuts: Whether shortcuts downsample by average pooling instead of a stride.
        channels: The number of channels of a picture.
        num_classes: The number of classes. With 0, the model returns the pooled features.
        preprocessing: How a picture becomes its input. It is kept as an attribute.
        rngs: The random streams that initialize the weights.
    """

    def __init__(
        self,
        depths: Sequence[int] = (2, 2, 2, 2),
        *,
        bottleneck: bool = False,
        width: int | Sequence[int] = 64,
        stem: Sequence[int] | None = None,
        groups: int = 1,
        group_share: float = 1.0,
        pools_shortcuts: bool = False,
        channels: int = 3,
        num_classes: int = 1000,
        preprocessing: Preprocessing | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.preprocessing, self.stages = preprocessing, len(depths)
        widths = width if isinstance(width, Sequence) else [width << n for n in range(len(depths))]
        stem = widths[:1] if stem is None else stem
        if len(stem) not in (1, 3) or len(widths) != len(depths):
            raise ValueError(f"{stem=} must be 1 or 3 numbers, and {width=} fit {depths=}")
        if not bottleneck and (groups, group_share) != (1, 1):
            raise ValueError(f"{groups=} and {group_share=} need bottleneck=True")
        first = [_conv(channels, stem[0], 7 if len(stem) == 1 else 3, 2, 1, rngs)]
        for inputs, outputs in itertools.pairwise(stem):
            first += [_norm(inputs, rngs), nnx.relu, _conv(inputs, outputs, 3, 1, 1, rngs)]
        self.conv1 = first[0] if len(stem) == 1 else nnx.List(first)
        self.bn1, channels = _norm(stem[-1], rngs), stem[-1]
        for stage, (depth, own) in enumerate(zip(depths, widths, strict=True)):
            blocks, inner = [], int(own * group_share) * groups
            for index in range(depth):
                stride = 2 if stage > 0 and index == 0 else 1
                shapes = [(channels, own, 3, stride, 1), (own, own, 3, 1, 1)]
                if bottleneck:
                    middle = (inner, inner, 3, stride, groups)
                    shapes = [(channels, inner, 1, 1, 1), middle, (inner, 4 * own, 1, 1, 1)]
                blocks.append(ResidualBlock(shapes, stride, pools_shortcuts, rngs))
                channels = shapes[-1][1]
            setattr(self, f"layer{stage + 1}", nnx.List(blocks))
        self.fc = nnx.Linear(channels, num_classes, rngs=rngs) if num_classes else None

    def __call__(self, x: Array) -> Array:
        """Classify a batch of pictures.

        Args:
            x: Preprocessed pictures of shape `(batch, height, width, channels)`, at any size.

        Returns:
            Logits of shape `(batch, num_classes)`, or the pooled features if there are no classes.
        """
        for layer in self.conv1 if isinstance(self.conv1, nnx.List) else [self.conv1]:
            x = layer(x)
        x = nnx.relu(self.bn1(x))
        x = nnx.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage in range(1, self.stages + 1):
            for block in getattr(self, f"layer{stage}"):
                x = block(x)
        return x.mean((1, 2)) if self.fc is None else self.fc(x.mean((1, 2)))

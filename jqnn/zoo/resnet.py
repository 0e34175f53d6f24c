"""ResNet (He et al., 2015) in Flax NNX, with the layer names of timm's checkpoints."""

from collections.abc import Sequence

from flax import nnx
from jax import Array

from jqnn.data.pictures import Preprocessing


def _conv(inputs: int, outputs: int, size: int, stride: int, rngs: nnx.Rngs) -> nnx.Conv:
    return nnx.Conv(
        inputs, outputs, (size, size), stride, padding=size // 2, use_bias=False, rngs=rngs
    )


def _norm(channels: int, rngs: nnx.Rngs) -> nnx.BatchNorm:
    return nnx.BatchNorm(channels, momentum=0.9, epsilon=1e-5, rngs=rngs)


class Block(nnx.Module):
    """Two 3×3 convolutions, or a 1×1, 3×3, 1×1 bottleneck, beside a shortcut."""

    def __init__(
        self, inputs: int, width: int, stride: int, bottleneck: bool, rngs: nnx.Rngs
    ) -> None:
        self.outputs = 4 * width if bottleneck else width
        shapes = [(inputs, width, 3, stride), (width, width, 3, 1)]
        if bottleneck:
            shapes = [(inputs, width, 1, 1), (width, width, 3, stride), (width, self.outputs, 1, 1)]
        self.depth = len(shapes)
        for number, shape in enumerate(shapes, 1):
            setattr(self, f"conv{number}", _conv(*shape, rngs))
            setattr(self, f"bn{number}", _norm(shape[1], rngs))
        projection = []
        if stride != 1 or inputs != self.outputs:
            projection = [_conv(inputs, self.outputs, 1, stride, rngs), _norm(self.outputs, rngs)]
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
    """Pictures of shape `(batch, height, width, 3)` to logits.

    Args:
        depths: The number of blocks in each stage; the default is ResNet-18.
        bottleneck: Whether blocks are those of ResNet-50 and deeper.
        width: The channels of the first stage.
        preprocessing: How pictures become this model's input, kept as an attribute.
    """

    def __init__(
        self,
        depths: Sequence[int] = (2, 2, 2, 2),
        *,
        bottleneck: bool = False,
        width: int = 64,
        num_classes: int = 1000,
        preprocessing: Preprocessing | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.preprocessing, self.stages = preprocessing, len(depths)
        self.conv1, self.bn1 = _conv(3, width, 7, 2, rngs), _norm(width, rngs)
        channels = width
        for stage, depth in enumerate(depths):
            blocks = []
            for index in range(depth):
                stride = 2 if stage > 0 and index == 0 else 1
                blocks.append(Block(channels, width << stage, stride, bottleneck, rngs))
                channels = blocks[-1].outputs
            setattr(self, f"layer{stage + 1}", nnx.List(blocks))
        self.fc = nnx.Linear(channels, num_classes, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        x = nnx.relu(self.bn1(self.conv1(x)))
        x = nnx.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage in range(1, self.stages + 1):
            for block in getattr(self, f"layer{stage}"):
                x = block(x)
        return self.fc(x.mean((1, 2)))

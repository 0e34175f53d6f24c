"""Networks as plain descriptions, from which each library builds its own, with random weights.

Shapes are channels-last. A window of size `n` is padded by `n // 2` unless it says otherwise.
"""

from typing import Any, NamedTuple

SLOPE = 0.1  # of leaky_relu


class Conv(NamedTuple):
    inputs: int
    outputs: int
    size: int
    stride: int = 1
    activation: str | None = None
    groups: int = 1
    is_padded: bool = True
    is_transposed: bool = False

    @property
    def padding(self) -> int:
        return self.size // 2 * self.is_padded


class Linear(NamedTuple):
    inputs: int
    outputs: int
    activation: str | None = None


class MaxPool(NamedTuple):
    size: int
    stride: int
    padding: int = 0


class Residual(NamedTuple):
    main: tuple[Any, ...]
    shortcut: tuple[Any, ...] = ()
    activation: str | None = None


class Head(NamedTuple):
    """From space and channels to features."""

    averages: bool


def resnet18() -> tuple[Any, ...]:
    def block(inputs: int, width: int) -> Residual:
        stride = width // inputs
        main = Conv(inputs, width, 3, stride, "relu"), Conv(width, width, 3)
        return Residual(main, (Conv(inputs, width, 1, 2),) * (stride > 1), "relu")

    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    stem = Conv(3, 64, 7, 2, "relu"), MaxPool(3, 2, 1)
    return *stem, *map(block, widths, widths[1:]), Head(averages=True), Linear(512, 1000)


def mobilenet_v2() -> tuple[Any, ...]:
    layers: list[Any] = [Conv(3, 32, 3, 2, "relu6"), Conv(32, 32, 3, 1, "relu6", 32)]
    layers.append(Conv(32, inputs := 16, 1))
    stages = ((24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1))
    for width, blocks, first_stride in stages:
        for stride in (first_stride, *[1] * (blocks - 1)):
            wide = 6 * inputs
            expand = Conv(inputs, wide, 1, 1, "relu6")
            block = expand, Conv(wide, wide, 3, stride, "relu6", wide), Conv(wide, width, 1)
            layers += [Residual(block)] if inputs == width else block
            inputs = width
    return *layers, Conv(320, 1280, 1, 1, "relu6"), Head(averages=True), Linear(1280, 1000)


def voxnet() -> tuple[Any, ...]:
    """The network of `modelnet10.py`, but for one more voxel of padding at the start."""
    return (
        Conv(1, 32, 5, 2, "leaky_relu"),
        Conv(32, 32, 3, 1, "leaky_relu", is_padded=False),
        MaxPool(2, 2),
        Conv(32, 64, 3, 1, "leaky_relu"),
        Conv(64, 64, 3, 1, "leaky_relu", is_padded=False),
        MaxPool(2, 2),
        Head(averages=False),
        Linear(512, 128, "relu"),
        Linear(128, 10),
    )


def darknet() -> tuple[Any, ...]:
    """Darknet-19 as far as 512 channels."""

    def unit(inputs: int, outputs: int, size: int = 3) -> Conv:
        return Conv(inputs, outputs, size, 1, "leaky_relu")

    layers: list[Any] = [unit(3, 32), MaxPool(2, 2), unit(32, 64)]
    for width, pairs in ((128, 1), (256, 1), (512, 2)):
        pair = unit(width, width // 2, 1), unit(width // 2, width)
        layers += [MaxPool(2, 2), unit(width // 2, width), *pair * pairs]
    return *layers, Head(averages=True), Linear(512, 1000)

"""Pictures as a model takes them."""

import dataclasses
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from jqnn._util import PathLike, existing_file, first_line, lookup

_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".webp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
)
_FILTERS = {name.lower(): member for name, member in Image.Resampling.__members__.items()}


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """Resize, crop the centre, scale to [0, 1] and normalize. Call it on a path or a PIL image.

    Attributes:
        size: The side of the crop, or its height and width. None keeps each picture as it is.
        crop_fraction: The share of the picture's shorter side that the crop keeps. A picture
            that already has the crop's size is neither resized nor cropped.
        mean, std: One number per channel: three for RGB, or one for grey.
        interpolation: The name of a Pillow filter.
        channels_first: Gives `(channels, height, width)`.
        dtype: "float32"; or "uint8" for the pixels themselves, or "int8" for those less 128.
    """

    size: int | tuple[int, int] | None = None
    crop_fraction: float = 1.0
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)
    interpolation: str = "bicubic"
    channels_first: bool = False
    dtype: str = "float32"

    def __post_init__(self) -> None:
        lookup("interpolation", self.interpolation, _FILTERS)
        lookup("dtype", self.dtype, dict.fromkeys(("float32", "uint8", "int8")))
        if self.dtype != "float32" and (any(self.mean) or set(self.std) != {1}):
            raise ValueError(f"mean and std are for floats, but the pictures are {self.dtype}")
        if self.size is not None and np.min(self.size) < 1:
            raise ValueError(f"size must be positive, got {self.size}")
        if not 0 < self.crop_fraction <= 1:
            raise ValueError(
                f"crop_fraction must be above 0 and at most 1, got {self.crop_fraction}"
            )
        if len(self.mean) not in (1, 3) or len(self.std) != len(self.mean) or 0 in self.std:
            raise ValueError(
                "mean and std need 1 or 3 numbers each, and std no zero, "
                f"got mean={self.mean} and std={self.std}"
            )

    def __call__(self, picture: PathLike | Image.Image) -> np.ndarray:
        """An array of shape `(height, width, channels)`, unless channels come first."""
        image = picture if isinstance(picture, Image.Image) else read_picture(picture)
        image = _eight_bit(image).convert("RGB" if len(self.mean) == 3 else "L")
        if self.size is not None:
            image = self._cropped(image, *np.broadcast_to(self.size, 2).tolist())
        pixels: np.ndarray = np.atleast_3d(np.asarray(image, np.float32))
        if self.dtype == "float32":
            mean, std = (np.array(numbers, np.float32) for numbers in (self.mean, self.std))
            pixels = (pixels / 255 - mean) / std
        else:
            pixels = (pixels + np.iinfo(self.dtype).min).astype(self.dtype)
        return pixels.transpose(2, 0, 1) if self.channels_first else pixels

    def _cropped(self, image: Image.Image, height: int, width: int) -> Image.Image:
        if image.size == (width, height):
            return image
        sides = zip((width, height), image.size, strict=True)
        zoom = max(Fraction(int(kept / self.crop_fraction), own) for kept, own in sides)
        across, down = (int(side * zoom) for side in image.size)
        left, top = round((across - width) / 2), round((down - height) / 2)
        resized = image.resize((across, down), _FILTERS[self.interpolation])
        return resized.crop((left, top, left + width, top + height))


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def find_pictures(folder: Path) -> list[Path]:
    """The pictures in a folder and its subfolders, by name. Hidden files are passed over."""
    pictures = sorted(filter(is_picture, _files(folder, frozenset())))
    if not pictures:
        raise ValueError(f"the folder {str(folder)!r} holds no pictures ({' '.join(_SUFFIXES)})")
    return pictures


def _files(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Follows links to folders, but not back to one that holds them."""
    if (real := folder.resolve()) not in above:
        for path in folder.iterdir():
            if not path.name.startswith("."):
                yield from _files(path, above | {real}) if path.is_dir() else [path]


def read_picture(path: PathLike) -> Image.Image:
    """A picture, turned upright if its EXIF data says so."""
    file = existing_file(path, "the picture")
    try:
        with Image.open(file) as image:
            return ImageOps.exif_transpose(image)
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise ValueError(f"cannot read the picture {str(path)!r}: {first_line(error)}") from error


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow would clip 16-bit grey to white rather than scale it."""
    if image.mode == "F":
        raise ValueError("a floating-point picture has no known range: save it as a .npy file")
    if image.mode.startswith("I"):
        pixels: Any = np.asarray(image)
        return Image.fromarray(np.round(pixels.clip(0, 65535) / 257).astype(np.uint8))
    return image.convert("RGBA") if image.mode == "P" else image

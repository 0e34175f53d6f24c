"""Finding pictures, and turning them into a model's input."""

import dataclasses
import importlib
import mimetypes
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jqnn._util import PathLike, extra, lookup

if TYPE_CHECKING:
    from PIL.Image import Image

FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # in Pillow's order

# Pictures that Pillow may not know. They are errors, rather than stray files.
_OTHER_SUFFIXES = (
    *(".avif", ".heic", ".heif", ".hif", ".jxl", ".jxr", ".mpo", ".svg", ".exr", ".hdr", ".dcm"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"),
)


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """The steps that turn a picture into a model's input: resize, crop the centre and normalize.

    `zoo.load` puts one in `model.preprocessing`. Call it on a path or a PIL image. A float result
    is `(pixels / 255 - mean) / std`. Calling it needs the extra `zoo`.

    Attributes:
        size: The side of the result, or its height and width. None keeps each picture's size.
        crop_fraction: The share of the picture's shorter side that the crop keeps. A picture
            that already has the crop's size is neither resized nor cropped.
        mean: What is subtracted from each channel: three numbers for RGB, or one for grey.
        std: What each channel is then divided by.
        interpolation: The name of a Pillow filter, such as "bilinear".
        channels_first: Whether the result is `(channels, height, width)`.
        dtype: "float32", "uint8" for the pixels themselves, or "int8" for the pixels minus 128.
        crop: If False, the whole picture is resized to `size`, whatever its proportions.

    Examples:
        >>> from PIL import Image
        >>> from jqnn import zoo
        >>> preprocessing = zoo.Preprocessing(size=224, crop_fraction=0.875)
        >>> preprocessing(Image.new("RGB", (640, 480))).shape
        (224, 224, 3)
    """

    size: int | tuple[int, int] | None = None
    crop_fraction: float = 1.0
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)
    interpolation: str = "bicubic"
    channels_first: bool = False
    dtype: str = "float32"
    crop: bool = True

    def __post_init__(self) -> None:
        lookup("interpolation", self.interpolation, dict.fromkeys(FILTERS))
        lookup("dtype", self.dtype, dict.fromkeys(("float32", "uint8", "int8")))
        if self.dtype != "float32" and (any(self.mean) or set(self.std) != {1}):
            raise ValueError(f"mean and std are for floats, but the pictures are {self.dtype}")
        if self.size is not None and np.min(self.size) < 1:
            raise ValueError(f"size must be positive, got {self.size}")
        if not 0 < self.crop_fraction <= 1:
            raise ValueError(
                f"crop_fraction must be above 0 and at most 1, got {self.crop_fraction}"
            )
        if not self.crop and self.crop_fraction != 1:
            raise ValueError(f"crop_fraction={self.crop_fraction} has no effect with crop=False")
        if not np.isfinite([*self.mean, *self.std]).all():
            raise ValueError(f"mean={self.mean} and std={self.std} must be finite")
        if len(self.mean) not in (1, 3) or len(self.std) != len(self.mean) or 0 in self.std:
            raise ValueError(
                "mean and std need 1 or 3 numbers each, and std no zero, "
                f"got mean={self.mean} and std={self.std}"
            )

    def __call__(self, picture: "PathLike | Image") -> np.ndarray:
        """Prepare one picture.

        A file is turned upright by its EXIF orientation, and an animation is read as its first
        frame. Transparent parts become white. Grey of 12 or 16 bits is scaled from its full range.
        A 32-bit picture is read as 0 to 1, 0 to 255, 0 to 65,535 or its integers' full range,
        whichever its values span.

        Args:
            picture: The path of a file that Pillow opens, or a PIL image.

        Returns:
            An array of shape `(height, width, channels)`, unless `channels_first` is set.

        Raises:
            ValueError: If the file cannot be read, or 32-bit values fit none of those ranges.
        """
        pillow = _pillow()
        image = pillow.read_picture(picture).convert("RGB" if len(self.mean) == 3 else "L")
        if self.size is not None:
            height, width = np.broadcast_to(self.size, 2).tolist()
            fraction = self.crop_fraction if self.crop else None
            image = pillow.resized(image, height, width, fraction, self.interpolation)
        elif self.crop_fraction != 1:
            raise ValueError(f"crop_fraction={self.crop_fraction} needs a size to crop to")
        pixels: np.ndarray = np.atleast_3d(np.asarray(image, np.float32))
        if self.dtype == "float32":
            mean, std = (np.array(numbers, np.float32) for numbers in (self.mean, self.std))
            pixels = (pixels / 255 - mean) / std
        else:
            pixels = (pixels + np.iinfo(self.dtype).min).astype(self.dtype)
        return pixels.transpose(2, 0, 1) if self.channels_first else pixels


def _pillow() -> Any:
    extra("PIL", "zoo")
    return importlib.import_module("jqnn.data.pillow")


def is_picture(path: Path) -> bool:
    """Whether its suffix or its first bytes are a picture's."""
    try:
        return has_picture_suffix(path) or (path.is_file() and _pillow().knows_content(path))
    except ImportError:  # arrays are read without Pillow
        return False


def has_picture_suffix(path: Path) -> bool:
    suffix = path.suffix.lower()
    try:
        return suffix in _OTHER_SUFFIXES or _pillow().knows_suffix(suffix)
    except ImportError:
        return mimetypes.types_map.get(suffix, "").startswith("image/")


def find_pictures(folder: Path) -> list[Path]:
    """List the pictures in a folder and its subfolders, by name. Hidden files are left out."""
    _pillow()
    pictures = sorted(filter(is_picture, _files(folder, frozenset())))
    if not pictures:
        raise ValueError(f"the folder {str(folder)!r} holds no pictures")
    return pictures


def _files(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """Follows links to folders, but not back to one that holds them."""
    if (real := folder.resolve()) not in above:
        for path in folder.iterdir():
            if not path.name.startswith("."):
                yield from _files(path, above | {real}) if path.is_dir() else [path]

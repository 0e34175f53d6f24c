"""Pictures as a model takes them."""

import contextlib
import dataclasses
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from jqnn._util import PathLike, existing_file, first_line, lookup

_NOT_PICTURES = ("BUFR", "GRIB", "HDF5", "MPEG")  # Pillow knows them, but has no decoder
# Pictures that Pillow may not know. They are errors, rather than stray files.
_OTHER_SUFFIXES = (
    *(".avif", ".heic", ".heif", ".hif", ".jxl", ".jxr", ".mpo", ".svg", ".exr", ".hdr", ".dcm"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"),
)
_SIGNED_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "TIFF")  # their first bytes tell them from others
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
        crop: If False, the whole picture is resized to `size`, whatever its proportions.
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
        if not self.crop and self.crop_fraction != 1:
            raise ValueError(f"crop_fraction={self.crop_fraction} has no effect with crop=False")
        if not np.isfinite([*self.mean, *self.std]).all():
            raise ValueError(f"mean={self.mean} and std={self.std} must be finite")
        if len(self.mean) not in (1, 3) or len(self.std) != len(self.mean) or 0 in self.std:
            raise ValueError(
                "mean and std need 1 or 3 numbers each, and std no zero, "
                f"got mean={self.mean} and std={self.std}"
            )

    def __call__(self, picture: PathLike | Image.Image) -> np.ndarray:
        """An array of shape `(height, width, channels)`, unless channels come first."""
        image = _shown(picture) if isinstance(picture, Image.Image) else read_picture(picture)
        image = image.convert("RGB" if len(self.mean) == 3 else "L")
        if self.size is not None:
            image = self._resized(image, *np.broadcast_to(self.size, 2).tolist())
        elif self.crop_fraction != 1:
            raise ValueError(f"crop_fraction={self.crop_fraction} needs a size to crop to")
        pixels: np.ndarray = np.atleast_3d(np.asarray(image, np.float32))
        if self.dtype == "float32":
            mean, std = (np.array(numbers, np.float32) for numbers in (self.mean, self.std))
            pixels = (pixels / 255 - mean) / std
        else:
            pixels = (pixels + np.iinfo(self.dtype).min).astype(self.dtype)
        return pixels.transpose(2, 0, 1) if self.channels_first else pixels

    def _resized(self, image: Image.Image, height: int, width: int) -> Image.Image:
        if image.size == (width, height):
            return image
        if not self.crop:
            return image.resize((width, height), _FILTERS[self.interpolation])
        sides = zip((width, height), image.size, strict=True)
        zoom = max(Fraction(int(kept / self.crop_fraction), own) for kept, own in sides)
        across, down = (int(side * zoom) for side in image.size)
        left, top = round((across - width) / 2), round((down - height) / 2)
        resized = image.resize((across, down), _FILTERS[self.interpolation])
        return resized.crop((left, top, left + width, top + height))


def is_picture(path: Path) -> bool:
    """By its suffix or, whatever its name, by its first bytes."""
    if has_picture_suffix(path):
        return True
    if path.is_file():
        with contextlib.suppress(OSError), Image.open(path, formats=_SIGNED_FORMATS):
            return True
    return False


def has_picture_suffix(path: Path) -> bool:
    suffix = path.suffix.lower()
    format = Image.registered_extensions().get(suffix)
    return (format in Image.OPEN and format not in _NOT_PICTURES) or suffix in _OTHER_SUFFIXES


def find_pictures(folder: Path) -> list[Path]:
    """The pictures in a folder and its subfolders, by name. Hidden files are passed over."""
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


def read_picture(path: PathLike) -> Image.Image:
    """A picture as a viewer shows it, turned upright if its EXIF data says so."""
    file = existing_file(path, "the picture")
    try:
        with Image.open(file) as image:
            ImageOps.exif_transpose(image, in_place=True)
            return _shown(image)
    except Exception as error:  # each of Pillow's decoders has errors of its own
        cause = first_line(error).removeprefix("ValueError: ")
        raise ValueError(f"cannot read the picture {str(path)!r}: {cause}") from error


def _shown(image: Image.Image) -> Image.Image:
    """With eight bits a channel, and on white where it is transparent."""
    if image.mode[0] in "IF":
        return _deep_grey(image)
    if not image.has_transparency_data:
        return image.copy()
    colours = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), colours)


def _deep_grey(image: Image.Image) -> Image.Image:
    """Pillow would clip grey of more than eight bits, rather than scale it."""
    pixels: Any = np.asarray(image)
    tags = getattr(image, "tag_v2", {})
    if tags and pixels.dtype == np.int32 and tags.get(ExifTags.Base.SampleFormat, (1,)) == (1,):
        pixels = pixels.view(np.uint32)  # Pillow has no such mode
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        white = 2 ** tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1
    else:
        white = _white(pixels)
    grey = np.round(pixels / (white / 255))
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # zero is white
        grey = 255 - grey
    if "transparency" in image.info:
        grey[pixels == image.info["transparency"]] = 255
    return Image.fromarray(grey.astype(np.uint8))


def _white(pixels: np.ndarray) -> int:
    """A file of 32-bit values does not say which is white, so their range has to."""
    low, high = pixels.min().item(), pixels.max().item()
    # Each white, with the least that the brightest pixel must be. Dimmer ones would come out black.
    if pixels.dtype.kind == "f":
        ranges = {1: 0, 255: 16, 65535: 1024}
    else:
        ranges = {255: 0, 65535: 1024, np.iinfo(pixels.dtype).max: 2**26}
    for white, least in ranges.items():
        if -white / 512 < low and least <= high < white + white / 512:
            return white
    raise ValueError(
        f"its {pixels.dtype} values, from {low:g} to {high:g}, do not tell which is white. "
        "Save it with 8 or 16 bits, or as a .npy file"
    )

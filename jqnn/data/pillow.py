"""Decoding and resizing pictures. Only this module imports Pillow, which is optional."""

import contextlib
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from jqnn._util import PathLike, existing_file, first_line

_NOT_PICTURES = ("BUFR", "GRIB", "HDF5", "MPEG")  # Pillow knows them, but has no decoder
_SIGNED_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "TIFF")  # their first bytes tell them from others


def knows_suffix(suffix: str) -> bool:
    format = Image.registered_extensions().get(suffix)
    return format in Image.OPEN and format not in _NOT_PICTURES


def knows_content(file: Path) -> bool:
    with contextlib.suppress(OSError), Image.open(file, formats=_SIGNED_FORMATS):
        return True
    return False


def resized(
    image: Image.Image, height: int, width: int, crop_fraction: float | None, interpolation: str
) -> Image.Image:
    """Resize the whole image or, with a `crop_fraction`, keep its proportions and crop it."""
    resample = Image.Resampling[interpolation.upper()]
    if image.size == (width, height):
        return image
    if crop_fraction is None:
        return image.resize((width, height), resample)
    sides = zip((width, height), image.size, strict=True)
    zoom = max(Fraction(int(kept / crop_fraction), own) for kept, own in sides)
    across, down = (int(side * zoom) for side in image.size)
    left, top = round((across - width) / 2), round((down - height) / 2)
    return image.resize((across, down), resample).crop((left, top, left + width, top + height))


def read_picture(path: PathLike | Image.Image) -> Image.Image:
    """Return a picture as a viewer shows it. A file is turned upright by its EXIF data."""
    if isinstance(path, Image.Image):
        return _shown(path)
    file = existing_file(path, "the picture")
    try:
        with Image.open(file) as image:
            ImageOps.exif_transpose(image, in_place=True)
            return _shown(image)
    except Exception as error:  # each of Pillow's decoders has errors of its own
        cause = first_line(error).removeprefix("ValueError: ")
        raise ValueError(f"cannot read the picture {str(path)!r}: {cause}") from error


def _shown(image: Image.Image) -> Image.Image:
    """Convert to eight bits a channel, and put transparent parts on white."""
    if image.mode[0] in "IF":
        return _deep_grey(image)
    if not image.has_transparency_data:
        return image.copy()
    colours = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), colours)


def _deep_grey(image: Image.Image) -> Image.Image:
    """Scale grey of more than eight bits, which Pillow would clip."""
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
    """Infer the value of white from the range, since a 32-bit file does not state it."""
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

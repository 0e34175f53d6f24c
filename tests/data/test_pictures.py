import struct

import numpy as np
import pytest
from PIL import Image, features

from jqnn.data.pictures import Preprocessing, find_pictures

GREY = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA", "CMYK", "P", "I;16"])
def test_every_mode_gives_the_same_pixels(tmp_path, mode):
    deep = Image.fromarray(GREY.astype(np.uint16) * 257)
    (deep if mode == "I;16" else Image.fromarray(GREY).convert(mode)).save(tmp_path / "p.tif")
    expected = np.repeat(GREY[..., None], 3, -1) / np.float32(255)
    np.testing.assert_array_equal(Preprocessing()(tmp_path / "p.tif"), expected)


def grey_of(path):
    return Preprocessing(mean=(0,), std=(1,), dtype="uint8")(path)[..., 0]


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_black_ink_on_a_transparent_picture_is_on_white(tmp_path, mode):
    ink = Image.fromarray(np.dstack([np.zeros((4, 6, 3), np.uint8), GREY]))
    if mode == "P":
        ink = Image.fromarray(GREY)
        ink.putpalette(bytes(768))
        ink.info["transparency"] = bytes(range(256))
    ink.convert(mode).save(tmp_path / "p.png")
    np.testing.assert_array_equal(grey_of(tmp_path / "p.png"), 255 - GREY)
    np.testing.assert_array_equal(grey_of(ink), 255 - GREY)


@pytest.mark.parametrize(
    ("name", "pixels", "colour"),
    [
        ("p.png", GREY, 0),
        ("p.png", np.dstack([GREY] * 3), (0, 0, 0)),
        ("p.png", GREY * np.uint16(257), 0),
        ("p.gif", GREY, 0),
    ],
)
def test_a_transparent_colour_is_white(tmp_path, name, pixels, colour):
    Image.fromarray(pixels).save(tmp_path / name, transparency=colour)
    np.testing.assert_array_equal(grey_of(tmp_path / name), np.where(GREY, GREY, 255))


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("p.tif", np.int32(GREY)),
        ("p.tif", np.int32(GREY) * 257),
        ("p.tif", np.int32(GREY / 255 * (2**31 - 1))),
        ("p.tif", np.float32(GREY)),
        ("p.tif", np.float32(GREY / 255)),
        ("p.tif", (GREY * np.uint16(257)).astype(">u2")),
        ("p.pfm", np.float32(GREY / 255)),
        ("p.pgm", GREY * np.uint16(257)),
        ("p.png", GREY * np.uint16(257)),
    ],
)
def test_deep_grey_is_scaled_by_its_range(tmp_path, name, pixels):
    Image.fromarray(pixels).save(tmp_path / name)
    np.testing.assert_array_equal(grey_of(tmp_path / name), GREY)


@pytest.mark.parametrize("name", ["p.png", "p.pgm", "p.tif"])
def test_a_dark_picture_of_16_bits_stays_dark(tmp_path, name):
    Image.fromarray(np.uint16(GREY)).save(tmp_path / name)
    assert grey_of(tmp_path / name).max() == 1


@pytest.mark.parametrize(
    ("bits", "zero_is_black", "content", "expected"),
    [
        (32, 1, struct.pack("<2I", 0x40404040, 0xFFFFFFFF), [64, 255]),
        (16, 0, struct.pack("<2H", 0x4040, 0xFFFF), [191, 0]),
        (12, 1, bytes.fromhex("404fff"), [64, 255]),
    ],
)
def test_tiffs_that_pillow_does_not_write(tmp_path, bits, zero_is_black, content, expected):
    tags = {256: 2, 257: 1, 258: bits, 259: 1, 262: zero_is_black, 273: 110, 278: 1}
    tags[279] = len(content)
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    (tmp_path / "p.tif").write_bytes(b"II*\0\x08\0\0\0\x08\0" + entries + bytes(4) + content)
    assert grey_of(tmp_path / "p.tif").tolist() == [expected]


@pytest.mark.parametrize(
    "pixels",
    [np.int32([-1000, 400]), np.int32([0, 10**5]), np.float32([0, 1.5]), np.float32([0, np.nan])],
)
def test_a_range_that_has_no_known_white_is_refused(tmp_path, pixels):
    Image.fromarray(pixels[None]).save(tmp_path / "p.tif")
    with pytest.raises(ValueError, match=r"p\.tif.*do not tell which is white"):
        grey_of(tmp_path / "p.tif")


def test_every_picture_of_a_folder_is_found(tmp_path):
    names = ["a.avif", "b.jp2", "c.tga", "d.pnm", "e.qoi", "f.pcx"]
    assert features.check("avif")
    for name in names:
        Image.fromarray(GREY).convert("RGB").save(tmp_path / name, quality=100)
    Image.fromarray(GREY).save(tmp_path / "g", "PNG")
    for name in ("labels.h5", "notes", "labels.csv"):
        (tmp_path / name).write_text("1,2,3")
    found = find_pictures(tmp_path)
    assert [path.name for path in found] == [*names, "g"]
    for path in found:
        np.testing.assert_allclose(np.int32(grey_of(path)), GREY, atol=2)


def test_a_picture_that_cannot_be_read_is_not_passed_over(tmp_path):
    (tmp_path / "a.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(ValueError, match=r"cannot read the picture .*a\.HEIC"):
        Preprocessing()(*find_pictures(tmp_path))


def test_a_crop_fraction_needs_a_crop():
    with pytest.raises(ValueError, match="no effect with crop=False"):
        Preprocessing(2, 0.5, crop=False)
    with pytest.raises(ValueError, match="needs a size"):
        Preprocessing(None, 0.5)(Image.fromarray(GREY))


def test_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(GREY)).save(tmp_path / "p.png", exif=exif)
    found = Preprocessing(mean=(0,), std=(1 / 255,))(tmp_path / "p.png")
    np.testing.assert_allclose(found[..., 0], GREY, rtol=1e-6)


def test_the_centre_is_cropped_and_normalized():
    preprocess = Preprocessing(2, crop_fraction=0.5, mean=(0.5,), std=(0.25,))
    expected = (GREY[1:3, 2:4] / 255 - 0.5) / 0.25
    np.testing.assert_allclose(preprocess(Image.fromarray(GREY))[..., 0], expected, atol=1e-6)


def test_folders_are_searched_in_order_without_stray_files(tmp_path):
    for name in ("b/2.JPEG", "a.png", "b/1.jpg", "notes.txt", "._a.png", ".cache/x.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert [path.name for path in find_pictures(tmp_path)] == ["a.png", "1.jpg", "2.JPEG"]


def test_links_to_folders_are_followed_but_not_in_circles(tmp_path):
    for name in ("data", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "elsewhere" / "cat.png").touch()
    (tmp_path / "data" / "cats").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data" / "again").symlink_to(tmp_path / "data")
    assert find_pictures(tmp_path / "data") == [tmp_path / "data" / "cats" / "cat.png"]

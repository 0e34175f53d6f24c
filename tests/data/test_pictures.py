import numpy as np
import pytest
from PIL import Image

from jqnn.data.pictures import Preprocessing, find_pictures

GREY = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA", "CMYK", "P", "I;16"])
def test_every_mode_gives_the_same_pixels(tmp_path, mode):
    deep = Image.fromarray(GREY.astype(np.uint16) * 257)
    (deep if mode == "I;16" else Image.fromarray(GREY).convert(mode)).save(tmp_path / "p.tif")
    expected = np.repeat(GREY[..., None], 3, -1) / np.float32(255)
    np.testing.assert_array_equal(Preprocessing()(tmp_path / "p.tif"), expected)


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

"""The demo reads an image right, or refuses it in one line."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from jaxgpuops.cli.errors import CommandError
from jaxgpuops.cli.pictures import read_grey

pytest.importorskip("OpenImageIO")

ROWS, COLUMNS = np.indices((40, 56))
WAVES = np.sin(COLUMNS / 3 + ROWS / 7) + ROWS / 39 * np.cos(COLUMNS / 9)
GREY = (WAVES - WAVES.min()) / np.ptp(WAVES)


def levels(dtype):
    """Over most of an integer type's range."""
    if np.dtype(dtype).kind == "f":
        return (200 * GREY - 100).astype(dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return (low + 0.999 * GREY * (high - low)).astype(dtype)


@pytest.fixture
def through_tiff(tmp_path):
    def write_and_read(pixels, **options):
        tifffile.imwrite(tmp_path / "a.tif", pixels, **options)
        return read_grey(tmp_path / "a.tif")

    return write_and_read


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "f2", "f4", "f8"])
@pytest.mark.parametrize("options", [{}, {"byteorder": ">", "compression": "zlib"}])
def test_every_type_of_tiff(dtype, options, through_tiff):
    np.testing.assert_allclose(through_tiff(levels(dtype), **options), GREY, atol=0.006)


@pytest.mark.parametrize("pixels", [levels("u2"), np.uint16(255 * GREY), levels("f4")])
@pytest.mark.parametrize(("axis", "planes"), [(-1, "contig"), (0, "separate")])
def test_deep_colour(pixels, axis, planes, through_tiff):
    read = through_tiff(np.stack([pixels] * 3, axis), photometric="rgb", planarconfig=planes)
    np.testing.assert_allclose(read, GREY, atol=0.006)


STORED = {
    1: lambda x: x,
    2: np.fliplr,
    3: np.flip,
    4: np.flipud,
    5: np.transpose,
    6: np.rot90,
    7: lambda x: np.flip(x).T,
    8: lambda x: np.rot90(x, -1),
}


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("name", ["a.tif", "a.jpg", "a.png"])
def test_an_orientation_tag(name, orientation, tmp_path):
    stored, exif = STORED[orientation](levels("u1")), Image.Exif()
    exif[274] = orientation
    if name == "a.tif":
        tifffile.imwrite(tmp_path / name, stored, extratags=[(274, "H", 1, orientation)])
    else:
        Image.fromarray(stored).save(tmp_path / name, exif=exif, quality=100)
    np.testing.assert_allclose(read_grey(tmp_path / name), GREY, atol=0.02)


@pytest.mark.parametrize(
    ("mode", "name"),
    [("P", "a.png"), ("LA", "a.png"), ("RGBA", "a.png"), ("CMYK", "a.tif"), ("CMYK", "a.jpg")],
)
def test_other_kinds_of_colour(mode, name, tmp_path):
    options = {"quality": 100} if name == "a.jpg" else {}
    Image.fromarray(levels("u1")).convert(mode).save(tmp_path / name, **options)
    np.testing.assert_allclose(read_grey(tmp_path / name), GREY, atol=0.02)


@pytest.mark.parametrize("mark", [-3.4e38, 3.4e38, -9999, np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("where", [np.s_[0, 0], np.s_[:24]], ids=["one pixel", "most"])
def test_missing_data_flattens_nothing(mark, where, through_tiff):
    pixels = np.float32(GREY + 50)
    pixels[where] = mark
    read = through_tiff(pixels)
    np.testing.assert_allclose(read[24:], GREY[24:], atol=1e-4)
    assert (read[where] == (mark > 0)).all()


@pytest.mark.parametrize("value", [0, 7, np.nan])
def test_a_flat_image(value, through_tiff):
    assert not through_tiff(np.full((5, 6), value, np.float32)).any()


@pytest.mark.parametrize("name", ["a.tif", "a.jpg", "a.png", "a.bmp"])
def test_part_of_a_file_is_refused(name, tmp_path):
    path = tmp_path / name
    Image.fromarray(levels("u1")).save(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(CommandError, match=r"\Acan't read .*\Z"):
        read_grey(path)


def test_what_the_library_cannot_read_is_refused(through_tiff):
    with pytest.raises(CommandError, match="64 bits"):
        through_tiff(np.int64(levels("i4")))


def test_a_stack_gives_its_first_image(through_tiff):
    stack = np.stack([levels("u2"), ~levels("u2"), ~levels("u2")])
    np.testing.assert_allclose(through_tiff(stack, photometric="minisblack"), GREY, atol=1e-4)

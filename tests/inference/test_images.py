import io
import struct
import zlib

import numpy as np
import pytest
from inference.odd_images import ODD_IMAGES, encoded, turned
from PIL import Image

from molmo_gguf.errors import InputError
from molmo_gguf.inference.images import load_image


def png_that_claims(width, height):
    data = bytearray(encoded(Image.new("RGB", (1, 1))))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize("name", ODD_IMAGES)
def test_an_odd_image_gives_the_picture_that_a_viewer_shows(name, tmp_path):
    data, expected = ODD_IMAGES[name]
    (tmp_path / name).write_bytes(data)
    for source in (tmp_path / name, data, Image.open(io.BytesIO(data))):
        np.testing.assert_array_equal(load_image(source), expected)


def test_a_loaded_photo_is_not_turned_again():
    upright = load_image(turned(np.zeros((10, 30, 3), np.uint8), 6, "JPEG"))
    assert upright.size == load_image(upright).size == (30, 10)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not an image"),
        (b"<html>404</html>", "not an image"),
        (encoded(Image.new("RGB", (4, 4)), "EPS"), "not an image"),
        (ODD_IMAGES["rgba.png"][0][:900], "cut short"),
        # These hold one pixel's data, so the limit is seen to come before any decoding.
        (png_that_claims(12500, 12500), "past the limit"),
        (png_that_claims(90000, 90000), "past the limit"),
        (png_that_claims(100001, 1), "past the limit"),
        (None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_by_name(data, cause, tmp_path):
    if data is not None:
        (tmp_path / "bad.png").write_bytes(data)
    with pytest.raises(InputError, match=rf"bad\.png.*{cause}"):
        load_image(tmp_path / "bad.png")

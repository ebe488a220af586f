import io
import os
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from smallobjdb.errors import UnreadableError
from smallobjdb.features.keypoint_format import MAX_PICTURE_SIDE
from smallobjdb.media.file_types import is_video
from smallobjdb.media.pictures import convert_image_to_still, read_picture, read_pictures, read_pixel_count
from smallobjdb.media.stills import compute_working_size, convert_array_to_still
from tests.support.picture_variants import (
    encode_all_variants,
    encode_with_orientation,
    encode_with_pillow,
    make_raw_files,
)
from tests.support.videos import compute_mean_difference, make_scenery

PIXELS = 2_100_000
RAW_FILES = make_raw_files()

pytestmark = pytest.mark.filterwarnings("ignore:::PIL.Image", "ignore:::PIL.TiffImagePlugin")


@pytest.fixture(scope="module")
def files():
    return encode_all_variants(make_scenery(1))


@pytest.mark.parametrize("max_pixels", [PIXELS, 5000])
def test_all_format_variants_decode_to_the_same_picture(tmp_path, files, max_pixels, capfd):
    expected = convert_array_to_still(make_scenery(1), max_pixels)
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
        assert is_video(tmp_path / name) == (name == "moving.gif"), name
        assert read_pixel_count(data) == 320 * 180, name
        (still,) = read_pictures(tmp_path / name, max_pixels)
        assert (still.width, still.height, still.rgb.shape) == (320, 180, expected.rgb.shape), name
        assert still.rgb.flags.c_contiguous, name
        assert still.grey.flags.c_contiguous, name
        assert compute_mean_difference(still.grey, expected.grey) < 6, name
        assert name.startswith("grey") or compute_mean_difference(still.rgb, expected.rgb) < 6, name
    assert capfd.readouterr() == ("", "")


def test_corrupt_file_decodes_or_raises_unreadable_error(files):
    rng = np.random.default_rng(0)
    for name in "plain.jpg", "turned.png", "turned.webp", "turned.avif", "moving.gif", "turned.tif", "12-in-16.tif":
        with pytest.raises(UnreadableError, match=r"damaged"):
            read_picture(files[name][: len(files[name]) // 5], PIXELS)
        for _ in range(10):
            data = bytearray(files[name])
            data[rng.integers(16, 400)] ^= 1 << rng.integers(8)
            try:
                assert read_picture(bytes(data), PIXELS).grey.size <= PIXELS
            except UnreadableError as error:
                assert str(error)


def test_tiff_yields_pages_but_not_thumbnails():
    first, thumbnail, last = (
        Image.fromarray(rgb) for rgb in (make_scenery(1), make_scenery(1)[::4, ::4], make_scenery(2, 100, 150))
    )
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    pages = list(
        read_pictures(encode_with_pillow(first, "TIFF", save_all=True, append_images=[thumbnail, last]), PIXELS)
    )
    assert [page.rgb.tolist() for page in pages] == [make_scenery(1).tolist(), make_scenery(2, 100, 150).tolist()]


@pytest.mark.parametrize("colour", ["black", "white"])
def test_alpha_only_logo_is_composited_with_contrast(colour):
    logo = Image.new("RGBA", (60, 40), colour)
    logo.putalpha(Image.fromarray(np.pad(np.full((20, 40), 255, np.uint8), 10)))
    grey = read_picture(encode_with_pillow(logo, "PNG"), PIXELS).grey
    assert {grey[0, 0], grey[20, 30]} == {0, 255}


def test_background_contrasts_with_light_and_dark_artwork():
    logo = np.zeros((60, 120, 4), np.uint8)
    logo[10:50, 10:50], logo[25:35, 60:110] = (200, 0, 0, 255), 255
    still = read_picture(encode_with_pillow(Image.fromarray(logo), "PNG"), PIXELS)
    assert min(abs(int(still.grey[0, 0]) - int(level)) for level in still.grey[30, [30, 80]]) > 50
    assert np.array_equal(still.alpha, logo[..., 3])
    assert (
        read_picture(encode_with_pillow(Image.fromarray(make_scenery(1)).convert("RGBA"), "PNG"), PIXELS).alpha is None
    )


@pytest.mark.parametrize("progressive", [False, True])
def test_truncated_jpeg_is_distinguished_from_a_missing_end_marker(progressive):
    data = encode_with_pillow(Image.fromarray(make_scenery(1)), "JPEG", quality=92, progressive=progressive)
    assert compute_mean_difference(read_picture(data[:-2], PIXELS).rgb, make_scenery(1)) < 6
    with pytest.raises(UnreadableError, match="damaged or incomplete"):
        read_picture(data[:-400], PIXELS)


@pytest.mark.parametrize("name", RAW_FILES)
def test_camera_raw_file_is_rejected(name):
    with pytest.raises(UnreadableError, match="camera raw"):
        read_picture(RAW_FILES[name], PIXELS)


def test_elongated_picture_keeps_its_resolution():
    assert compute_working_size(1000, 8000, PIXELS) == (1000, 8000)


def test_pillow_image_is_oriented_like_its_file():
    image = Image.open(io.BytesIO(encode_with_orientation(Image.fromarray(make_scenery(1)), "PNG", 6)))
    assert np.array_equal(convert_image_to_still(image, PIXELS).rgb, make_scenery(1))


def test_downscaled_jpeg_preserves_coordinates():
    large = np.zeros((2403, 3205, 3), np.uint8)
    large[2000:2200, 2800:3000] = 255
    still = read_picture(encode_with_orientation(Image.fromarray(large), "JPEG", 6), 100_000)
    rows, columns = np.nonzero(still.grey > 127)
    assert (still.width, still.height) == (3205, 2403)
    assert [columns.mean() + 0.5, rows.mean() + 0.5] == pytest.approx([2900 * still.zoom, 2100 * still.zoom], abs=1)


def test_huge_and_very_wide_pictures_decode():
    scan = Image.new("1", (16_000, 12_500))
    scan.paste(1, (8000, 0, 16_000, 12_500))
    still = read_picture(encode_with_pillow(scan, "PNG", compress_level=1), PIXELS)
    assert (still.width, still.height, still.grey[0, 0], still.grey[-1, -1]) == (16_000, 12_500, 0, 255)
    assert read_picture(encode_with_pillow(Image.new("RGB", (2 * MAX_PICTURE_SIDE, 32)), "PNG"), PIXELS).grey.shape == (
        16,
        MAX_PICTURE_SIDE,
    )


@pytest.mark.parametrize("side", [18_000, 100_000])
def test_pixel_limit_is_enforced_from_the_header(side):
    data = bytearray(encode_with_pillow(Image.new("RGB", (8, 8)), "PNG"))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(UnreadableError, match="more than 300,000,000 pixels"):
        read_picture(bytes(data), PIXELS)


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 60_000), st.integers(1, 60_000), st.integers(4096, 16_000_000))
def test_working_size_respects_limits_and_aspect_ratio(width, height, pixels):
    scaled_width, scaled_height = compute_working_size(width, height, pixels)
    assert 1 <= scaled_width <= min(width, MAX_PICTURE_SIDE)
    assert 1 <= scaled_height <= min(height, MAX_PICTURE_SIDE)
    assert scaled_width * scaled_height <= min(pixels * max(1, width / height / 2, height / width / 2), 16_000_000)
    assert scaled_width == 1 or abs(scaled_height - height * scaled_width / width) <= 1
    if width * height <= pixels and max(width, height) <= MAX_PICTURE_SIDE:
        assert (scaled_width, scaled_height) == (width, height)


def test_non_picture_is_rejected_with_its_cause(tmp_path):
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "program.jpg").write_bytes(encode_with_pillow(Image.fromarray(make_scenery(1)), "EPS"))
    os.mkfifo(tmp_path / "pipe.jpg")
    (tmp_path / "unfinished.tif").write_bytes(b"II*" + bytes(99))
    causes = {
        "unfinished.tif": "no page",
        "empty.jpg": "empty",
        "program.jpg": "PostScript",
        "pipe.jpg": "not a regular file",
        "gone.jpg": "no such file",
        "": "directory",
    }
    for name, cause in causes.items():
        assert not is_video(tmp_path / name)
        with pytest.raises(UnreadableError, match=cause):
            read_picture(tmp_path / name, PIXELS)


def test_heic_error_names_the_extra_without_importing_av():
    script = """
import sys
sys.modules["pillow_heif"] = sys.modules["av"] = None
from smallobjdb.media.pictures import read_picture
read_picture(b"\\0\\0\\0\\x18ftypheic\\0\\0\\0\\0mif1heic", 9999)
"""
    assert "smallobjdb[heic]" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr


def test_array_input_is_copied_and_validated():
    rgb = make_scenery(1).copy()
    still = convert_array_to_still(rgb[:, ::-1], PIXELS)
    rgb[:] = 0
    assert np.array_equal(still.rgb, make_scenery(1)[:, ::-1])
    for grey in still.grey, still.grey[..., None]:
        assert np.array_equal(convert_array_to_still(grey, PIXELS).rgb[..., 2], still.grey)
    for invalid_array, cause in (
        (rgb / 255, "uint8"),
        (rgb.transpose(2, 0, 1), "shape"),
        (rgb[:0], "shape"),
        ([[1]], "list"),
    ):
        with pytest.raises(UnreadableError, match=cause):
            convert_array_to_still(invalid_array, PIXELS)

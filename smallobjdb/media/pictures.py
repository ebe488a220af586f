"""Decoding of picture files to upright stills at working size."""

import contextlib
import functools
import io
import os
import re
import threading
import warnings
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from smallobjdb.errors import UnreadableError
from smallobjdb.media import svg, tiff
from smallobjdb.media.file_access import describe_file_error, open_file
from smallobjdb.media.file_types import detect_file_type, detect_picture_format
from smallobjdb.media.stills import (
    Still,
    apply_orientation,
    attach_artwork,
    compute_upright_size,
    compute_working_size,
    make_still,
)

MAX_PIXELS = 300_000_000  # Above any camera or flatbed scan. Pillow needs four bytes per pixel.
MIN_HUGE_PIXELS = 50_000_000  # Larger pictures are decoded one at a time, however many threads there are.
MAX_ARTWORK_PIXELS = 16_000_000  # Larger artwork may be reduced by an integer factor, to no less than this.
BAND_PIXELS = 4_000_000  # Pixels converted per band, so that a large scan is never copied whole.

_DEEP_MODES = ("I", "F", "I;16", "I;16L", "I;16B", "I;16N")
_COMMON_WHITE_LEVELS = 1, 255, 1023, 4095, 16383, 65535
# Within a JPEG's picture data, 0xFF is followed only by a zero, a restart marker, or the tables of a further scan.
_END_OF_SCANS = re.compile(rb"\xff+[^\0\xd0-\xd7\xc4\xda\xdd\xff]|\Z")

_huge_picture_lock = threading.Lock()

# Pillow's size limit and metadata warnings can only be configured globally.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
warnings.filterwarnings("ignore", module=r"PIL\.(Image|TiffImagePlugin|JpegImagePlugin|PngImagePlugin)")


def _reset_lock_after_fork() -> None:
    """The thread that holds the lock does not exist in a forked child."""
    global _huge_picture_lock
    _huge_picture_lock = threading.Lock()


os.register_at_fork(after_in_child=_reset_lock_after_fork)


def read_picture(source: Path | bytes, max_pixels: int) -> Still:
    """Decode a query picture: an SVG, or the first picture of a file. Transparency is kept in `Still.artwork`."""
    with _open_source(source) as file, _translate_decoder_errors():
        if _is_svg(file):
            return _convert_image(svg.render_svg(file), max_pixels, keep_artwork=True)
    with contextlib.closing(read_pictures(source, max_pixels, keep_artwork=True)) as stills:
        return next(stills)


def read_pictures(source: Path | bytes, max_pixels: int, *, keep_artwork: bool = False) -> Generator[Still]:
    """Yield every page of a TIFF, or the primary picture of another raster file, at working size."""
    with _open_picture_file(source) as (file, format_name):
        if format_name == "TIFF":
            for page in tiff.iterate_pages(file):
                yield _decode_tiff_page(file, page, max_pixels, keep_artwork)
        elif format_name == "JPEG":
            yield _decode_jpeg(file, max_pixels)
        else:
            with Image.open(file, formats=[format_name]) as image:
                yield _convert_image(image, max_pixels, keep_artwork=keep_artwork)


def convert_image_to_still(image: Image.Image, max_pixels: int) -> Still:
    """Convert a Pillow image of any mode, applying its EXIF orientation."""
    with _translate_decoder_errors():
        if 0 in image.size:
            raise UnreadableError("it has no pixels")
        return _convert_image(image, max_pixels)


def convert_query_image(image: Image.Image, max_pixels: int) -> Still:
    """`read_picture` for a Pillow image, which is left unchanged."""
    with _translate_decoder_errors():
        if 0 in image.size:
            raise UnreadableError("it has no pixels")
        return _convert_image(load_image_copy(image), max_pixels, keep_artwork=True)


def read_pixel_count(source: Path | bytes) -> int:
    """Return the first picture's pixel count, from the header alone. For an SVG, return the upper bound."""
    with _open_source(source) as file:
        if _is_svg(file):
            return svg.RENDER_SIDE**2
    with _open_picture_file(source) as (file, format_name):
        first = next(tiff.iterate_pages(file)) if format_name == "TIFF" else Image.open(file, formats=[format_name])
        return first.width * first.height


@contextlib.contextmanager
def open_picture(source: Path | bytes) -> Iterator[Image.Image]:
    """Open a picture file lazily. Any decoder error in the block is raised as `UnreadableError`."""
    with _open_picture_file(source) as (file, format_name), Image.open(file, formats=[format_name]) as image:
        yield image


def load_image_copy(image: Image.Image) -> Image.Image:
    with _acquire_decode_slot(*image.size):
        return image.copy()


def _open_source(source: Path | bytes) -> BinaryIO:
    return io.BytesIO(source) if isinstance(source, bytes) else open_file(source)


def _is_svg(file: BinaryIO) -> bool:
    return detect_picture_format(file) is None and svg.is_svg(file)


@contextlib.contextmanager
def _open_picture_file(source: Path | bytes) -> Iterator[tuple[BinaryIO, str]]:
    """Yield the file and the only Pillow format allowed to decode it. Some other plugins run subprocesses."""
    with _open_source(source) as file:
        format_name = detect_picture_format(file)
        if format_name is None:
            if svg.is_svg(file):
                raise UnreadableError("it is an SVG, which can be queried or watched but not ingested")
            detect_file_type(file)  # This raises unless it is a video.
            raise UnreadableError("it is a video, not a picture")
        if format_name == "HEIF":
            _register_heif()
        with _translate_decoder_errors():
            yield file, format_name


@contextlib.contextmanager
def _translate_decoder_errors() -> Iterator[None]:
    try:
        yield
    except UnreadableError:
        raise
    except Image.DecompressionBombError:
        raise _make_size_error() from None
    except MemoryError:
        raise UnreadableError("there is not enough memory to decode it") from None
    except UnidentifiedImageError:
        raise UnreadableError("the picture's header is damaged, or its format variant is unsupported") from None
    except Exception as error:  # Decoders raise arbitrary exception types on corrupt data.
        raise UnreadableError(f"the picture is damaged or incomplete ({describe_file_error(error)})") from None


@functools.cache
def _register_heif() -> None:
    try:
        import pillow_heif
    except ImportError:
        raise UnreadableError("HEIC needs the heic extra: pip install 'smallobjdb[heic]'") from None
    pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


def _make_size_error() -> UnreadableError:
    return UnreadableError(f"it has more than {MAX_PIXELS:,} pixels")


def _acquire_decode_slot(width: int, height: int) -> contextlib.AbstractContextManager[object]:
    """Enforce `MAX_PIXELS`, and return a context that serialises the decoding of huge pictures."""
    if width * height > MAX_PIXELS:
        raise _make_size_error()
    return _huge_picture_lock if width * height > MIN_HUGE_PIXELS else contextlib.nullcontext()


def _decode_tiff_page(file: BinaryIO, page: tiff.TiffPage, max_pixels: int, keep_artwork: bool) -> Still:
    if not page.needs_libtiff:
        with Image.open(file, formats=["TIFF"]) as image:
            image.seek(page.index)
            return _convert_image(image, max_pixels, use_alpha=page.has_alpha, keep_artwork=keep_artwork)
    with _acquire_decode_slot(page.width, page.height):
        samples = _convert_to_uint8(
            tiff.decode_samples(file, page, max(compute_working_size(page.width, page.height, max_pixels)) + 1)
        )
    is_transposed = (samples.shape[1] > samples.shape[0]) != (page.width > page.height)
    width, height = (page.height, page.width) if is_transposed else (page.width, page.height)
    samples = ~samples if page.is_negative else samples
    still = make_still(samples, width, height, max_pixels)
    return attach_artwork(still, samples) if keep_artwork else still


def _decode_jpeg(file: BinaryIO, max_pixels: int) -> Still:
    try:
        return _decode_scaled_jpeg(file, max_pixels)
    except UnidentifiedImageError:
        raise
    except OSError:
        # Some cameras omit the EOI marker. The picture is complete if two different paddings decode identically.
        file.seek(0)
        Image.open(file, formats=["JPEG"])
        scan_offset = file.tell()
        file.seek(0)
        data = file.read()
        data = data[: next(_END_OF_SCANS.finditer(data, scan_offset)).start()]
        zero_padded, pattern_padded = (
            _decode_scaled_jpeg(io.BytesIO(data + filler * 64 + b"\xff\xd9"), max_pixels) for filler in (b"\0", b"\xb5")
        )
        if not np.array_equal(zero_padded.rgb, pattern_padded.rgb):
            raise
        return zero_padded


def _decode_scaled_jpeg(file: BinaryIO, max_pixels: int) -> Still:
    """Decode with DCT scaling (1/2, 1/4 or 1/8) where the working size allows, which is much faster."""
    with Image.open(file, formats=["JPEG"]) as image:
        size = image.size
        with _acquire_decode_slot(*size):
            image.draft(None, compute_working_size(*size, max_pixels))
        return _convert_image(image, max_pixels, size)


def _convert_image(
    image: Image.Image,
    max_pixels: int,
    size: tuple[int, int] | None = None,
    use_alpha: bool = True,
    keep_artwork: bool = False,
) -> Still:
    with _acquire_decode_slot(*image.size):
        image.load()  # This turns a TIFF or HEIF upright, and drops its orientation.
        keep_artwork = keep_artwork and use_alpha and image.has_transparency_data
        min_pixels = max(max_pixels, MAX_ARTWORK_PIXELS // 4) if keep_artwork else max_pixels
        array, orientation = _convert_to_uint8(_reduce_image(image, min_pixels, use_alpha)), _read_orientation(image)
    array = apply_orientation(array, orientation)
    still = make_still(array, *compute_upright_size(size or image.size, orientation), max_pixels)
    return attach_artwork(still, array) if keep_artwork else still


def _reduce_image(image: Image.Image, max_pixels: int, use_alpha: bool) -> NDArray:
    """Return grey of any depth, RGB or RGBA, reduced by an integer factor to at least twice the working size."""
    has_alpha = use_alpha and image.has_transparency_data
    mode = "F" if image.mode in _DEEP_MODES else "RGBA" if has_alpha else "L" if image.mode in ("1", "L") else "RGB"
    factor = max(1, image.width // (2 * compute_working_size(*image.size, max_pixels)[0]))
    if factor == 1 and mode == image.mode:
        return np.asarray(image)
    step = factor * max(1, BAND_PIXELS // (factor * image.width))
    bands = (image.crop((0, top, image.width, min(top + step, image.height))) for top in range(0, image.height, step))
    return np.concatenate([np.asarray(band.convert(mode).reduce(factor)) for band in bands])


def _convert_to_uint8(array: NDArray) -> NDArray[np.uint8]:
    """Files do not declare their range (12 bits in 16, 0 to 1), so use a matching common white level or the maximum."""
    if array.dtype == np.uint8:
        return array
    values = np.nan_to_num(array.astype(np.float32), posinf=0, neginf=0)
    channels = np.split(values, [3], axis=2) if values.shape[2:] == (4,) else [values]  # Alpha has its own range.
    for part in channels:
        part -= min(0.0, float(part.min()))
        maximum = float(part.max()) or 1
        part *= 255 / next((white for white in _COMMON_WHITE_LEVELS if 0.85 * white < maximum <= white), maximum)
    return np.rint(values).astype(np.uint8)


def _read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, or 1 if the metadata is corrupt."""
    with contextlib.suppress(Exception):
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1

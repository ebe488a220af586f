"""TIFF page enumeration, and decoding through OpenCV's libtiff for the variants that Pillow misreads or rejects."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from smallobjdb.media.file_types import CAMERA_RAW, UnsupportedError

_THUMBNAIL_OR_MASK = 0b101  # Bits of NewSubfileType.
_WHITE_IS_ZERO, _RGB, _SENSOR_DATA = 0, 2, (32803, 34892)  # PhotometricInterpretation values.
_INTERLEAVED = 1
_ALPHA = (1, 2)  # Any other extra sample, such as a film scanner's infrared, is not part of the picture.
_BIG_ENDIAN_BIG_TIFF = b"MM\0+"
_USED_TAGS = [
    *(Tag.ImageWidth, Tag.ImageLength, Tag.BitsPerSample, Tag.PhotometricInterpretation, Tag.PlanarConfiguration),
    *(Tag.ExtraSamples, Tag.NewSubfileType, Tag.SubIFDs, Tag.DNGVersion, Tag.Make),
]


@dataclass(frozen=True)
class TiffPage:
    index: int
    """The index of its image file directory (IFD)."""
    width: int
    height: int
    has_alpha: bool
    needs_libtiff: bool
    is_negative: bool
    """Whether the decoded samples have white at zero."""


def iterate_pages(file: BinaryIO) -> Iterator[TiffPage]:
    """Yield the full-size pages. Reject camera raw files, which are TIFFs whose first page is a thumbnail."""
    file.seek(0)
    header = file.read(16)
    directories = list(_read_directories(file, header))
    if not directories:
        raise ValueError("it has no page")
    first = directories[0]
    offsets = first.get(Tag.SubIFDs, ())
    sub_directories = [
        next(_read_directories(file, header, offset), {}) for offset in np.ravel(offsets).tolist()[:8] if offset
    ]
    if Tag.DNGVersion in first or any(
        tags.get(Tag.PhotometricInterpretation) in _SENSOR_DATA for tags in directories + sub_directories
    ):
        raise UnsupportedError(CAMERA_RAW)
    page_indices = [
        index for index, tags in enumerate(directories) if not tags.get(Tag.NewSubfileType, 0) & _THUMBNAIL_OR_MASK
    ]
    if any(tags.get(Tag.ImageWidth, 0) > first.get(Tag.ImageWidth, 0) for tags in sub_directories):
        raise UnsupportedError(CAMERA_RAW if Tag.Make in first else "only its thumbnail can be read")
    for index in page_indices or [0]:
        yield _parse_page(index, directories[index], header)


def _read_directories(file: BinaryIO, header: bytes, offset: int | None = None) -> Iterator[dict[int, Any]]:
    # Pillow recognises BigTIFF only by its little-endian mark, but can be told the byte order separately.
    tags = ImageFileDirectory_v2(b"II+\0" + header[4:] if b"+" in header[2:4] else header[:8], prefix=header[:2])
    offset, visited_offsets = offset or tags.next, set()
    while offset and offset not in visited_offsets:
        visited_offsets.add(offset)
        file.seek(offset)
        tags.load(file)
        yield {tag: tags[tag] for tag in _USED_TAGS if tag in tags}
        offset = tags.next


def _parse_page(index: int, tags: dict[int, Any], header: bytes) -> TiffPage:
    if Tag.ImageWidth not in tags or Tag.ImageLength not in tags:
        raise ValueError(f"page {index + 1} has no size")
    bits, photometric = max(tags.get(Tag.BitsPerSample, (1,))), tags.get(Tag.PhotometricInterpretation)
    is_deep = bits > (8 if photometric in (_RGB, _WHITE_IS_ZERO) else 32)
    is_deep &= tags.get(Tag.PlanarConfiguration, _INTERLEAVED) == _INTERLEAVED or photometric == _WHITE_IS_ZERO
    return TiffPage(
        index,
        tags[Tag.ImageWidth],
        tags[Tag.ImageLength],
        has_alpha=any(sample in _ALPHA for sample in tags.get(Tag.ExtraSamples, ())),
        needs_libtiff=is_deep or header.startswith(_BIG_ENDIAN_BIG_TIFF),
        is_negative=is_deep and photometric == _WHITE_IS_ZERO,
    )


def decode_samples(file: BinaryIO, page: TiffPage, longest_side: int) -> NDArray:
    """Decode to upright grey, RGB or RGBA in the file's dtype, downscaled to at most `longest_side`."""
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)  # It would log every unknown tag.
    file.seek(0)
    data = np.frombuffer(file.read(), np.uint8)
    _, decoded = cv2.imdecodemulti(data, cv2.IMREAD_UNCHANGED, None, (page.index, page.index + 1))
    if not decoded:
        raise ValueError(f"page {page.index + 1} cannot be decoded")
    array, zoom = decoded[0], longest_side / max(page.width, page.height)
    if zoom < 1:
        height, width = (max(1, round(side * zoom)) for side in array.shape[:2])
        array = cv2.resize(array, (width, height), interpolation=cv2.INTER_AREA)
    return array if array.ndim == 2 else array[..., [2, 1, 0, 3][: array.shape[2] if page.has_alpha else 3]]

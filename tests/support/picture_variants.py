"""Encoders for the file format variants of one picture."""

import io

import cv2
import numpy as np
import pillow_heif
import tifffile
from PIL import ExifTags, Image

# The stored pixels for each EXIF orientation are the inverse of its transform.
INVERSE_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def encode_with_pillow(image, image_format, **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def encode_with_orientation(image, image_format, orientation, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return encode_with_pillow(image.transpose(INVERSE_TRANSPOSES[orientation]), image_format, exif=exif, **options)


def encode_with_opencv(extension, rgb, *options):
    return cv2.imencode(extension, rgb[..., ::-1] if rgb.ndim == 3 else rgb, options)[1].tobytes()


def encode_tiff(*pages, **options):
    """Encode TIFF variants that Pillow and OpenCV cannot write. A page is (samples, options)."""
    file = io.BytesIO()
    with tifffile.TiffWriter(file, **options) as writer:
        for samples, page_options in pages:
            writer.write(samples, **page_options)
    return file.getvalue()


def encode_heic(image, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    file = io.BytesIO()
    options = {"enc_params": {"preset": "ultrafast"}, "exif": exif.tobytes(), "quality": 80}
    pillow_heif.from_pillow(image.transpose(INVERSE_TRANSPOSES[orientation])).save(file, **options)
    return file.getvalue()


def make_raw_files():
    """The layouts of cameras' raw files, each with a thumbnail that a TIFF reader would take for the picture."""
    thumbnail, sensor = np.zeros((12, 16, 3), np.uint8), np.zeros((60, 80), np.uint16)
    make, plain = (271, "s", 0, "Maker"), encode_tiff((thumbnail, {}))
    first = thumbnail, {"subfiletype": 1, "subifds": 1, "extratags": [make]}
    return {
        "dng": encode_tiff((thumbnail, {"extratags": [(50706, "B", 4, (1, 4, 0, 0))]})),
        "nef": encode_tiff(first, (sensor, {"photometric": "cfa"})),
        "arw": encode_tiff((thumbnail, {"subifds": 1}), (sensor, {"photometric": "cfa"})),
        "kdc": encode_tiff((thumbnail, {"subifds": 1, "extratags": [make]}), (sensor, {})),
        "cr2": plain[:8] + b"CR\2\0" + plain[12:],
        "cr3": b"\0\0\0\x18ftypcrx \0\0\0\1crx isom",
        "orf": b"IIRO" + plain[4:],
        "raf": b"FUJIFILMCCD-RAW " + encode_with_pillow(Image.fromarray(thumbnail), "JPEG"),
    }


def encode_all_variants(rgb):
    """File name -> bytes. Names that start with `grey` have lost their colour."""
    image = Image.fromarray(rgb)
    grey, shadow = np.asarray(image.convert("L")), Image.new("RGBA", image.size, "black")
    shadow.putalpha(Image.fromarray(255 - grey))
    plain = encode_with_pillow(image, "JPEG", quality=92)
    deep, infrared = rgb * np.uint16(257), {"photometric": "rgb", "extrasamples": ["unspecified"]}
    return {
        "plain.jpg": plain,
        "UPPER.JPEG": plain,
        "really-a-jpeg.png": plain,
        "no-extension": plain,
        "stray-bytes.jpg": plain[:-2] + b"padding" * 9 + plain[-2:] + b"trailer",
        "progressive.jpg": encode_with_pillow(image, "JPEG", quality=92, progressive=True),
        "sampled-411.jpg": encode_with_opencv(
            ".jpg", rgb, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_411
        ),
        "cmyk.jpg": encode_with_pillow(image.convert("CMYK"), "JPEG", quality=92),
        "broken-exif.jpg": encode_with_pillow(image, "JPEG", quality=92, exif=b"Exif\0\0II*\0\xff\xff\0\0junk"),
        "stereo.mpo": encode_with_pillow(image, "MPO", quality=92, save_all=True, append_images=[image.rotate(180)]),
        **{
            f"turned-{orientation}.jpg": encode_with_orientation(image, "JPEG", orientation, quality=92)
            for orientation in INVERSE_TRANSPOSES
        },
        "turned.png": encode_with_orientation(image, "PNG", 6, compress_level=1),
        "turned.webp": encode_with_orientation(image, "WEBP", 8, quality=90, method=0),
        "turned.avif": encode_with_orientation(image, "AVIF", 6, quality=85, speed=10),
        "turned.tif": encode_with_orientation(image, "TIFF", 6),
        "turned-lzw.tif": encode_with_orientation(image, "TIFF", 8, compression="tiff_lzw"),
        "turned-deep.tif": encode_tiff((np.rot90(deep), {"extratags": [(274, "H", 1, 6)]})),
        "turned.heic": encode_heic(image, 6),
        "no-end-mark.jpg": plain[:-2],
        "trailer-for-an-end-mark.jpg": plain[:-2] + b"\0\0Image_UTC_Data\xff\x19\xff\xc0SEFT",
        "with-depth-map.jpg": plain + encode_with_pillow(image.reduce(2), "JPEG"),
        "big-endian-big.tif": encode_tiff((rgb, {}), bigtiff=True, byteorder=">"),
        "thumbnail-first.tif": encode_tiff((rgb[::4, ::4], {"subfiletype": 1}), (rgb, {})),
        "infrared.tif": encode_tiff((np.dstack([rgb, grey]), infrared)),
        "infrared-deep.tif": encode_tiff((np.dstack([deep, deep[..., 0] // 2]), infrared)),
        "grey-white-is-zero.tif": encode_tiff((~grey, {"photometric": "miniswhite"})),
        "grey-white-is-zero-16.tif": encode_tiff((~(grey * np.uint16(257)), {"photometric": "miniswhite"})),
        "grey-white-is-zero-big.tif": encode_tiff((~grey, {"photometric": "miniswhite"}), bigtiff=True, byteorder=">"),
        "opaque.png": encode_with_pillow(image.convert("RGBA"), "PNG", compress_level=1),
        "deep.png": encode_with_opencv(".png", rgb.astype(np.uint16) * 257),
        "moving.gif": encode_with_pillow(image, "GIF", save_all=True, append_images=[Image.new("RGB", image.size)]),
        "plain.bmp": encode_with_pillow(image, "BMP"),
        "plain.ppm": encode_with_pillow(image, "PPM"),
        "plain.jp2": encode_with_pillow(image, "JPEG2000"),
        "big.tif": encode_with_pillow(image, "TIFF", big_tiff=True),
        "cmyk.tif": encode_with_pillow(image.convert("CMYK"), "TIFF"),
        "12-in-16.tif": encode_with_opencv(".tif", rgb.astype(np.uint16) * 16),
        "float.tif": encode_with_opencv(".tif", rgb / np.float32(255), cv2.IMWRITE_TIFF_COMPRESSION, 1),
        "grey.jpg": encode_with_pillow(image.convert("L"), "JPEG", quality=92),
        "grey-16.png": encode_with_opencv(".png", grey.astype(np.uint16) * 257),
        "grey-12-in-16.tif": encode_with_opencv(".tif", grey.astype(np.uint16) * 16),
        "grey-big-endian.tif": encode_with_pillow(Image.fromarray((grey * np.uint16(200)).astype(">u2")), "TIFF"),
        "grey-float.tif": encode_with_pillow(Image.fromarray(grey / np.float32(255)), "TIFF"),
        "grey-double.tif": encode_with_opencv(".tif", grey / 255),
        "grey-in-alpha.png": encode_with_pillow(shadow, "PNG", compress_level=1),
    }

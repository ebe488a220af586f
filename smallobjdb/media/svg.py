"""Rasterises SVG artwork without loading any external resource."""

import base64
import gzip
import io
import re
import subprocess
import sys
import tempfile
import warnings
import zlib
from pathlib import Path
from typing import BinaryIO
from urllib.parse import unquote_to_bytes
from xml.etree import ElementTree

from PIL import Image, ImageFont

from smallobjdb.errors import Notice, UnreadableError

RENDER_SIDE = 1024  # Pixels along the longer side, whatever size the document declares.
MAX_DOCUMENT_BYTES = 16 << 20  # After decompression.
MAX_EMBEDDED_PIXELS = 50_000_000  # Summed over the embedded raster images.
RENDER_TIMEOUT_SECONDS = 30

_NAMESPACE = "http://www.w3.org/2000/svg"
_HEADER_BYTES = 1 << 16  # Editors put comments and a DTD before the root element.
_SVG_HEADER = re.compile(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?\s*(?=<).*?<(\w+:)?svg[\s>/]", re.DOTALL)
_DATA_URL = re.compile(r"\s*data:([^,]*),(.*)", re.DOTALL | re.IGNORECASE)
# resvg cannot be interrupted and aborts when memory runs out, so it gets a process of its own. It drops text whose
# font is not installed unless its last resort, the serif family, exists.
_RENDER_SCRIPT = """
import sys, resvg_py
side, font_path, family = int(sys.argv[1]), sys.argv[2], sys.argv[3]
document = sys.stdin.buffer.read().decode()
sys.stdout.buffer.write(resvg_py.svg_to_bytes(
    document, width=side, height=side, dpi=96, skip_system_fonts="text" not in document,
    font_files=[font_path], font_family=family, serif_family=family, sans_serif_family=family,
))
"""


def is_svg(file: BinaryIO) -> bool:
    """Whether the content starts like SVG, plain or gzipped."""
    try:
        return bool(_SVG_HEADER.match(_read_decompressed(file, _HEADER_BYTES).replace(b"\0", b"")))
    except OSError, EOFError, zlib.error:
        return False


def render_svg(file: BinaryIO) -> Image.Image:
    """Return the document as an RGBA image whose longer side is `RENDER_SIDE`."""
    document = _Sanitizer().sanitize_document(file)
    font = ImageFont.load_default(size=16)
    assert isinstance(font, ImageFont.FreeTypeFont)
    with tempfile.TemporaryDirectory() as directory:
        font_path = Path(directory, "fallback.ttf")
        font_path.write_bytes(font.font_bytes)
        command = [sys.executable, "-P", "-c", _RENDER_SCRIPT, str(RENDER_SIDE), str(font_path), str(font.getname()[0])]
        try:
            process = subprocess.run(command, input=document, capture_output=True, timeout=RENDER_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            raise UnreadableError(f"the SVG takes more than {RENDER_TIMEOUT_SECONDS} seconds to render") from None
    if process.returncode:
        messages = process.stderr.decode(errors="replace").splitlines() or [f"exit status {process.returncode}"]
        raise UnreadableError(f"the SVG cannot be rendered ({messages[-1].removeprefix('ValueError: ')})")
    image = Image.open(io.BytesIO(process.stdout), formats=["PNG"]).convert("RGBA")
    if image.getbbox() is None:
        raise UnreadableError("the SVG draws nothing (linked files and URLs are not loaded)")
    return image


def _read_decompressed(file: BinaryIO, max_bytes: int) -> bytes:
    file.seek(0)
    is_gzipped = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    return (gzip.GzipFile(fileobj=file) if is_gzipped else file).read(max_bytes)


class _Sanitizer:
    """Removes external references, and applies the size limits to a document and all that it embeds."""

    def __init__(self) -> None:
        self._byte_count = self._pixel_count = 0

    def sanitize_document(self, file: BinaryIO) -> bytes:
        """Return UTF-8 with no DTD, in which every `href` is a fragment or a checked data URL."""
        content = _read_decompressed(file, MAX_DOCUMENT_BYTES + 1)
        self._byte_count += len(content)
        if self._byte_count > MAX_DOCUMENT_BYTES:
            raise UnreadableError(f"the SVG exceeds the limit of {MAX_DOCUMENT_BYTES >> 20} MB, uncompressed")
        try:
            root = ElementTree.fromstring(content.lstrip())  # Expat loads no external entity, and bounds expansion.
        except ElementTree.ParseError as error:
            raise UnreadableError(f"the SVG is not well-formed XML ({error})") from None
        if root.tag not in ("svg", f"{{{_NAMESPACE}}}svg"):
            raise UnreadableError(f"its root element is {root.tag}, not svg")
        for element in root.iter():
            if not element.tag.startswith("{"):  # Markup copied from a web page has no namespace.
                element.tag = f"{{{_NAMESPACE}}}{element.tag}"
            for attribute in [name for name in element.attrib if name.rpartition("}")[2] == "href"]:
                self._sanitize_reference(element, attribute)
        try:
            return ElementTree.tostring(root, "utf-8")
        except RecursionError:
            raise UnreadableError("the SVG's elements are nested too deeply") from None

    def _sanitize_reference(self, element: ElementTree.Element, attribute: str) -> None:
        url, tag = element.attrib.pop(attribute), element.tag.rpartition("}")[2]
        if tag != "image" and re.fullmatch(r"#[^/\\]+", url):
            element.set(attribute, url)
        elif data_url := _DATA_URL.fullmatch(url):
            content = unquote_to_bytes(data_url[2])
            content = base64.b64decode(content + b"==") if data_url[1].lower().endswith("base64") else content
            media_type, content = self._sanitize_image(content)
            element.set(attribute, f"data:{media_type};base64,{base64.b64encode(content).decode()}")
        elif tag in ("image", "feImage", "use"):
            warnings.warn(f"The SVG links to {url[:200]!r}, which is not loaded; embed it.", Notice, stacklevel=2)

    def _sanitize_image(self, content: bytes) -> tuple[str, bytes]:
        if is_svg(file := io.BytesIO(content)):
            return "image/svg+xml", self.sanitize_document(file)
        with Image.open(file, formats=["PNG", "JPEG", "GIF", "WEBP"]) as image:
            self._pixel_count += image.width * image.height
        if self._pixel_count > MAX_EMBEDDED_PIXELS:
            raise UnreadableError(f"the SVG's embedded images exceed the limit of {MAX_EMBEDDED_PIXELS:,} pixels")
        return f"image/{str(image.format).lower().replace('mpo', 'jpeg')}", content

"""SVG and transparent artwork as query pictures."""

import base64
import gzip
import io
import json

import numpy as np
import pytest
from PIL import Image

from smallobjdb import Notice
from smallobjdb.demos.synthetic import render_emblem
from smallobjdb.errors import UnreadableError
from smallobjdb.media import svg
from smallobjdb.media.pictures import read_picture, read_pictures, read_pixel_count
from tests.support.pictures import render_photo, save_picture

PIXELS = 100_000
RED_SQUARE = '<rect x="10" y="10" width="30" height="30" fill="#f00"/>'


def build_svg(body=RED_SQUARE, attributes='viewBox="0 0 100 50"'):
    namespaces = 'xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink"'
    return f"<svg {namespaces} {attributes}>{body}</svg>".encode()


def encode_image(image, image_format="PNG", **options):
    image.save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def embed_image(content, media_type="image/png"):
    return f'<image width="100" height="50" href="data:{media_type};base64,{base64.b64encode(content).decode()}"/>'


@pytest.mark.parametrize(
    "content",
    [
        build_svg(),
        gzip.compress(build_svg()),
        build_svg().decode().encode("utf-16"),
        build_svg(attributes='width="20mm" height="10mm" viewBox="0 0 100 50"'),
        build_svg(attributes='width="2000000" height="1000000" viewBox="0 0 100 50"'),
        f'\n<svg viewBox="0 0 100 50">{RED_SQUARE}</svg>'.encode(),
        b'<!DOCTYPE svg [<!ENTITY red "#f00">]>' + build_svg().replace(b"#f00", b"&red;"),
        build_svg(f'<defs><g id="a">{RED_SQUARE}</g></defs><use xlink:href="#a"/>'),
        build_svg(f"<style>rect {{ fill: #f00 }}</style>{RED_SQUARE.replace('#f00', '#00f')}"),
        build_svg(embed_image(build_svg(), "image/svg+xml")),
    ],
    ids=["plain", "gzip", "utf16", "millimetres", "huge", "no-namespace", "entity", "use", "css", "nested"],
)
def test_svg_variants_render_identically(content):
    still = read_picture(content, PIXELS)
    assert (still.width, still.height) == (1024, 512) and read_pixel_count(content) >= 1024 * 512
    assert still.artwork.rgb[256, 256].tolist() == [255, 0, 0]
    assert still.artwork.alpha.mean() / 255 == pytest.approx(0.18, abs=0.005)


def test_text_in_a_missing_font_is_rendered():
    assert read_picture(build_svg('<text y="30" font-family="No Such Font">Brand</text>'), PIXELS).artwork.alpha.any()


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("reference", ['href="{path}"', 'xlink:href="file://{path}"', 'href="green.png"'])
def test_linked_images_are_not_loaded(tmp_path, monkeypatch, reference, nested):
    Image.new("RGB", (100, 50), "green").save(path := tmp_path / "green.png")
    monkeypatch.chdir(tmp_path)
    body = f'<image width="100" height="50" {reference.format(path=path)}/>'
    body = embed_image(build_svg(body), "image/svg+xml") if nested else body
    with pytest.warns(Notice, match="not loaded"):
        assert read_picture(build_svg(body + RED_SQUARE), PIXELS).artwork.alpha[256, 800] == 0


def test_invalid_and_oversized_documents_are_rejected(tmp_path, monkeypatch):
    (tmp_path / "part.xml").write_text(RED_SQUARE)
    external_entity = f'<!DOCTYPE svg [<!ENTITY part SYSTEM "{tmp_path}/part.xml">]>'.encode()
    for content, message in [
        (build_svg()[:-3], "not well-formed"),
        (external_entity + build_svg("&part;"), "undefined entity"),
        (build_svg(""), "draws nothing"),
        (build_svg(attributes='width="0" height="0"'), "cannot be rendered"),
        (build_svg("<g>" * 5000 + "</g>" * 5000), "nested too deeply"),
        (gzip.compress(build_svg(" " * svg.MAX_DOCUMENT_BYTES)), "limit of 16 MB"),
        (build_svg(embed_image(encode_image(Image.new("1", (8000, 8000))))), "embedded images exceed"),
    ]:
        with pytest.raises(UnreadableError, match=message):
            read_picture(content, PIXELS)
    monkeypatch.setattr(svg, "RENDER_TIMEOUT_SECONDS", 0)
    with pytest.raises(UnreadableError, match="seconds to render"):
        read_picture(build_svg(), PIXELS)


@pytest.mark.parametrize("image_format", ["PNG", "WEBP", "TIFF"])
def test_only_queries_keep_full_size_artwork(image_format):
    rgba = np.zeros((600, 900, 4), np.uint8)
    rgba[100:500, 100:800] = 10, 200, 30, 128
    content = encode_image(Image.fromarray(rgba), image_format, lossless=True)
    artwork = read_picture(content, 10_000).artwork
    assert np.array_equal(artwork.alpha, rgba[..., 3]) and artwork.rgb[300, 300].tolist() == [10, 200, 30]
    assert next(read_pictures(content, 10_000)).artwork is None
    assert read_picture(encode_image(Image.new("RGBA", (9, 9), "red")), PIXELS).artwork is None


def test_query_and_watch_accept_svg(archive, tmp_path):
    archive.ingest(
        [
            save_picture(render_photo(1, logo=3), tmp_path / "with.png"),
            save_picture(render_photo(2), tmp_path / "without.png"),
        ]
    )
    (path := tmp_path / "logos" / "Brand.svgz").parent.mkdir()
    path.write_bytes(gzip.compress(build_svg(embed_image(encode_image(Image.fromarray(render_emblem(3, 200)))))))
    (batch := tmp_path / "batch.jsonl").write_text(json.dumps({"id": "a", "image": str(path)}))
    for hits in archive.query(path), archive.query(path.read_bytes()), next(archive.query_batch(batch)).rows:
        assert [hit.path for hit in hits] == [str(tmp_path / "with.png")]
    [watched] = archive.watch(path.parent)
    assert watched.name == "Brand" and len(archive.instances(watched.id)) == 1

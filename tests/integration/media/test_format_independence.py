"""A region query returns the same box for every file format and orientation of a picture."""

from pathlib import Path

import pytest
from PIL import Image

import smallobjdb
from smallobjdb.demos.synthetic import paste, render_emblem, render_landscape
from tests.support.picture_variants import encode_all_variants
from tests.support.videos import write_test_video


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_query_box_is_independent_of_the_file_format(tmp_path):
    picture = render_landscape(7, 400, 300)
    box = paste(picture, render_emblem(2, 256), (290, 90), 110, angle=10)
    directory = tmp_path / "pictures"
    directory.mkdir()
    for name, data in encode_all_variants(picture).items():
        (directory / name).write_bytes(data)
    pages = Image.fromarray(render_landscape(8, 300, 400)), Image.fromarray(picture)
    pages[0].save(directory / "second-page.tif", save_all=True, append_images=pages[1:])
    write_test_video(directory / "video.mp4", lambda _: picture, 1)
    write_test_video(directory / "turned-video.mp4", lambda _: picture.swapaxes(0, 1)[:, ::-1].copy(), 1, rotation=90)

    with smallobjdb.open(tmp_path / "store", writable=True) as archive:
        archive.ingest([directory])
        for query in "plain.jpg", "turned-6.jpg":
            hits = archive.query(directory / query, box=box, limit=100)
            assert sorted(Path(hit.path).name for hit in hits) == sorted(path.name for path in directory.iterdir())
            for hit in hits:
                assert hit.box == pytest.approx(box, abs=2), hit.path

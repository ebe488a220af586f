import base64
import io
import json
import os
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

import smallobjdb
from smallobjdb.analytics.holdings import Holding
from smallobjdb.exports.timeline_charts import TimelineAxis
from smallobjdb.records import PictureLocation, to_datetime
from tests.support.cli import read_cli_rows, run_cli
from tests.support.pictures import render_photo, save_picture
from tests.support.report_stores import LOGO_BOX, MARKUP, get_broadcast_store, get_demo, get_week_store
from tests.support.videos import compute_mean_difference


class ParsedReport(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text += text

    def find_elements(self, tag):
        return [attributes for name, attributes in self.tags if name == tag]

    @property
    def pictures(self):
        sources = (element["src"].removeprefix("data:image/jpeg;base64,") for element in self.find_elements("img"))
        return [Image.open(io.BytesIO(base64.b64decode(source, validate=True))) for source in sources]


def test_overview_embeds_crops_and_a_timeline_per_object(tmp_path_factory):
    demo = get_demo(tmp_path_factory)
    page = ParsedReport(demo.report)
    with smallobjdb.open(demo.store) as archive:
        objects = archive.objects()
    assert [element["id"] for element in page.find_elements("section")] == [f"object-{object.id}" for object in objects]
    assert len(page.pictures) > sum(min(8, object.instance_count) for object in objects)
    assert sum(element.get("class") == "lanes" for element in page.find_elements("div")) == len(objects)
    assert any("prior" in element["alt"] for element in page.find_elements("img"))
    assert not page.find_elements("script") and not page.find_elements("link")


def test_report_command_uses_the_default_name_and_filters(tmp_path_factory, tmp_path):
    store = get_demo(tmp_path_factory).store
    process = run_cli("report", store, "--limit", 2, "--channel", "west", cwd=tmp_path)
    assert process.stdout.strip() == str(tmp_path / "demo-report.html")
    page = ParsedReport(tmp_path / "demo-report.html")
    assert len(page.find_elements("section")) == 2 and "These are the first 2" in page.text
    assert "north" not in page.text


def test_report_escapes_names_and_paths(tmp_path_factory, tmp_path):
    page = ParsedReport(smallobjdb.report(get_broadcast_store(tmp_path_factory), tmp_path / "report.html"))
    assert MARKUP in page.text and "=a <i>photo.jpg" in page.text
    assert not page.find_elements("u") and all("class" in element for element in page.find_elements("i"))


def test_empty_store_report_suggests_mining(archive, tmp_path):
    assert "smallobjdb mine" in ParsedReport(smallobjdb.report(archive, tmp_path / "report.html")).text
    with pytest.raises(smallobjdb.Error, match="is a directory"):
        smallobjdb.report(archive, tmp_path)


def test_query_report_embeds_the_query_and_its_hits(tmp_path_factory, tmp_path):
    store, image = get_broadcast_store(tmp_path_factory), save_picture(render_photo(9, logo=3), tmp_path / "query.jpg")
    rows = read_cli_rows("query", store, image, "--box", "110,70,100,100", "--report", tmp_path / "hits.html")
    assert len(rows) == 3 and len(ParsedReport(tmp_path / "hits.html").pictures) == 1 + 3
    read_cli_rows("query", store, image, "--box", "110,70,100,100", "--limit", 2, "--report", tmp_path / "few.html")
    assert "there may be more" in ParsedReport(tmp_path / "few.html").text

    lines = [{"id": "logo", "image": "query.jpg", "box": LOGO_BOX}, {"id": "lost", "image": "gone.jpg"}]
    (tmp_path / "batch.jsonl").write_text("\n".join(map(json.dumps, lines)))
    read_cli_rows("query", store, "--batch", tmp_path / "batch.jsonl", "--report", tmp_path / "batch.html", status=3)
    assert len(ParsedReport(tmp_path / "batch.html").pictures) == 1 + 3


def test_search_report_lists_totals_and_coverage_gaps(tmp_path_factory, tmp_path):
    store = get_week_store(tmp_path_factory)
    dates = {"since": "2026-03-02", "until": "2026-03-03"}
    text = ParsedReport(smallobjdb.report(store, tmp_path / "a.html", clip=store.parent / "advert.mp4", **dates)).text
    assert "clip advert.mp4" in text and "2 airings" in text and "First airing2026-03-02 20:00:0" in text
    assert "2026-03-02 20:00:07 +00:002026-03-02 20:35:00 +00:0034 min 53 snot recorded" in text
    assert "south Nothing" in " ".join(text.split()) and text.index("0.mp4") < text.index("1.mp4")
    assert "3 airings" in ParsedReport(smallobjdb.report(store, tmp_path / "b.html", repeats=True)).text
    text = ParsedReport(smallobjdb.report(store, tmp_path / "c.html", objects=[1])).text
    assert "5 appearances" in text and "Mean share of screen" in text
    with pytest.raises(smallobjdb.UsageError, match="only one"):
        smallobjdb.report(store, objects=[1], repeats=True)


def test_crop_uses_the_original_only_while_unmodified(archive, tmp_path):
    picture = render_photo(1, logo=3, size=(1000, 800))
    path = save_picture(picture, tmp_path / "large.png")
    archive.ingest(path)
    assert np.array_equal(archive.crop(0, LOGO_BOX), picture[70:170, 110:210])

    status = path.stat()
    save_picture(render_photo(2, size=(1000, 800)), path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    from_preview = archive.crop(0, LOGO_BOX)
    assert 0 < compute_mean_difference(from_preview, picture[70:170, 110:210]) < 15
    path.unlink()
    assert np.array_equal(archive.crop(0, LOGO_BOX), from_preview)


def test_scenes_only_crop_requires_the_original(archive, tmp_path):
    archive.init(scenes_only=True)
    archive.ingest(save_picture(render_photo(1), tmp_path / "only.png"))
    assert np.array_equal(archive.crop(0), render_photo(1))
    (tmp_path / "only.png").unlink()
    with pytest.raises(smallobjdb.Error, match="keeps no previews"):
        archive.crop(0)


def test_holdings_split_at_midnight_and_count_gaps(archive, tmp_path):
    archive.init(timezone="Europe/Paris")
    for number, time in enumerate(["2026-03-02T23:59:50", "2026-03-03T08:00"]):
        frames = [save_picture(render_photo(2 * number + step), tmp_path / f"{number}-{step}.jpg") for step in range(2)]
        archive.ingest(frames, channel="north", recording=f"part {number}", time=time, fps=0.125)
    archive.ingest(save_picture(render_photo(7), tmp_path / "undated.jpg"))
    assert [
        (holding.day, holding.channel, holding.pictures, holding.seconds, holding.gaps)
        for holding in archive.holdings()
    ] == [
        (None, None, 1, 0, 0),
        ("2026-03-02", "north", 2, 10, 0),
        ("2026-03-03", "north", 2, 22, 1),
    ]
    assert [row.picture for row in archive.around(2)] == [0, 1, 2, 3]
    assert [row.picture for row in archive.frames(2, start=8)] == [3]


def test_timeline_axis_omits_gaps(archive):
    def make_time(seconds):
        return to_datetime(seconds, archive.settings.zone)

    year = 365 * 86400
    axis = TimelineAxis(
        [
            Holding("1970-01-01", "a", 1, 100, 0, [(make_time(0), make_time(100))]),
            Holding("1971-01-01", "b", 1, 100, 0, [(make_time(year), make_time(year + 100))]),
        ]
    )
    timeline = axis.build_timeline([PictureLocation("x", 0, "b", make_time(year + 50), 50, 100, "x", {})])
    assert [(lane.held, lane.seen) for lane in timeline.lanes] == [([(0, 0.5)], []), ([(0.5, 1)], [(0.75, 1)])]
    assert timeline.days == [(0, "1970-01-01"), (0.5, "1971-01-01")]


def test_report_warns_of_a_missing_shard(tmp_path):
    (shards := tmp_path / "all.toml").write_text('shards = ["a.store", "b.store"]')
    with smallobjdb.open(shards, writable=True) as archive:
        archive.ingest([(f"photo {seed}", render_photo(seed)) for seed in range(4)])
    assert "may be missing" not in ParsedReport(smallobjdb.report(shards, tmp_path / "whole.html")).text
    (tmp_path / "b.store").rename(tmp_path / "away")
    with pytest.warns(smallobjdb.Notice), smallobjdb.open(shards, partial=True) as archive:
        assert "may be missing" in ParsedReport(smallobjdb.report(archive, tmp_path / "part.html")).text

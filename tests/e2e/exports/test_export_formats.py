"""Each export format is parsed by an independent library."""

import html
import io
import json
import sys
from fractions import Fraction
from pathlib import Path
from urllib.parse import parse_qs

import av
import numpy as np
import pandas
import pytest
import webvtt
from PIL import Image
from pycocotools.coco import COCO
from pyld import jsonld

import smallobjdb
from smallobjdb.media.excerpts import write_video_excerpt
from smallobjdb.media.programmes import list_programmes
from tests.support.cli import run_cli
from tests.support.pictures import render_photo
from tests.support.report_stores import LOGO_BOX, MARKUP, get_broadcast_store, get_week_store
from tests.support.videos import compute_mean_difference, write_slides

NAME = f"={MARKUP} -->\n\n&"
OA = "http://www.w3.org/ns/oa#"


@pytest.fixture
def store(tmp_path_factory):
    return get_broadcast_store(tmp_path_factory)


@pytest.fixture
def instances(store):
    with smallobjdb.open(store) as archive:
        rows = archive.instances()
    assert {row.channel for row in rows} == {"<u>press</u>", "north", "south"}
    return rows


def test_csv_escapes_formulas(store, instances):
    table = pandas.read_csv(io.StringIO(run_cli("export", store).stdout))
    assert list(table["path"]) == [row.path for row in instances]
    assert set(table["name"]) == {"'" + NAME}
    assert table[["box_x", "box_y", "box_width", "box_height"]].values.tolist() == [[*row.box] for row in instances]
    assert {*table["width"]} == {320} and list(table["duration"].dropna()) == [2, 2]


def test_coco_contains_every_box(store, instances, tmp_path):
    (path,) = smallobjdb.export(store, tmp_path / "boxes.json", format="coco")
    coco = COCO(path)
    (category,) = coco.getCatIds(catNms=[NAME])
    boxes = {
        (image["file_name"], image["width"], image["height"], *annotation["bbox"])
        for annotation in coco.loadAnns(coco.getAnnIds(catIds=[category]))
        for image in coco.loadImgs(annotation["image_id"])
    }
    assert boxes == {(row.path, 320, 240, *row.box) for row in instances}


def test_webvtt_has_a_track_for_each_recording(store, tmp_path):
    printed = run_cli("export", store, "--format", "webvtt", cwd=tmp_path).stdout.splitlines()
    assert printed == [str(tmp_path / "tv-webvtt" / name) for name in ("late.vtt", "news.vtt")]
    (late,), (news,) = map(webvtt.read, printed)
    assert (late.start, late.end) == ("00:00:02.000", "00:00:04.000")
    assert (news.start_in_seconds, news.end_in_seconds) == (2, 4)
    assert html.unescape(news.text) == f"={MARKUP} --> &"


def test_web_annotations_expand_as_linked_data(store, instances, tmp_path):
    terms = {name: OA + name for name in ("Annotation", "SpecificResource", "FragmentSelector", "TextualBody")}
    terms |= {
        name: {"@id": f"{OA}has{name.title()}", "@type": "@id"} for name in ("body", "target", "source", "selector")
    }
    terms |= {"id": "@id", "type": "@type", "value": "rdf:value", "items": "as:items"}

    def load_context(url, options):
        assert url == "http://www.w3.org/ns/anno.jsonld"
        return {"contextUrl": None, "documentUrl": url, "document": {"@context": terms}}

    (path,) = smallobjdb.export(store, tmp_path / "page.jsonld", format="annotations")
    (page,) = jsonld.expand(json.loads(path.read_text()), {"documentLoader": load_context})
    assert len({annotation["@id"] for annotation in page["as:items"]}) == len(instances)
    for annotation, instance in zip(page["as:items"], instances, strict=True):
        (body,), (target,) = annotation[OA + "hasBody"], annotation[OA + "hasTarget"]
        assert annotation["@type"] == [OA + "Annotation"] and body["rdf:value"] == [{"@value": NAME}]
        assert target[OA + "hasSource"] == [{"@id": Path(instance.path).as_uri()}]
        fragment = parse_qs(target[OA + "hasSelector"][0]["rdf:value"][0]["@value"])
        assert fragment["xywh"] == ["pixel:" + ",".join(str(round(value)) for value in instance.box)]
        assert fragment.get("t") == (["2.000,4.000"] if instance.channel == "north" else None)


def test_crops_contain_the_object_and_stay_in_the_output_directory(store, tmp_path):
    *crops, index = smallobjdb.export(store, tmp_path / "crops", format="crops")
    assert sorted(tmp_path.rglob("*.jpg")) == sorted(crops) and len(crops) == 3
    assert [tmp_path / "crops" / name for name in pandas.read_csv(index)["file"]] == crops
    logo = render_photo(1, logo=3)[100:140, 140:180].mean((0, 1))
    for crop in crops:
        assert np.abs(np.asarray(Image.open(crop).resize((100, 100)))[30:70, 30:70].mean((0, 1)) - logo).max() < 12


def test_export_applies_filters_and_rejects_invalid_arguments(store, tmp_path):
    (path,) = smallobjdb.export(store, tmp_path / "north.csv", channel="north")
    assert list(pandas.read_csv(path)["channel"]) == ["north"]
    with pytest.raises(smallobjdb.UsageError, match=r"format must be one of .*, got 'xml'"):
        smallobjdb.export(store, path, format="xml")
    with pytest.raises(smallobjdb.Error, match="no object 99"):
        smallobjdb.export(store, path, objects=[99])
    assert len(pandas.read_csv(path)) == 1


def test_excerpts_cover_only_the_appearance(store, tmp_path):
    *excerpts, index = smallobjdb.export(store, tmp_path, format="clips")
    table = pandas.read_csv(index)
    assert [tmp_path / name for name in table["file"]] == excerpts and len(excerpts) == 2
    for path, channel in zip(excerpts, table["channel"], strict=True):
        with av.open(str(path)) as container:
            assert container.duration / av.time_base == pytest.approx(2, abs=0.25)
            frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        assert (
            max(
                compute_mean_difference(frame, render_photo(3 if channel == "north" else 6, logo=3)) for frame in frames
            )
            < 8
        )


@pytest.mark.parametrize("name", ["tone.mp4", "tone.ts"])
def test_excerpt_keeps_audio_in_sync(tmp_path, name):
    with av.open(str(tmp_path / name), "w") as container:
        video, audio = container.add_stream("libx264", 10), container.add_stream("aac", 44100)
        video.codec_context.width, video.codec_context.height = 64, 48
        for step in range(50):  # There is a tone, and a white picture, from 3 seconds on.
            frame = av.VideoFrame.from_ndarray(np.full((48, 64, 3), 255 * (step >= 30), np.uint8))
            tone = (
                np.tile(np.sin(np.arange(4410, dtype=np.float32) * np.float32(np.pi / 21)), (2, 1)) * (step >= 30) / 2
            )
            audio_frame = av.AudioFrame.from_ndarray(tone, "fltp", "stereo")
            frame.pts, audio_frame.pts, audio_frame.sample_rate, audio_frame.time_base = (
                step,
                4410 * step,
                44100,
                Fraction(1, 44100),
            )
            container.mux([*video.encode(frame), *audio.encode(audio_frame)])
        container.mux([*video.encode(), *audio.encode()])
    write_video_excerpt(tmp_path / name, list_programmes(tmp_path / name)[0], 2, 4, tmp_path / "cut.mp4")
    with av.open(str(tmp_path / "cut.mp4")) as container:
        frames = list(container.decode())
    white_time = min(
        frame.time for frame in frames if isinstance(frame, av.VideoFrame) and frame.to_ndarray().mean() > 130
    )
    tone_time = min(
        frame.time for frame in frames if isinstance(frame, av.AudioFrame) and frame.to_ndarray().max() > 0.2
    )
    assert white_time == pytest.approx(1, abs=0.15) and tone_time == pytest.approx(white_time, abs=0.08)


@pytest.mark.parametrize("name", ["airings.edl", "airings.otio"])
def test_edit_list_contains_each_airing(tmp_path_factory, tmp_path, name):
    otio, store = pytest.importorskip("opentimelineio"), get_week_store(tmp_path_factory)
    (path,) = smallobjdb.export(store, tmp_path / name, format="edl", clip=store.parent / "advert.mp4")
    clips = list(otio.adapters.read_from_file(str(path), **({"rate": 25} if "edl" in name else {})).find_clips())
    assert [clip.media_reference.target_url for clip in clips] == [(store.parent / f"{n}.mp4").as_uri() for n in "012"]
    assert [clip.source_range.start_time.to_seconds() for clip in clips] == pytest.approx([1.2, 0.4, 2], abs=0.4)
    assert [clip.duration().to_seconds() for clip in clips] == pytest.approx([4] * 3, abs=0.6)


def test_edit_list_error_names_the_missing_extra(store, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "opentimelineio", None)
    with pytest.raises(smallobjdb.Error, match=r"smallobjdb\[edit-lists\]"):
        smallobjdb.export(store, tmp_path / "a.edl", format="edl")


def test_excerpt_of_a_modified_original_fails(archive, tmp_path):
    archive.ingest(write_slides(tmp_path / "a.mp4", [1, 2], slide_seconds=1))
    archive.watch(picture=0, box=(60, 30, 200, 120), name="View")
    (tmp_path / "a.mp4").touch()
    assert len(smallobjdb.export(archive, tmp_path / "cuts", format="clips")) == 2
    write_slides(tmp_path / "a.mp4", [3, 4], slide_seconds=1)
    with pytest.raises(smallobjdb.Error, match="gone or has changed"):
        smallobjdb.export(archive, tmp_path / "cuts", format="clips")


def test_exports_record_the_tiff_page_and_preserve_foreign_sidecars(archive, tmp_path):
    Image.fromarray(render_photo(2)).save(
        tmp_path / "scan.tif", append_images=[Image.fromarray(render_photo(1, logo=3))]
    )
    archive.ingest(tmp_path / "scan.tif")
    archive.watch(picture=1, box=LOGO_BOX, name="A & <B>")
    (sidecar,) = smallobjdb.export(archive, tmp_path, format="xmp")
    Image.new("L", (8, 8)).save(tmp_path / "holder.jpg", xmp=sidecar.read_bytes())
    with Image.open(tmp_path / "holder.jpg") as holder:
        fields = holder.getxmp()["xmpmeta"]["RDF"]["Description"]
    assert sidecar == tmp_path / "scan.tif.xmp"
    assert (fields["subject"]["Bag"]["li"], fields["pages"]["Bag"]["li"]) == ("A & <B>", "page 2: A & <B>")

    paths = [smallobjdb.export(archive, tmp_path / name, format=name)[0] for name in ("csv", "coco", "annotations")]
    assert list(pandas.read_csv(paths[0])["page"]) == [COCO(paths[1]).imgs[1]["page"]] == [2]
    assert json.loads(paths[2].read_text())["items"][0]["target"]["selector"]["value"] == "page=2"

    sidecar.write_text("five stars")
    with pytest.warns(smallobjdb.Notice, match="Another program"):
        assert smallobjdb.export(archive, tmp_path, format="xmp") == []
    assert sidecar.read_text() == "five stars"

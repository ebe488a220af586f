"""Near misses of a watch, produced by raising the threshold above every real hit."""

import pytest

import smallobjdb
from smallobjdb.catalog import instance_search, near_misses
from smallobjdb.demos.synthetic import render_emblem
from tests.support.logo_stores import get_instance_logos, make_logo_photos


@pytest.fixture
def watch_id(unmined_archive, monkeypatch):
    monkeypatch.setattr(instance_search, "DEFAULT_CONFIDENCE", 2.0)
    with pytest.warns(smallobjdb.Notice, match="'One' has 0 appearances but [0-9]+ near misses"):
        return unmined_archive.watch(render_emblem(1, 200), name="One").id


def list_candidates(archive, **filters):
    return [row for row in archive.review(**filters) if row.origin == "candidate" and row.path.startswith("1-")]


def test_confirming_a_near_miss_finds_its_group(unmined_archive, watch_id, monkeypatch):
    (candidate,) = list_candidates(unmined_archive)
    assert unmined_archive.instances(watch_id) == [] and list_candidates(unmined_archive, channel="south") == []
    monkeypatch.undo()
    confirmed = unmined_archive.confirm(watch_id, picture=candidate.picture)
    assert get_instance_logos(confirmed) == [1] * 5 and list_candidates(unmined_archive) == []
    assert unmined_archive.confirm(watch_id, picture=candidate.picture, undo=True).instance_count == 0
    assert list_candidates(unmined_archive) == [candidate] and not unmined_archive.check()


def test_rejecting_a_near_miss_dismisses_its_group(unmined_archive, watch_id):
    (candidate,) = list_candidates(unmined_archive)
    unmined_archive.reject(watch_id, picture=candidate.picture, box=candidate.box)
    assert list_candidates(unmined_archive) == []
    unmined_archive.reject(watch_id, picture=candidate.picture, box=candidate.box, undo=True)
    assert list_candidates(unmined_archive) == [candidate]


def test_near_misses_are_bounded_and_follow_ingest_and_removal(unmined_archive, watch_id, monkeypatch):
    def count_stored():
        with unmined_archive._shards.read() as view:
            return len(
                view.call_primary_shard(
                    lambda keys: near_misses._read_near_misses(keys, next(keys.iter_keys("near-misses")))
                )
            )

    unmined_archive.ingest(list(make_logo_photos([30, 31], 1)), channel="east")
    assert list_candidates(unmined_archive, channel="east") and count_stored() >= 7
    monkeypatch.setattr(near_misses, "MAX_NEAR_MISSES", 6)
    unmined_archive.ingest(list(make_logo_photos([32], 1)), channel="east")
    assert count_stored() == 6
    unmined_archive.remove(channel="north")
    assert count_stored() <= 3 and not unmined_archive.check()


def test_brand_report_lists_totals_artwork_and_near_misses(unmined_archive, watch_id, monkeypatch, tmp_path):
    monkeypatch.undo()
    unmined_archive.watch(render_emblem(2, 200), name="<Two>")
    page = smallobjdb.report(unmined_archive, tmp_path / "brands.html", brands=True).read_text()
    table = page[page.index('id="brands"') : page.index("</table>")]
    assert table.index("&lt;Two&gt;") < table.index("4 pictures") < table.index("One") < table.index("not seen")
    assert table.count("data:image/jpeg") == 2 and "1 of 2 brands seen" in page
    assert "<img" in page[page.index('id="near-misses"') : page.index("What was searched")]
    single_page = smallobjdb.report(unmined_archive, tmp_path / "one.html", brands=True, objects=["One"]).read_text()
    assert "&lt;Two" not in single_page and "0 of 1 brand " in single_page
    with pytest.raises(smallobjdb.UsageError, match="cannot be combined"):
        smallobjdb.report(unmined_archive, tmp_path / "none.html", brands=True, repeats=True)

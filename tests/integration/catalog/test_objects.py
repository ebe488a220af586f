import subprocess
import sys

import pytest

import smallobjdb
from smallobjdb.catalog.transaction import edit_catalog
from smallobjdb.demos.synthetic import render_emblem
from tests.support.cli import read_cli_rows, run_cli
from tests.support.logo_stores import GROUND_TRUTH, get_instance_logos, get_objects_by_logo, make_logo_photos


@pytest.fixture
def object_ids(mined_archive):
    return [get_objects_by_logo(mined_archive)[logo].id for logo in (1, 2)]


def test_summary_matches_counts_and_paper_equations(mined_archive):
    two = get_objects_by_logo(mined_archive)[2]
    assert (two.kind, two.instance_count, two.occurrences, two.channels, two.days) == ("object", 4, 4, 2, 2)
    assert (two.first.isoformat(), two.last.isoformat()) == ("2026-03-02T20:00:00+00:00", "2026-03-04T20:00:00+00:00")
    assert two.frequency == pytest.approx(4 / 15, abs=1e-3) and two.event_score == 2 * 4 / 2
    assert 0.05 < two.cover < 0.8 and two.global_cover == pytest.approx(two.cover * two.frequency, rel=0.5)
    assert (two.picture, two.box) in [(row.picture, row.box) for row in two.instances]
    assert [row.event_score for row in mined_archive.events()] == [5, 4]
    assert mined_archive.events(size="large") == []


def test_listing_applies_filters_and_pagination(mined_archive, object_ids):
    first_id, two = object_ids
    assert [row.id for row in mined_archive.objects(channel="south")] == [two]
    assert [row.id for row in mined_archive.objects(since="2026-03-03")] == [two]
    assert mined_archive.objects(since="2026-03-03", until="2026-03-04") == []
    assert {row.channel for row in mined_archive.instances(two, channel="north")} == {"north"}
    assert mined_archive.objects(limit=1) + mined_archive.objects(offset=1) == mined_archive.objects()
    assert [row.object for row in mined_archive.objects_in(0)] == [first_id] and mined_archive.objects_in(14) == []
    assert [(row.channel, row.day, row.appearances) for row in mined_archive.timeline(two)] == [
        ("north", "2026-03-02", 2),
        ("south", "2026-03-04", 2),
    ]


def test_undo_reverts_name_hide_and_merge(mined_archive, object_ids):
    (first_id, two), before = object_ids, mined_archive.objects()
    assert mined_archive.name(two, '<b>"x"</b>').name == '<b>"x"</b>'
    mined_archive.hide(first_id)
    assert [row.id for row in mined_archive.objects()] == [two] and {
        row.object for row in mined_archive.instances()
    } == {two}
    mined_archive.hide(first_id, undo=True)
    (merged,) = mined_archive.merge(first_id, two)
    assert (merged.id, merged.name, merged.merged, len(merged.instances)) == (first_id, '<b>"x"</b>', (two,), 9)
    assert mined_archive.object(two) == merged and mined_archive.objects() == [merged]
    mined_archive.merge(first_id, two, undo=True)
    mined_archive.name(two, undo=True)
    assert mined_archive.objects() == before and not mined_archive.check()


def test_merge_remains_undoable_after_mining(mined_archive, object_ids):
    mined_archive.merge(object_ids)
    mined_archive.ingest(list(make_logo_photos([30], 2)))
    mined_archive.mine()
    assert list(map(get_instance_logos, mined_archive.objects())) == [[1] * 5 + [2] * 5]
    mined_archive.merge(object_ids[0], undo=True)
    assert sorted(map(get_instance_logos, mined_archive.objects())) == [[1] * 5, [2] * 5]


def test_invalid_arguments_raise_specific_errors(mined_archive, object_ids):
    for call, message in [
        (lambda: mined_archive.instances(999), "no object 999"),
        (lambda: mined_archive.merge(object_ids[0], 999), "no object 999"),
        (lambda: mined_archive.merge(object_ids[0], object_ids[0]), "two different"),
        (lambda: mined_archive.merge(*object_ids, undo=True), "no merge to undo"),
        (lambda: mined_archive.name(object_ids[0], " "), "empty"),
        (lambda: mined_archive.objects(kind="logo"), "no kind"),
        (lambda: mined_archive.events(size="huge"), "no size"),
        (lambda: mined_archive.unwatch("nobody"), "No watched"),
    ]:
        with pytest.raises(smallobjdb.Error, match=message):
            call()
    with smallobjdb.open(mined_archive.path) as reader, pytest.raises(smallobjdb.UsageError, match="writable"):
        reader.hide(object_ids[0])


def test_remove_updates_instances_totals_and_best_crop(mined_archive, object_ids):
    mined_archive.remove(channel="north")
    (left,) = mined_archive.objects()
    assert (left.id, left.instance_count, left.channels, left.days) == (object_ids[1], 2, 1, 1)
    assert left.picture in [row.picture for row in left.instances]
    with pytest.raises(smallobjdb.Error, match="no object"):
        mined_archive.object(object_ids[0])
    assert not mined_archive.check()


def test_watch_matches_stored_and_later_pictures(mined_archive, object_ids):
    watched = mined_archive.watch(render_emblem(1, 200), name="One")
    assert get_instance_logos(watched) == [1] * 5 and mined_archive.object(object_ids[0]).id == watched.id
    mined_archive.ingest([*make_logo_photos([31], 1), *make_logo_photos([32])], channel="east", time="2026-03-09")
    assert [(row.channel, row.appearances) for row in mined_archive.timeline()] == [("north", 5), ("east", 1)]
    mined_archive.mine()
    assert list(map(get_instance_logos, mined_archive.objects())) == [[1] * 6, [2] * 4]
    mined_archive.unwatch("One")
    mined_archive.ingest(list(make_logo_photos([33], 1)))
    assert len(mined_archive.object(watched.id).instances) == 6 and not mined_archive.check()


@pytest.mark.filterwarnings("ignore::smallobjdb.Notice")
def test_watch_persists_without_instances_or_source_picture(archive):
    early = archive.watch(render_emblem(2, 200), name="Two")
    archive.ingest([*make_logo_photos([0], 1), *make_logo_photos([1], 2)], channel="old")
    archive.ingest(list(make_logo_photos([2], 1)))
    stored = archive.watch(picture=0, box=GROUND_TRUTH["1-0"][1], name="One")
    assert early.instance_count == 0 and get_instance_logos(archive.object(early.id)) == [2]
    archive.remove(channel="old")
    archive.ingest(list(make_logo_photos([3], 1)))
    assert get_instance_logos(archive.object(stored.id)) == [1, 1] and not archive.check()


def test_cli_names_merges_and_lists_objects(mined_archive, object_ids):
    first_id, two = object_ids
    assert read_cli_rows("name", mined_archive.path, first_id, "One")[0]["name"] == "One"
    assert read_cli_rows("merge", mined_archive.path, first_id, two)[0]["instances"] == 9
    assert [row["object"] for row in read_cli_rows("instances", mined_archive.path, two)] == [first_id] * 9
    assert "One" in run_cli("events", mined_archive.path).stdout
    assert "no object 999" in run_cli("hide", mined_archive.path, 999, status=1).stderr


def test_listing_and_curating_load_no_numba(mined_archive, object_ids):
    script = (
        "import sys, smallobjdb\n"
        f"a = smallobjdb.open({str(mined_archive.path)!r}, writable=True)\n"
        f"a.merge({object_ids}); assert a.objects() and a.events() and a.instances()\n"
        "assert not {'numba', 'cv2'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_clearing_merged_name_retains_member_names(mined_archive, object_ids):
    mined_archive.name(object_ids[1], "Two")
    preview = mined_archive.preview_merge(object_ids)
    assert (preview.merged.id, preview.merged.name, preview.shared_instances) == (object_ids[0], "Two", 0)
    assert mined_archive.merge(object_ids) == [preview.merged]
    assert [(row.id, row.name, row.instance_count) for row in mined_archive.parts(object_ids[1])] == [
        (object_ids[0], None, 5),
        (object_ids[1], "Two", 4),
    ]
    assert mined_archive.name(object_ids[0], undo=True).name is None
    assert [row.name for row in mined_archive.merge(object_ids[0], undo=True)] == [None, "Two"]


def test_merge_with_hidden_text_object_stays_listed(mined_archive, object_ids):
    mined_archive.hide(object_ids[0])
    with edit_catalog(mined_archive._shards, "test") as draft:
        draft.update_object(object_ids[0], kind="text")
    (merged,) = mined_archive.merge(object_ids)
    assert mined_archive.objects() == [merged] and (merged.kind, merged.hidden) == ("object", False)
    mined_archive.hide(merged.id)
    assert mined_archive.objects() == [] and len(mined_archive.objects(hidden="only")) == 1


def test_search_by_name_and_sorting(mined_archive, object_ids):
    first_id, two = object_ids
    mined_archive.name(first_id, "Straße")
    with edit_catalog(mined_archive._shards, "test") as draft:
        draft.update_object(two, suggested_name="Acme Strasse")
    assert [[row.id for row in mined_archive.objects(name=text, sort="name")] for text in ("STRASSE", "acm", "x")] == [
        [two, first_id],
        [two],
        [],
    ]
    assert [row.id for row in mined_archive.objects(sort="instances")] == [first_id, two]
    assert [row.id for row in mined_archive.objects(sort="last")] == [two, first_id]
    with pytest.raises(smallobjdb.UsageError, match="sorted by 'size'"):
        mined_archive.objects(sort="size")

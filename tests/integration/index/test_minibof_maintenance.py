"""The MiniBOF lists under ingest, removal and repair."""

import numpy as np
import pytest

import smallobjdb
from smallobjdb.index.minibof import bags, layout
from smallobjdb.index.minibof import writer as minibof_writer
from smallobjdb.index.scenes import links
from smallobjdb.storage.keyspace import pack_key
from tests.support.pictures import render_photo
from tests.support.stores import create_archive, get_file_names


@pytest.fixture(params=[False, True], ids=["full", "scenes-only"])
def grown_archive(request, tmp_path, monkeypatch):
    monkeypatch.setattr(minibof_writer, "MAX_SEGMENT_PICTURES", 16)
    with create_archive(tmp_path / "s.store", scenes_only=request.param) as archive:
        for n in range(0, 24, 2):
            archive.ingest([(str(number), render_photo(number % 23)) for number in (n, n + 1)])
        yield archive


def read_home_shard(archive, function, *arguments):
    with archive._shards.read() as view:
        return view.call_primary_shard(function, *arguments)


def commit_change(archive, function):
    with archive._shards.write_lock("a test"):
        archive._shards.commit(0, function)


def test_growing_store_retrains_and_merges_without_losing_pictures(grown_archive):
    manifest = read_home_shard(grown_archive, layout.SPACES.read_manifest)
    assert manifest.trained_on == 8
    assert {segment.quantiser for segment in manifest.segments} == {manifest.quantiser}
    assert len(manifest.segments) < 8
    assert max(segment.end - segment.first for segment in manifest.segments) <= 16
    assert len(read_home_shard(grown_archive, lambda snapshot: list(snapshot.iter_keys(layout.CODEBOOK_SPACE)))) == 1
    assert [get_file_names(grown_archive.similar(render_photo(n)))[0] for n in range(1, 23, 3)] == [
        str(n) for n in range(1, 23, 3)
    ]
    assert not grown_archive.check()


def test_remove_hides_picture_and_compact_drops_its_entries(grown_archive):
    grown_archive.remove(["3"])
    assert "3" not in get_file_names(grown_archive.similar(render_photo(3), min_confidence=0))
    assert (read_home_shard(grown_archive, bags.read_bags, np.array([3])) == bags.EMPTY).all()
    grown_archive.compact()
    manifest = read_home_shard(grown_archive, layout.SPACES.read_manifest)
    assert (sum(segment.entries for segment in manifest.segments), manifest.trained_on) == (23, 23)
    assert not grown_archive.check()
    grown_archive.remove([str(n) for n in range(24)])
    grown_archive.compact()
    assert grown_archive.similar(render_photo(4)) == []
    grown_archive.ingest([("new", render_photo(44))])
    assert get_file_names(grown_archive.similar(render_photo(44))) == ["new"]


def test_damaged_lists_are_an_error_until_repaired(grown_archive):
    segment = read_home_shard(grown_archive, layout.SPACES.read_manifest).segments[0]
    commit_change(
        grown_archive, lambda transaction: transaction.put(layout.CHUNK_SPACE, pack_key(segment.id, 0), bytes(160))
    )
    with pytest.raises(smallobjdb.DamagedError):
        grown_archive.similar(render_photo(1))
    assert [fault.part for fault in grown_archive.check()] == ["scenes"]
    grown_archive.check(repair=True)
    assert not grown_archive.check()
    assert get_file_names(grown_archive.similar(render_photo(1)))[0] == "1"
    assert get_file_names(grown_archive.scenes()) == ["0", "23"]


def test_check_detects_missing_bags_and_repair_recomputes_them(grown_archive):
    before = read_home_shard(grown_archive, bags.read_bags, np.arange(24))
    commit_change(grown_archive, lambda transaction: transaction.delete(bags.BAGS_SPACE, pack_key(0)))
    assert {fault.part for fault in grown_archive.check()} == {"scenes"}
    grown_archive.check(repair=True)
    assert bool(grown_archive.check()) == grown_archive.settings.scenes_only
    assert np.array_equal(read_home_shard(grown_archive, bags.read_bags, np.arange(15, 24)), before[15:])
    assert (
        get_file_names(grown_archive.similar(render_photo(1), min_confidence=0.5)) == ["1"]
    ) != grown_archive.settings.scenes_only


def test_scenes_links_pictures_past_the_watermark(grown_archive):
    for space in (links.LINKS_SPACE, links.WATERMARK.space):
        commit_change(grown_archive, lambda transaction, space=space: transaction.clear(space))
    assert get_file_names(grown_archive.scenes()) == ["0", "23"]
    grown_archive.ingest([("new", render_photo(40))])
    assert read_home_shard(grown_archive, links.read_links).tolist() == [[23, 0]]

"""The region index: lookups, removal, and rebuilding after a migration or a change of weights."""

import numpy as np
import pytest

import smallobjdb
from datasets.lookalikes import render_word
from smallobjdb.demos.synthetic import paste, render_landscape
from smallobjdb.errors import Notice
from smallobjdb.features.regions.records import EMBEDDING_SCALE, EMBEDDING_SIZE, REGION, decode_embeddings
from smallobjdb.index.regions import layout, writer
from smallobjdb.index.regions.reader import find_similar_runs, read_regions
from smallobjdb.pixels.runs import Run
from smallobjdb.storage.pictures import ROW

BOARD = render_word(1, 0)


def render_photo(seed, width=44):
    picture = render_landscape(seed, 320, 180).copy()
    paste(picture, BOARD, (70 + 30 * seed, 60 + 9 * seed), width)
    return picture


def read_all_regions(archive):
    with archive.context.shards.read() as view:
        return view.call_primary_shard(read_regions, range(view.headers[0].next_picture))


@pytest.fixture
def boards(archive):
    archive.ingest([(str(seed), render_photo(seed)) for seed in range(6)])
    return archive


def test_region_index_proposes_instances_without_features(tmp_path):
    with smallobjdb.open(tmp_path / "sparse.store", writable=True) as archive:
        archive.init(features=1)
        query = render_landscape(9, 320, 180).copy()
        archive.ingest([(str(seed), render_photo(seed, 70)) for seed in range(4)])
        hits = archive.query(query, box=paste(query, BOARD, (160, 90), 130), explain=True)
    assert sorted(hit.path for hit in hits) == ["0", "1", "2", "3"]
    assert {hit.found_by for hit in hits} == {"regions"}


def test_removal_deletes_regions_and_compaction_their_signatures(boards):
    runs, regions = read_all_regions(boards)
    boards.remove(["2"])
    remaining_runs, remaining_regions = read_all_regions(boards)
    assert 2 in runs and remaining_runs.tolist() == runs[runs != 2].tolist()
    assert remaining_regions.tobytes() == regions[runs != 2].tobytes() and not boards.check()
    boards.compact()
    with boards.context.shards.read() as view:
        similar_runs, _ = view.call_primary_shard(find_similar_runs, decode_embeddings(regions["embedding"]), 0.9)
    assert sorted(similar_runs.tolist()) == sorted(set(remaining_runs.tolist())) and not boards.check()


def test_changed_weights_warn_until_interrupted_migration_finishes(boards, monkeypatch):
    for module in layout, writer:
        monkeypatch.setattr(module, "compute_weights_digest", lambda: "other weights")
    monkeypatch.setattr(writer, "_PICTURES_PER_COMMIT", 2)
    with smallobjdb.open(boards.path) as reader, pytest.warns(Notice, match="not in the region index"):
        reader.query(BOARD[..., :3].copy())

    def interrupt(phase, done, total):
        if phase == "regions":
            raise KeyboardInterrupt

    with smallobjdb.open(boards.path, writable=True, progress=interrupt) as archive, pytest.raises(KeyboardInterrupt):
        archive.migrate()
    with boards.context.shards.read() as view:
        assert layout.get_indexed_end(view.headers[0]) == 2
    assert not boards.check()
    boards.migrate()
    assert set(read_all_regions(boards)[0].tolist()) == set(range(6)) and not boards.check()


def test_check_repairs_missing_regions(boards):
    boards.context.shards.commit(0, layout.write_run_regions, 3, np.zeros(0, REGION))
    assert [fault.part for fault in boards.check()] == ["regions"]
    boards.check(repair=True)
    assert 3 in read_all_regions(boards)[0] and not boards.check()


def test_quantised_segment_finds_near_copies_in_a_fraction_of_its_cells(archive, monkeypatch):
    rng, run_count, run_length = np.random.default_rng(0), 400, 400
    vectors = rng.normal(size=(run_count, run_length, EMBEDDING_SIZE)) / EMBEDDING_SIZE**0.5
    regions = np.zeros((run_count, run_length), REGION)
    regions["embedding"] = (vectors * EMBEDDING_SCALE).clip(-127, 127)
    runs = [Run(index, np.zeros(1, ROW), None, None, regions=rows) for index, rows in enumerate(regions)]
    archive.context.shards.commit(0, writer.RegionIndex().add, runs)
    cells, read_cell = [], writer.read_cell
    monkeypatch.setattr("smallobjdb.index.regions.reader.read_cell", lambda *key: cells.append(key) or read_cell(*key))
    queries = (vectors[:20, 0] + 0.3 * vectors[20:40, 1]).astype(np.float32)
    with archive.context.shards.read() as view:
        best_runs = [view.call_primary_shard(find_similar_runs, query[None], 0.6)[0][0] for query in queries]
    assert best_runs == list(range(20))
    assert len(cells) / len(queries) < 0.6 * run_count * run_length / writer.ENTRIES_PER_CELL

"""Ingesting the original of a migrated picture restores full resolution and changes nothing else."""

from contextlib import closing
from dataclasses import replace

import cv2
import numpy as np
from PIL import Image

from smallobjdb.media.jpeg_codec import encode_preview
from smallobjdb.pixels import runs
from smallobjdb.pixels.decoding import read_rgb
from smallobjdb.pixels.sift_features import load_picture_features
from smallobjdb.storage import sources
from smallobjdb.storage.keyspace import pack_key
from smallobjdb.storage.store import Store
from tests.support.ingest_inputs import get_statuses, make_small_photo, write_small_photo, write_still_shots


def simulate_migration(archive):
    """Leave the store as the migration does: half-size previews, stored features, and no digests of pixels."""
    with closing(Store(archive.path)) as store, store.write_lock("test", 5), store.write() as transaction:
        ids = transaction.pictures.ids
        halves = [cv2.resize(read_rgb(transaction, n), None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA) for n in ids]
        firsts = ids[transaction.pictures[ids]["offset"] == 0].tolist()
        for first, features in [(first, load_picture_features(transaction, first)) for first in firsts]:
            runs.write_features(transaction, first, features)
        transaction.clear(runs.GROUP_SPACE)
        for picture, half in zip(ids.tolist(), halves, strict=True):
            transaction.put(runs.PREVIEW_SPACE, pack_key(picture), encode_preview(half))
        for source in list(sources.iter_sources(transaction)):
            transaction.write_source(replace(source, migrated=True, pixel_digest=b""))


def get_stored_scales(archive):
    """The width of each picture's stored pixels, over its width as displayed."""
    with archive._shards.read() as view:
        return [view.read_grey(n).shape[1] / int(view.pictures[n]["width"]) for n in view.pictures.ids.tolist()]


def test_refresh_is_idempotent_and_preserves_ids(archive, tmp_path):
    files = [
        write_small_photo(0, tmp_path / "a.png"),
        write_still_shots(tmp_path / "b.ts", range(3)),
        ("array", make_small_photo(1)),
    ]
    frames = [write_small_photo(number // 2, tmp_path / "frames" / f"{number}.png") for number in range(4)]
    archive.ingest(files, time="2026-03-02")
    archive.ingest(frames, recording="news")
    archive.name(archive.watch(picture=0, box=(10, 10, 70, 50), name="a thing").id, "the thing")
    before = archive.list(), archive.instances()
    simulate_migration(archive)
    away = frames[2].rename(tmp_path / "away.png")
    assert get_statuses(archive.ingest([*files, frames[0]])) == ["refreshed"] * 3 + ["unchanged"]
    assert get_stored_scales(archive) == [1] * 5 + [0.5] * 2
    away.rename(frames[2])
    assert get_statuses(archive.ingest([*files, *frames])) == ["unchanged"] * 3 + ["refreshed"] * 4
    assert set(get_stored_scales(archive)) == {1} and set(get_statuses(archive.ingest(frames))) == {"unchanged"}
    assert (archive.list(), archive.instances()) == before and archive.check() == []


def test_migrated_photo_matches_after_tag_edit_only(archive, tmp_path):
    paths = [write_small_photo(seed, tmp_path / f"{seed}.png") for seed in range(2)]
    archive.ingest(paths)
    simulate_migration(archive)
    Image.fromarray(make_small_photo(0)).save(paths[0], dpi=(300, 300))
    Image.fromarray(np.where(np.arange(96)[:, None] < 8, np.uint8(255), make_small_photo(1))).save(paths[1])
    assert get_statuses(archive.ingest(paths)) == ["updated", "added"] and get_stored_scales(archive) == [1, 0.5, 1]

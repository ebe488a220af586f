"""Stored pixels: coding, removal, and the indexes that are rebuilt from them."""

import msgpack
import numpy as np
import pytest

import smallobjdb
from smallobjdb.errors import DamagedError
from smallobjdb.features.model import Model
from smallobjdb.index.ivf import layout
from smallobjdb.ingest.run_builder import build_run
from smallobjdb.maintenance import disk_usage
from smallobjdb.media import frame_groups, jpeg_codec
from smallobjdb.media.stills import convert_array_to_still
from smallobjdb.pixels import pixel_store, runs
from smallobjdb.pixels.decoding import read_grey, read_half_rgb, read_rgb
from smallobjdb.pixels.sift_features import load_picture_features, load_run_features
from smallobjdb.storage.keyspace import pack_key
from smallobjdb.threads import set_threads
from tests.support.pictures import render_photo
from tests.support.videos import compute_mean_difference

FRAMES = [render_photo(seed, logo=1, centre=(90 + 12 * seed, 120)) for seed in range(10)]


def make_stills(pictures):
    return [convert_array_to_still(picture, 10**7) for picture in pictures]


@pytest.fixture
def recording_archive(archive):
    frames = [(f"frame {number}", frame) for number, frame in enumerate(FRAMES)]
    archive.ingest(frames, recording="news", channel="north", time="2026-03-02T12:00:00", fps=1)
    return archive


def call_on_snapshot(archive, function, *arguments):
    with archive._shards.read() as view:
        return view.call_primary_shard(function, *arguments)


def commit_change(archive, function, *arguments):
    with archive._shards.write_lock("test"):
        archive._shards.commit(0, function, *arguments)


def read_grey_frames(archive):
    return {row.picture: call_on_snapshot(archive, read_grey, row.picture) for row in archive.pictures()}


@pytest.mark.parametrize("size", [(90, 60), (641, 481), (1, 1), (4000, 3), (3, 9000)])
@pytest.mark.parametrize("recording", [None, "news"])
def test_pixels_keep_their_size_and_colours(archive, size, recording):
    archive.ingest([("plain", np.full((*size[::-1], 3), (200, 40, 90), np.uint8))], recording=recording)
    grey, rgb, colours = (call_on_snapshot(archive, method, 0) for method in (read_grey, read_rgb, read_half_rgb))
    assert grey.shape == rgb.shape[:2] == jpeg_codec.decode_grey(archive.preview(0)).shape == size[::-1]
    assert colours.shape[:2] == ((size[1] + 1) // 2, (size[0] + 1) // 2)
    actual = np.r_[rgb[-1, -1], colours[0, 0], grey[0, 0]].tolist()
    assert actual == pytest.approx([200, 40, 90, 200, 40, 90, 94], abs=6)


def test_frames_decode_from_their_index_in_the_group(recording_archive):
    assert all(
        compute_mean_difference(call_on_snapshot(recording_archive, read_rgb, index), frame) < 7
        for index, frame in enumerate(FRAMES)
    )
    assert call_on_snapshot(recording_archive, lambda snapshot: list(snapshot.iter_keys(runs.GROUP_SPACE))) == [
        pack_key(0),
        pack_key(4),
        pack_key(8),
    ]


def test_run_is_independent_of_the_thread_count():
    built = []
    try:
        for threads in 1, 3:
            set_threads(threads)
            built.append(build_run(make_stills(FRAMES), smallobjdb.Settings(), Model.load_default(), frames=True))
    finally:
        set_threads(None)
    assert built[0].groups == built[1].groups and np.array_equal(built[0].indexed, built[1].indexed)


def test_frame_removal_reencodes_its_group_only_once(recording_archive):
    before = read_grey_frames(recording_archive)
    packets = call_on_snapshot(recording_archive, lambda snapshot: snapshot.read_record(runs.GROUP_SPACE, pack_key(4)))[
        2
    ]
    recording_archive.remove("frame 5")
    after_first_removal = read_grey_frames(recording_archive)
    assert all(np.array_equal(after_first_removal[index], before[index]) for index in (0, 3, 4, 8))
    assert all(compute_mean_difference(after_first_removal[index], before[index]) < 2 for index in (6, 7))
    recording_archive.compact()
    on_disk = b"".join(path.read_bytes() for path in recording_archive.path.rglob("data.mdb"))
    assert [packet in on_disk for packet in packets] == [True, False, False, False]
    for name in "frame 6", "frame 4":
        recording_archive.remove(name)
        assert (
            np.array_equal(read_grey_frames(recording_archive)[7], after_first_removal[7])
            and recording_archive.check() == []
        )
    assert {hit.picture for hit in recording_archive.query(FRAMES[0], box=(40, 70, 100, 100), each_picture=True)} == {
        *after_first_removal
    } - {
        4,
        6,
    }


def test_repair_rebuilds_the_inverted_file_from_pixels(recording_archive):
    recording_archive.ingest([("photo", render_photo(20, logo=1))])
    recording_archive.remove("frame 0")
    features = recording_archive.info().features
    commit_change(recording_archive, lambda transaction: transaction.clear(layout.CHUNK_SPACE))
    assert [(fault.part, fault.repaired) for fault in recording_archive.check(repair=True)] == [("table", True)]
    assert recording_archive.check() == [] and recording_archive.info().features == pytest.approx(features, rel=0.3)
    hits = recording_archive.query(FRAMES[0], box=(40, 70, 100, 100), each_picture=True)
    assert {hit.picture for hit in hits} == set(range(1, 11))


def test_check_names_the_source_of_a_lost_frame(recording_archive):
    commit_change(
        recording_archive,
        lambda transaction: transaction.put(runs.GROUP_SPACE, pack_key(8), truncate_group(transaction)),
    )
    (fault,) = recording_archive.check()
    assert "picture 9" in fault.problem and "frame 9" in fault.problem
    with pytest.raises(DamagedError, match="picture 9"):
        recording_archive.preview(9)
    recording_archive.remove("frame 9")
    assert recording_archive.check() == []


def truncate_group(snapshot):
    return frame_groups.truncate_group_frames(snapshot.require_value(runs.GROUP_SPACE, pack_key(8)), 1)


@pytest.mark.parametrize("removed", [[], [2]])
def test_downscaled_run_keeps_its_features_until_refreshed(recording_archive, removed):
    def reduce(transaction):
        runs.write_features(transaction, 0, load_run_features(transaction, 0)[0])
        transaction.clear(runs.GROUP_SPACE)
        for number, frame in enumerate(FRAMES):
            transaction.put(runs.PREVIEW_SPACE, pack_key(number), jpeg_codec.encode_preview(frame[::2, ::2].copy()))

    commit_change(recording_archive, reduce)
    count = len(call_on_snapshot(recording_archive, load_picture_features, 3))
    assert count > 600, "half-size pixels would give far fewer"
    for number in removed:
        recording_archive.remove(f"frame {number}")
    assert len(call_on_snapshot(recording_archive, load_picture_features, 3)) == count and call_on_snapshot(
        recording_archive, pixel_store.has_reduced_pixels, 0
    )
    live = [frame for number, frame in enumerate(FRAMES) if number not in removed]
    commit_change(
        recording_archive,
        pixel_store.replace_pixels,
        0,
        build_run(make_stills(live), smallobjdb.Settings(), Model.load_default(), frames=True),
    )
    assert call_on_snapshot(recording_archive, read_rgb, 3).shape == FRAMES[3].shape
    assert compute_mean_difference(call_on_snapshot(recording_archive, read_rgb, 3), FRAMES[3]) < 7
    assert recording_archive.check() == [] and not call_on_snapshot(
        recording_archive, pixel_store.has_reduced_pixels, 0
    )


def test_byte_counters_match_a_recount(recording_archive):
    recording_archive.ingest([("photo", render_photo(20))])
    recording_archive.remove("frame 5")
    recording_archive.compact()
    tracked = call_on_snapshot(recording_archive, disk_usage.measure_disk_usage)
    commit_change(recording_archive, lambda transaction: transaction.recount_sizes())
    recounted = call_on_snapshot(recording_archive, disk_usage.measure_disk_usage)
    assert (
        tracked.used - recounted.used == {} and (recounted.used - tracked.used).total() < 100_000
    )  # the model and the header
    assert tracked.used["pixels"] > 0 and tracked.recorded_seconds == 9
    assert 0.7 < recounted.used.total() / recording_archive.info().bytes <= 1


@pytest.mark.parametrize("preview", [b"", b"not a JPEG"])
def test_corrupt_preview_raises_damaged_error(preview):
    with pytest.raises(DamagedError, match="preview"):
        jpeg_codec.decode_grey(preview)


def test_corrupt_frame_group_raises_damaged_error():
    with pytest.raises(DamagedError, match="group of frames"):
        frame_groups.decode_group(msgpack.packb([64, 64, [b"not H.264"]]))


def test_decoded_pixels_are_cached_and_read_only(archive):
    archive.ingest([("plain", np.full((50, 50, 3), 100, np.uint8))])
    with archive._shards.read() as view:
        assert view.read_grey(0) is view.read_grey(0) and not view.read_grey(0).flags.writeable

"""Removal, relocation, compaction and backup, and a stateful property test against a reference model."""

import shutil
from collections import namedtuple
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

import smallobjdb
from scripts.kill_trials import run_trials
from smallobjdb.ingest import pipeline
from smallobjdb.pixels.decoding import read_preview
from smallobjdb.pixels.sift_features import load_picture_features
from smallobjdb.storage import environment
from smallobjdb.storage.store import Store
from tests.support.pictures import render_photo, save_picture


def read_all_files(path):
    return b"".join(file.read_bytes() for file in path.rglob("*") if file.is_file())


def read_overflow_padding(path):
    """Return the nonzero bytes between the end of each overflow value and the end of its last page."""
    (data,) = path.rglob("data.mdb")
    file_bytes = data.read_bytes()
    with Store(path).read(), environment.open_environment(data.parent) as opened, opened.begin() as transaction:
        page = opened.stat()["psize"]
        ends = [file_bytes.index(value) + len(value) for _, value in transaction.cursor() if len(value) > page / 2]
    return b"".join(file_bytes[end : end + -end % page] for end in ends).strip(b"\0")


@pytest.fixture
def input_directory(archive, tmp_path):
    for seed in range(6):
        path = save_picture(render_photo(seed, logo=1), tmp_path / "in" / f"private-{seed}.png")
        archive.ingest(path, channel="north" if seed % 2 else "south", time=f"2026-03-0{seed + 1}")
    return tmp_path / "in"


def test_remove_requires_filter_and_accepts_no_match(archive, input_directory):
    with pytest.raises(smallobjdb.UsageError, match="remove requires a path"):
        archive.remove()
    assert archive.remove(channel="east") == archive.remove(input_directory.with_name("i")) == []
    assert len(archive.remove(input_directory, channel="north", since="2026-03-04", dry_run=True)) == 2
    assert archive.info().pictures == 6


def test_removed_source_is_purged_and_excluded_until_forced(archive, input_directory):
    archive.mine()
    with Store(archive.path).read() as snapshot:
        shared = {word for other in (0, 1, 3, 4, 5) for word in load_picture_features(snapshot, other).signatures[:, 0]}
        unique_word = next(word for word in load_picture_features(snapshot, 2).signatures[:, 0] if word not in shared)
        traces = [read_preview(snapshot, 2)[700:760], unique_word.tobytes(), b"private-2"]
    assert all(trace in read_all_files(archive.path) for trace in traces)
    assert 2 in [row.picture for row in archive.instances()]
    archive.remove(input_directory / "private-2.png")
    assert 2 not in [
        row.picture for row in [*archive.query(render_photo(2, logo=1), min_confidence=0), *archive.instances()]
    ]
    [compacted] = archive.compact()
    assert compacted.bytes < compacted.bytes_before
    assert [trace for trace in traces if trace in read_all_files(archive.path)] == []
    assert not read_overflow_padding(archive.path)
    moved = (input_directory / "private-2.png").rename(input_directory / "elsewhere.png")
    assert archive.ingest(moved)[0].status == "removed"
    assert archive.ingest(moved, force=True)[0].status == "added"
    assert archive.list()[-1].picture == 6, "ids are never used again"


def test_relocate_updates_paths_under_directory(archive, input_directory, tmp_path):
    moved = input_directory.rename(tmp_path / "archive")
    assert len(archive.relocate(input_directory, moved)) == 6
    assert archive.query(render_photo(3, logo=1))[0].path == str(moved / "private-3.png")
    assert {outcome.status for outcome in archive.ingest(moved)} == {"unchanged"}


def test_compact_checks_for_space_first(archive, input_directory, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "free")(1000))
    with pytest.raises(smallobjdb.Error, match="Compacting needs"):
        archive.compact()
    assert archive.info().pictures == 6


def test_backup_during_ingest_is_consistent(archive, input_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "COMMIT_BYTES", 1)

    def run_backup_once(outcome):
        if outcome.path == "11":
            archive.backup(tmp_path / "copy.store")

    archive.ingest([(str(seed), render_photo(seed)) for seed in range(10, 16)], report=run_backup_once)
    with smallobjdb.open(tmp_path / "copy.store") as copy:
        assert 8 <= copy.info().pictures < 12 and copy.check() == []
        assert copy.query(render_photo(11))[0].path == "11"
    with pytest.raises(smallobjdb.Error, match="already holds a store"):
        archive.backup(tmp_path / "copy.store")


def test_random_kills_lose_and_duplicate_nothing(tmp_path):
    outcome = run_trials(tmp_path, kills=6, seed=0)
    assert outcome["kills"] == 6 and outcome["faults"] == []


PICTURES = [render_photo(seed, size=(160, 120)) for seed in range(8)]
SEEDS, CHANNELS = st.integers(0, 7), st.sampled_from(["north", "south"])


class RandomOperations(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.scratch = TemporaryDirectory()
        self.archive = smallobjdb.open(Path(self.scratch.name) / "store", writable=True)
        self.channel_by_seed, self.removed = {}, set()

    def teardown(self):
        self.archive.close()
        self.scratch.cleanup()

    @rule(seeds=st.lists(SEEDS, min_size=1, max_size=4), channel=CHANNELS, force=st.booleans())
    def ingest(self, seeds, channel, force):
        self.archive.ingest([(str(seed), PICTURES[seed]) for seed in seeds], channel=channel, force=force)
        self.channel_by_seed |= {
            seed: channel for seed in seeds if force or seed in self.channel_by_seed or seed not in self.removed
        }

    @rule(seed=SEEDS)
    def remove_one(self, seed):
        self.archive.remove(str(seed))
        self.mark_removed({seed} & self.channel_by_seed.keys())

    @rule(channel=CHANNELS)
    def remove_channel(self, channel):
        self.archive.remove(channel=channel)
        self.mark_removed({seed for seed, source_channel in self.channel_by_seed.items() if source_channel == channel})

    def mark_removed(self, seeds):
        self.removed |= seeds
        self.channel_by_seed = {
            seed: source_channel for seed, source_channel in self.channel_by_seed.items() if seed not in seeds
        }

    @rule()
    def compact(self):
        self.archive.compact()

    @rule(seed=SEEDS, channel=CHANNELS)
    def query(self, seed, channel):
        hits = self.archive.query(PICTURES[seed], channel=channel, expand=False)
        assert [hit.path for hit in hits] == [str(seed)] * (self.channel_by_seed.get(seed) == channel)

    @invariant()
    def assert_matches_model(self):
        assert sorted((int(row.path), row.channel) for row in self.archive.list()) == sorted(
            self.channel_by_seed.items()
        )
        assert self.archive.info().pictures == len(self.channel_by_seed)
        assert self.archive.check() == []


TestRandomOperations = RandomOperations.TestCase
TestRandomOperations.settings = settings(max_examples=10, stateful_step_count=15)

import itertools
import shutil
import threading

import numpy as np
import pytest

import smallobjdb
from smallobjdb.features.model import Model
from smallobjdb.shards.shard_set import ShardSet
from smallobjdb.storage.ids import get_shard_number
from tests.support.cli import read_cli_rows, run_cli
from tests.support.pictures import render_photo, save_picture
from tests.support.stores import LOGO_BOX, find_logo_object, get_picture_ids, ingest_photos, write_shard_file


@pytest.fixture
def three_shards(tmp_path):
    """Three shards, each with one picture of a logo and one without."""
    file = write_shard_file(tmp_path, "a", "b", "c")
    ingest_photos(file, range(3), logo=1)
    ingest_photos(file, range(3, 6))
    return file


def test_shard_set_acts_as_one_store(three_shards):
    assert sorted(map(get_shard_number, get_picture_ids(three_shards).values())) == [0, 0, 1, 1, 2, 2]
    with smallobjdb.open(three_shards) as archive:
        hits = archive.query(render_photo(0, 1), box=LOGO_BOX)
        assert {hit.path for hit in hits} == {"photo0", "photo1", "photo2"}
        assert (archive.info().shards, archive.info().pictures) == (3, 6)
        assert archive.check() == []


def test_ids_are_stable_when_shards_are_reordered_or_added(three_shards, tmp_path):
    before = get_picture_ids(three_shards)
    ingest_photos(write_shard_file(tmp_path, "new", "c", "a", "b"), [6, 7])
    assert get_picture_ids(three_shards) == before | {"photo6": 3 << 32, "photo7": (3 << 32) + 1}


def test_missing_shard_is_reported_and_not_recreated(three_shards, tmp_path):
    shutil.rmtree(tmp_path / "b.store")
    for writable in (False, True):
        with pytest.raises(smallobjdb.UnreachableError, match=r"b\.store has vanished"):
            smallobjdb.open(three_shards, writable=writable)
    assert not (tmp_path / "b.store").exists()


def test_missing_shard_set_raises(three_shards, tmp_path):
    for store in tmp_path.glob("*.store"):
        shutil.rmtree(store)
    with pytest.raises(smallobjdb.UnreachableError, match=r"a\.store has vanished.*all\.toml\.members"):
        smallobjdb.open(three_shards, writable=True)
    assert not list(tmp_path.glob("*.store"))
    (tmp_path / "all.toml.members").unlink()
    with smallobjdb.open(three_shards, writable=True) as archive:
        assert len(archive.created_stores) == 3


def test_backup_directory_opens_as_archive(three_shards, tmp_path):
    with smallobjdb.open(three_shards) as archive:
        archive.backup(tmp_path / "copy")
        with pytest.raises(smallobjdb.Error, match="not an empty directory"):
            archive.backup(tmp_path / "copy")
    moved = (tmp_path / "copy").rename(tmp_path / "moved")
    assert get_picture_ids(moved) == get_picture_ids(moved / "shards.toml") == get_picture_ids(three_shards)


def test_mining_links_instances_across_shards(three_shards):
    with smallobjdb.open(three_shards, writable=True) as archive:
        archive.mine()
        logo = find_logo_object(archive)
        archive.remove("photo2")
        assert {item.path for item in archive.instances(logo.id)} == {"photo0", "photo1"}
        assert archive.check() == []


def test_separately_ingested_stores_work_as_shards(tmp_path):
    for seed, name in enumerate("abc"):
        ingest_photos(tmp_path / f"{name}.store", [seed], logo=1)
        ingest_photos(tmp_path / f"{name}.store", [3 + seed])
    before = {path: path.read_bytes() for path in tmp_path.rglob("data.mdb")}
    file = write_shard_file(tmp_path, "a", "b", "c")
    with smallobjdb.open(file) as archive:
        assert len(archive.query(render_photo(0, 1), box=LOGO_BOX)) == 3
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("data.mdb")}
    with smallobjdb.open(file, writable=True) as archive:
        archive.mine()
        assert find_logo_object(archive).occurrences == 3


def test_adding_shards_preserves_ids_and_objects(tmp_path):
    ingest_photos(tmp_path / "old.store", range(3), logo=1)
    with smallobjdb.open(tmp_path / "old.store", writable=True) as archive:
        watched = archive.watch(render_photo(0, 1), box=LOGO_BOX, name="logo")
    before, file = get_picture_ids(tmp_path / "old.store"), write_shard_file(tmp_path, "new", "old")
    ingest_photos(file, [3], logo=1)
    assert get_picture_ids(file) == before | {"photo3": 1 << 32}
    with smallobjdb.open(file) as archive:
        assert len(archive.instances(watched.id)) == 4


def test_secondary_shard_catalogue_stays_consistent(tmp_path):
    ingest_photos(tmp_path / "a.store", [8])
    ingest_photos(tmp_path / "b.store", range(3), logo=1)
    with smallobjdb.open(tmp_path / "b.store", writable=True) as archive:
        watched = archive.watch(render_photo(0, 1), box=LOGO_BOX, name="logo")
    with smallobjdb.open(write_shard_file(tmp_path, "a", "b"), writable=True) as archive:
        archive.remove(["photo8", "photo1"])
        assert archive.check() == []
    with smallobjdb.open(tmp_path / "b.store") as archive:
        assert {item.path for item in archive.instances(watched.id)} == {"photo0", "photo2"}


@pytest.mark.parametrize("seed", range(3))
def test_standalone_writes_to_shard_keep_archive_consistent(three_shards, tmp_path, seed):
    with smallobjdb.open(three_shards, writable=True) as archive:
        archive.mine()
        logo = find_logo_object(archive)
    with smallobjdb.open(tmp_path / f"{'abc'[seed]}.store", writable=True) as standalone:
        assert [hit.path for hit in standalone.query(render_photo(0, 1), box=LOGO_BOX)] == [f"photo{seed}"]
        standalone.ingest([("later", render_photo(9, 1))])
        standalone.mine()
        standalone.remove(f"photo{seed}")
        assert standalone.check() == []
    with smallobjdb.open(three_shards, writable=True) as archive:
        archive.mine()
        expected = {"photo0", "photo1", "photo2", "later"} - {f"photo{seed}"}
        assert {item.path for item in archive.instances(logo.id)} == expected
        assert archive.check() == []


def test_recording_stays_on_one_shard(three_shards):
    with smallobjdb.open(three_shards, writable=True) as archive:
        for seeds in (range(10, 14), range(14, 18)):
            archive.ingest([(f"frame{seed}", render_photo(seed)) for seed in seeds], recording="news")
        frames = [row.picture for row in archive.list() if row.recording]
    assert len(frames) == 8 and len(set(map(get_shard_number, frames))) == 1


def test_open_archive_detects_shard_file_changes(three_shards, tmp_path):
    with smallobjdb.open(three_shards) as reader, smallobjdb.open(three_shards, writable=True) as writer:
        write_shard_file(tmp_path, "d", "a", "b", "c")
        writer.ingest([("later", render_photo(9))], time="2026-03-02")
        assert (reader.info().shards, reader.info().pictures) == (4, 7)
        (tmp_path / "b.store").rename(tmp_path / "away")
        with pytest.raises(smallobjdb.UnreachableError, match=r"b\.store has vanished"):
            reader.info()
        (tmp_path / "away").rename(tmp_path / "b.store")
        assert reader.info().pictures == 7


def test_renaming_shard_preserves_ids(three_shards, tmp_path):
    before = get_picture_ids(three_shards)
    (tmp_path / "b.store").rename(tmp_path / "renamed.store")
    assert get_picture_ids(write_shard_file(tmp_path, "a", "renamed", "c")) == before


@pytest.mark.parametrize("lost", ["a", "b"])
def test_partial_rows_are_marked_with_stable_ids(three_shards, tmp_path, lost):
    expected_pictures = {
        path: picture
        for path, picture in get_picture_ids(three_shards).items()
        if get_shard_number(picture) != "ab".index(lost)
    }
    shutil.rmtree(tmp_path / f"{lost}.store")
    with (
        pytest.warns(smallobjdb.Notice, match=rf"{lost}\.store"),
        smallobjdb.open(three_shards, partial=True) as archive,
    ):
        assert {row.path: row.picture for row in archive.sources() if row.as_row()["partial"]} == expected_pictures
        assert [hit.partial for hit in archive.query(render_photo(0, 1), box=LOGO_BOX)] == [True, True]
        assert archive.similar(render_photo(5))[0].partial


def test_cli_accepts_shard_file_with_bom_and_crlf(tmp_path):
    file = tmp_path / "all.toml"
    file.write_text("# ours\r\nshards = ['disk/a.store', 'disk/b.store']\r\n", "utf-8-sig")
    (tmp_path / "disk").mkdir()
    run_cli("init", file, "--timezone", "Europe/Paris")
    with smallobjdb.open(file, writable=True) as archive:
        archive.ingest(
            [save_picture(render_photo(seed), tmp_path / f"{seed}.jpg") for seed in range(2)], time="2026-03-02T20:00"
        )
    shutil.rmtree(tmp_path / "disk/a.store")
    assert "a.store has vanished" in run_cli("list", file, status=1).stderr
    [row] = read_cli_rows("list", file, "--partial")
    assert (row["time"], row["partial"]) == ("2026-03-02T20:00:00+01:00", True)
    result = run_cli("list", file, "--partial", "--format", "csv")
    assert result.stdout.splitlines()[0].endswith(",partial") and "a.store" in result.stderr


def test_new_shards_inherit_model_and_settings(tmp_path):
    file = write_shard_file(tmp_path, "a", "b")
    with smallobjdb.open(file, writable=True) as archive:
        archive.init(timezone="Asia/Tokyo")
        model = archive.train([(str(seed), render_photo(seed, size=(640, 480))) for seed in range(12)])
    ingest_photos(write_shard_file(tmp_path, "a", "b", "c"), range(3))
    with smallobjdb.open(tmp_path / "c.store") as archive:
        assert (archive.info().model, archive.settings.timezone) == (model.digest, "Asia/Tokyo")


OTHER_MODEL = Model(np.roll(Model.load_default().normals, 1, axis=0), Model.load_default().offsets)


@pytest.mark.parametrize(("setting", "value"), [("model", OTHER_MODEL), ("timezone", "Asia/Tokyo"), ("minibofs", 3)])
def test_shard_with_different_settings_is_rejected(three_shards, tmp_path, setting, value):
    with smallobjdb.open(tmp_path / "odd.store", writable=True) as archive:
        archive.init(**{setting: value})
    with pytest.raises(smallobjdb.Error, match=rf"The shard \S*odd\.store has {setting}"):
        smallobjdb.open(write_shard_file(tmp_path, "odd", "a", "b", "c"), writable=True)


def test_invalid_membership_is_rejected(three_shards, tmp_path):
    def assert_rejected(message, *names):
        with pytest.raises(smallobjdb.Error, match=message):
            smallobjdb.open(write_shard_file(tmp_path, *names))

    assert_rejected(r"b\.store is part of this archive", "a", "c")
    assert_rejected(r"no shard at \S*typo\.store", "a", "b", "c", "typo")
    shutil.copytree(tmp_path / "b.store", tmp_path / "copy.store")
    assert_rejected("copies of one", "a", "b", "c", "copy")
    ingest_photos(write_shard_file(tmp_path, "x", "y"), [7])
    assert_rejected("different archives", "a", "b", "c", "x", "y")
    shutil.rmtree(tmp_path / "c.store")
    ingest_photos(tmp_path / "c.store", [8])
    assert_rejected(r"c\.store has been replaced", "a", "b", "c")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot be read"),
        ("shards = [", "not valid TOML"),
        pytest.param("shards = " + "[" * 1000 + "]" * 1000, "nested too deeply", id="nested"),
        ("shards = []", "lists no shards"),
        ('shards = "a.store"', "lists no shards"),
        ("shards = [3]", "give a path"),
        ('shards = [{ path = "a", host = "b" }]', "give a path"),
        ('shards = ["a", "./a"]', "twice"),
        ('shards = ["all.toml"]', "not another shard file"),
        ('shards = ["a"]\nshard = ["b"]', "the key 'shard'"),
        ('shards = ["a", "."]', "directory of other files"),
    ],
)
def test_invalid_shard_file_raises_and_creates_nothing(tmp_path, text, message):
    if text is not None:
        (tmp_path / "all.toml").write_text(text)
    with pytest.raises(smallobjdb.Error, match=message):
        smallobjdb.open(tmp_path / "all.toml", writable=True)
    assert [path.name for path in tmp_path.iterdir()] == ["all.toml"] * (text is not None)


def test_opposite_shard_orders_do_not_deadlock(tmp_path):
    files = write_shard_file(tmp_path, "a", "b", name="one.toml"), write_shard_file(tmp_path, "b", "a", name="two.toml")
    writers = [
        threading.Thread(target=ingest_photos, args=(file, range(3 * n, 3 * n + 3))) for n, file in enumerate(files)
    ]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert get_picture_ids(files[0]) == get_picture_ids(files[1]) and len(get_picture_ids(files[0])) == 6


def drop_last_member(transaction):
    transaction.header.members.pop()


def test_write_completes_truncated_member_list(three_shards, tmp_path):
    before, lagging = get_picture_ids(three_shards), ShardSet(tmp_path / "b.store")
    with lagging.write_lock("test"):
        lagging.commit(0, drop_last_member)
    assert get_picture_ids(write_shard_file(tmp_path, "b", "c", "a")) == before
    ingest_photos(three_shards, [])
    with lagging.read() as view:
        assert [name for _, name in view.headers[0].members] == ["a.store", "b.store", "c.store"]


def test_partial_flag_is_set_on_every_row_type_and_after_close(three_shards, tmp_path):
    with smallobjdb.open(three_shards, writable=True) as archive:
        number = archive.watch(render_photo(0, 1), box=LOGO_BOX, name="logo").id
    shutil.rmtree(tmp_path / "c.store")
    with pytest.warns(smallobjdb.Notice), smallobjdb.open(three_shards, partial=True) as archive:
        logo, hits = archive.object(number), archive.query(render_photo(0, 1), box=LOGO_BOX)
        results = {
            "one": [archive.info(), archive.picture(0), logo],
            "list": archive.list(),
            "pictures": archive.pictures(),
            "around": archive.around(0),
            "holdings": archive.holdings(),
            "objects": archive.objects(),
            "instances": archive.instances(number),
            "objects_in": archive.objects_in(0),
            "timeline": archive.timeline(number),
            "prior": archive.prior(0),
        }
    assert {name: {row.partial for row in rows} for name, rows in results.items()} == {n: {True} for n in results}
    with pytest.warns(smallobjdb.Notice):
        assert {item.partial for item in logo.instances} == {True}
        assert "<img" in hits._repr_html_()


def wait_at_barrier(snapshot, barrier):
    return barrier.wait(60)


def test_local_shards_run_in_parallel(three_shards, monkeypatch):
    monkeypatch.setattr("smallobjdb.threads._configured_count", 3)
    with ShardSet(three_shards).read() as view:
        assert sorted(view.map_shards(wait_at_barrier, threading.Barrier(3))) == [0, 1, 2]


def test_commit_invalidates_view_cache(three_shards):
    shards, counts = ShardSet(three_shards), itertools.count()

    def get_cached_count():
        with shards.read() as view:
            return view.cache.get_or_compute("count", lambda: next(counts))

    assert (get_cached_count(), get_cached_count()) == (0, 0)
    with smallobjdb.open(three_shards, writable=True) as archive:
        archive.ingest(("new", render_photo(40)))
    assert get_cached_count() == 1

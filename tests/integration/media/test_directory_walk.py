import os
from pathlib import Path

from smallobjdb.media.directory_walk import WalkEntry, walk_paths
from tests.support.videos import write_slides

JPEG = b"\xff\xd8\xff\xe0"


def write_files(directory, *names, content=JPEG):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def list_walked_names(directory):
    return [str(entry.path.relative_to(directory)) for entry in walk_paths([directory])]


def test_walk_uses_natural_order(tmp_path):
    names = ["day 2/f1.jpg", "day 2/F2.jpg", "day 2/f003.jpg", "day 2/f10.jpg", "day 10/20:00 é.jpg", "z"]
    write_files(tmp_path, *reversed(names))
    assert list_walked_names(tmp_path) == names


def test_walk_supports_non_utf8_names(tmp_path):
    write_files(tmp_path, os.fsdecode(b"caf\xe9.jpg"))
    assert [entry.path.read_bytes() for entry in walk_paths([tmp_path])] == [JPEG]


def test_walk_skips_system_files_sidecars_and_stores(tmp_path):
    write_files(
        tmp_path, "._a.jpg", "Thumbs.db", ".cache/a.jpg", "@eaDir/a.jpg", "a.jpg.part", "tv.store/a.jpg", "photo.txt"
    )
    write_files(tmp_path, "notes.TXT", "a.srt", "README", "broken.jpg", "tv.store/smallobjdb.current", content=b"words")
    assert list_walked_names(tmp_path) == ["broken.jpg", "photo.txt"]


def test_walk_reports_skip_reasons(tmp_path):
    copies = {
        "#snapshot": "a snapshot folder",
        "@Recently-Snapshot": "a snapshot folder",
        "~snapshot": "a snapshot folder",
        "@Recycle": "a recycle bin",
        "$RECYCLE.BIN": "a recycle bin",
        "My Previews.lrdata": "a cache of previews",
        "Photos.photoslibrary/resources": "a cache of previews",
        "PRIVATE/M4ROOT/SUB": "camera proxies",
        "Proxy": "camera proxies",
    }
    files = {"GL010001.LRV": "a camera proxy", "GX010001.THM": "a camera proxy", "news.ts.png": "a recorder's preview"}
    sidecars = dict.fromkeys(["00001.CPI", "VIDEO_TS.IFO", "a.CR2.xmp", "news.ts.err", "new.unheard-of"], "a sidecar")
    included = ["a.CR2.jpg", "a.jpg", "news.ts", "only/Proxy/b.mp4", "snapshots/a.jpg", "sub/a.jpg"]
    write_files(tmp_path, *(f"{directory}/a.jpg" for directory in copies), *files, *included)
    write_files(tmp_path, *sidecars, "song.mp3", content=b"HDMV0100\0\0\0\0")
    reasons = {
        str(entry.path.relative_to(tmp_path)): entry.skip_reason
        for entry in walk_paths([tmp_path], include_skipped=True)
    }
    assert reasons == copies | files | sidecars | {"song.mp3": "sound only"} | dict.fromkeys(included)


def test_walk_includes_possible_media_files(tmp_path):
    write_files(tmp_path, "scan.pdf", "page", content=b"%PDF-1.4")
    write_files(tmp_path, "a.NEF", "a.svg", "a.wtv", content=b"")
    write_files(tmp_path, "recorder.x7", content=bytes(17 << 20))
    write_slides(tmp_path / "a.mkv", [1], slide_seconds=1).rename(tmp_path / "film.ogg")
    assert list_walked_names(tmp_path) == ["a.NEF", "a.svg", "a.wtv", "film.ogg", "page", "recorder.x7", "scan.pdf"]


def test_walk_never_skips_explicit_paths(tmp_path, monkeypatch):
    write_files(tmp_path, "notes.txt", ".hidden/a.jpg", content=b"words")
    monkeypatch.chdir(tmp_path)
    assert list(walk_paths([Path(".hidden/../notes.txt"), Path(".hidden"), Path("gone.jpg")])) == [
        WalkEntry(tmp_path / "notes.txt", is_explicit=True),
        WalkEntry(tmp_path / ".hidden/a.jpg", is_explicit=False),
        WalkEntry(tmp_path / "gone.jpg", is_explicit=True, error="there is no such file"),
    ]


def test_walk_follows_links_once_and_rejects_pipes(tmp_path):
    write_files(tmp_path, "in/a.jpg", "out/b.jpg")
    for name, target in ("loop", "."), ("more", "../out"), ("self.jpg", "self.jpg"):
        (tmp_path / "in" / name).symlink_to(target)
    os.mkfifo(tmp_path / "in/pipe.ts")
    os.mkfifo(tmp_path / "in/pipe.log")
    assert {entry.path.name: entry.error for entry in walk_paths([tmp_path / "in"])} == {
        "a.jpg": None,
        "b.jpg": None,
        "pipe.ts": "it is not a regular file",
        "self.jpg": "too many levels of symbolic links",
    }


def test_walk_reports_unreadable_directory(unprivileged_directory):
    (unprivileged_directory / "unreadable").mkdir(mode=0)
    assert [entry.error for entry in walk_paths([unprivileged_directory])] == ["permission denied"]

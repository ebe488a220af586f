import csv
import os
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from smallobjdb.errors import Error, Notice
from smallobjdb.media.manifests import BatchLine, ManifestEntry, read_batch, read_manifest
from smallobjdb.media.time_parsing import format_time

UTC = ZoneInfo("UTC")
CLEAN = 'path,channel,time,Topic\nday 1/a.ts,north,2026-03-14T20:00:00Z,"café, bar"\nb.jpg,,,\n'


def write_list_file(directory, text):
    path = directory / "list"
    path.write_bytes(os.fsencode(text))
    return path


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("path,channel,time", " Path , CHANNEL,Time ").replace(",north,", " ,  north , "),
        CLEAN.replace("\n", "\n\n,,,\n"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("b.jpg,,,", "path,channel,time,Topic\nb.jpg"),
        CLEAN.replace("day 1/", ".\\day 1\\"),
        'Recordings; the "March batch,,,\n\n' + CLEAN,
        "sep=;\npath;channel;time;Topic\nday 1/a.ts;north;14.03.2026 20:00;café, bar\nb.jpg;;;\n",
        "Topic\ttime\tchannel\tpath\ncafé, bar\t3/14/2026 8:00 PM\tnorth\tday 1/a.ts\n\t\t\tb.jpg",
    ],
)
def test_manifest_variants_parse_identically(tmp_path, text):
    assert list(read_manifest(write_list_file(tmp_path, text), UTC)) == [
        ManifestEntry(tmp_path / "day 1/a.ts", "north", 1773518400.0, None, {"Topic": "café, bar"}),
        ManifestEntry(tmp_path / "b.jpg", None, None, None, {}),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "path,time\na,3/2/2026 20:00\nb,3/14/2026 0:00",
        "path,time\na,02/03/2026 20:00\nb,14/03/2026",
        "path,Date,Time\na,3/2/26,8:00 PM\nb,3/14/26,",
        "path;time;date\na;20.00;02.03.2026\nb;00:00;14.03.2026",
        "path,date,time\na,2026-03-02 00:00:00,1899-12-30 20:00:00\nb,2026-03-14 00:00:00,",
        "path,date,time\na,2026-03-02,20:00-21:00\nb,long ago,2026-03-14",
        "path,date\na,2 March 2026 20:00\nb,20260314",
    ],
)
def test_date_format_is_inferred_from_all_rows(tmp_path, text):
    times = [format_time(entry.time, UTC) for entry in read_manifest(write_list_file(tmp_path, text), UTC)]
    assert times == ["2026-03-02T20:00:00+00:00", "2026-03-14T00:00:00+00:00"]


def test_incomplete_date_is_stored_as_field(tmp_path):
    with pytest.warns(Notice, match=r"'about 1950' on line 2 \(2 in all\)"):
        entries = list(read_manifest(write_list_file(tmp_path, "path,date\na,about 1950\nb,1975"), UTC))
    assert [(entry.time, entry.meta) for entry in entries] == [(None, {"date": "about 1950"}), (None, {"date": "1975"})]


def test_path_resolves_across_case_and_normalisation(tmp_path):
    composed, decomposed = tmp_path / "\u00e9t\u00e9/a b.jpg", tmp_path / "noe\u0308l.JPG"
    composed.parent.mkdir()
    composed.touch()
    decomposed.touch()
    text = f"path\ne\u0301te\u0301\\a b.jpg\nNo\u00ebl.jpg\n{composed.as_uri()}"
    resolved = [entry.path for entry in read_manifest(write_list_file(tmp_path, text), UTC)]
    assert all(path.samefile(real) for path, real in zip(resolved, [composed, decomposed, composed], strict=True))


def test_backslash_and_non_utf8_names_are_preserved(tmp_path):
    names = ["back\\slash.jpg", os.fsdecode(b"caf\xe9.jpg")]
    for name in names:
        (tmp_path / name).touch()
    assert [
        entry.path.name for entry in read_manifest(write_list_file(tmp_path, "\n".join(["path", *names])), UTC)
    ] == names


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n\npath,time\na.ts,03/04/2026\n", "list, line 4: The time '03/04/2026' could be"),
        ('path,note\na.ts,"two\nlines"\n,lost\n', "line 4: The row has no path"),
        ("path,note\na.ts,one,two\n", "line 2: The row has more values"),
        ('path,note\na.ts,"open\nb.ts,x\nc.ts,y\n', "line 2: .*closing quote"),
        ("path,Path\n", "line 1: Two columns are named path"),
        ("path,note\na.ts,caf\udce9\n", "line 2: .* not UTF-8"),
        (os.fsdecode(CLEAN.encode("utf-16")), "line 1: .* save the file as UTF-8"),
        ("path\ncaf\udce9.jpg\n", "line 2: .* not UTF-8"),
        ("PK\3\4\x14\0", "line 1: This is a workbook"),
        ("path\nZ:\\archive\\a.jpg", "line 2: .* is a Windows path"),
        ("path,time\na,14/03/2026\nb,3/15/2026", "line 3: '3/15/2026' and '14/03/2026' on line 2 have day and month"),
        ("path,date,time\na,,20:00", "line 2: '20:00' is not a whole date"),
        ("path,date\na,46095", "line 2: .* a spreadsheet counts days"),
        ("file,time\n", "no header with a column named path"),
        ("path\n" + "x" * 200_000, "line 2: The line has more than 131,072"),
    ],
    ids=range(15),
)
def test_manifest_error_reports_line_and_cause(tmp_path, text, message):
    with pytest.raises(Error, match=message):
        list(read_manifest(write_list_file(tmp_path, text), UTC))


def test_missing_manifest_error_names_path(tmp_path):
    with pytest.raises(Error, match=r"gone\.csv: there is no such file"):
        list(read_manifest(tmp_path / "gone.csv", UTC))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.text("aé ,;\t|\"'\n=", min_size=1).map(str.strip).filter(bool), max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_cell_text_round_trips(tmp_path_factory, notes, delimiter, quoting):
    path = tmp_path_factory.mktemp("manifest") / "list.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([("note", "path"), *((n, "a") for n in notes)])
    assert [entry.meta["note"] for entry in read_manifest(path, UTC)] == notes


def test_batch_tolerates_bom_crlf_and_key_case(tmp_path):
    text = '\ufeff{"ID": 7, " Image ": "in\\\\a.jpg", "box": [1, "2", 3.5, 4]}\r\n\r\n{"image": "b.ts", "at": 12}'
    assert list(read_batch(write_list_file(tmp_path, text))) == [
        BatchLine(7, tmp_path / "in/a.jpg", (1, 2, 3.5, 4), None),
        BatchLine("b.ts", tmp_path / "b.ts", None, 12),
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{", "not one JSON object"),
        ("[1]", "must be an object"),
        ('{"id": 1}', 'needs an "image"'),
        ('{"image": "a", "id": [1]}', "text or a number"),
        ('{"image": "a", "id": NaN}', "text or a number"),
        ('{"image": "a", "box": [1, 2, 3]}', "x, y, width, height"),
        ('{"image": "a", "box": [1, 2, 0, 4]}', "above 0"),
        ('{"image": "a", "box": [1, 2, NaN, 4]}', "not a number"),
        ('{"image": "a", "at": true}', "not a number"),
    ],
)
def test_batch_error_reports_line_and_cause(tmp_path, line, cause):
    with pytest.raises(Error, match=f"list, line 2: .*{cause}"):
        list(read_batch(write_list_file(tmp_path, f'{{"image": "a"}}\n{line}\n')))

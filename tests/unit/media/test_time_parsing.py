from datetime import UTC, date, datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from smallobjdb.errors import UsageError
from smallobjdb.media.time_parsing import format_time, parse_time

PARIS = ZoneInfo("Europe/Paris")


@pytest.mark.parametrize(
    "value",
    [
        "2026-03-14T20:30:00+01:00",
        "2026-03-14T19:30:00.000Z",
        "2026-03-14t19:30:00z",
        "2026-03-14 14:30:00 -0500",
        " 2026-03-14  20:30 ",
        "2026-3-14 20.30",
        "2026/03/14 20:30",
        "2026:03:14 20:30:00",
        "2026-03-14_20-30-00",
        "2026-03-14-20-30-00",
        "20260314_203000",
        "20260314T203000",
        "20260314203000",
        "14/03/2026 20:30",
        "3/14/26 8:30 PM",
        "14.03.2026, 20:30",
        "14-Mar-26 20:30",
        "March 14th, 2026 at 8:30\u202fpm",
        "Sat, 14 Mar 2026 19:30:00 GMT",
        "Sat Mar 14 20:30:00 CET 2026",
        "Sat Mar 14 2026 20:30:00 GMT+0100 (Central European Standard Time)",
        "2026-03-14 21:30 UTC+2",
        "2026年3月14日 20:30",
        "202603142030",
        "14.03.26 20:30",
        "Sat 14.3.2026 20:30",
        "2026. 3. 14. 20:30",
        "2026-03-14_20-30",
        "2026-03-14 at 20.30.00",
        "2026-03-14 20:30 (CET)",
        "2026-03-14 19:30 (UTC)",
        "2026-03-14 15:30 America/New_York",
        "2026-03-14T20:30:00+01:00[Europe/Paris]",
        "2026-03-14 20:30-21:00",
        "2026-03-14T20:30:00-21:00:00",
        "14/03/2026 20:30 \u2013 21:15",
        "3/14/2026 8:30 PM - 9:00 PM",
        "2026-03-14 14:30-05:00",
        "Mar 14, 26 20:30",
        "Sat 14/03/2026 20:30",
        "@1773516600",
        "1773516600",
        "1773516600000",
        datetime(2026, 3, 14, 20, 30),
        datetime(2026, 3, 14, 19, 30, tzinfo=UTC),
    ],
)
def test_equivalent_formats_parse_to_the_same_time(value):
    assert format_time(parse_time(value, PARIS), PARIS) == "2026-03-14T20:30:00+01:00"


@pytest.mark.parametrize("value", ["2026-03-02", "20260302", "2026/3/2", "2.3.2026", "2 Mar 2026", date(2026, 3, 2)])
def test_date_parses_to_the_start_of_its_day(value):
    assert format_time(parse_time(value, PARIS), PARIS) == "2026-03-02T00:00:00+01:00"


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("14 Mar 75", "1975-03-14T00:00:00+01:00"),
        ("3/14/75", "1975-03-14T00:00:00+01:00"),
        ("14.03.75", "1975-03-14T00:00:00+01:00"),
        ("2026031420", "2026-03-14T20:00:00+01:00"),
        ("946684800", "2000-01-01T01:00:00+01:00"),
        ("946684800000", "2000-01-01T01:00:00+01:00"),
        ("1800000000", "2027-01-15T09:00:00+01:00"),
        ("@86400", "1970-01-02T01:00:00+01:00"),
        ("2026-03-14 08:00-09:15", "2026-03-14T08:00:00+01:00"),
        ("2026-03-14 08:00:00-09:00", "2026-03-14T18:00:00+01:00"),
    ],
)
def test_short_years_numbers_and_slots_parse_correctly(value, expected):
    assert format_time(parse_time(value, PARIS), PARIS) == expected


def test_day_boundaries_handle_dst_and_hour_24():
    santiago = ZoneInfo("America/Santiago")
    assert format_time(parse_time("2026-09-06", santiago), santiago) == "2026-09-06T01:00:00-03:00"
    assert parse_time("2026-03-31T24:00:00", PARIS) == parse_time("2026-04-01", PARIS)


def test_zone_abbreviation_disambiguates_the_dst_fold():
    assert parse_time("2026-10-25 02:30 CET", PARIS) - parse_time("2026-10-25 02:30 CEST", PARIS) == 3600


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("03/04/2026", "could be 2026-03-04 or 2026-04-03"),
        ("14/03/26", "could be"),
        ("2026-10-25 02:30", "occurs twice in Europe/Paris"),
        ("2026-03-29 02:30", "does not exist"),
        ("2026-03-14 20:30 CST", "CST is not"),
        ("2026-03-14 20:30 (EST)", "EST is not"),
        ("2026-03-14 20:30 (Eastern Time)", "not a whole date"),
        ("2026-03-14 08:00-09:00", "could end in an offset or be a slot"),
        ("2026-03-14 8:30-9:00 PM", "no AM or PM on its start"),
        ("2026-03-14T20:30+21:00", "UTC offset beyond"),
        ("2603142030", "bare number"),
        ("260314203000", "bare number"),
        ("14032026", "bare number"),
        ("46095.85", "bare number"),
        ("0001-01-01", "out of range"),
        (17, "must be str, datetime or date"),
        *[
            (text, "not a whole date")
            for text in ["", "20:30", "March 14", "2026-03", "2026-02-30", "2026-13-02", "soon", "2026-03-14 20:30+99"]
        ],
    ],
)
def test_ambiguous_or_invalid_time_is_rejected(value, message):
    with pytest.raises(UsageError, match=message):
        parse_time(value, PARIS)


@settings(derandomize=True, deadline=None)
@given(st.integers(-3 * 10**12, 5 * 10**12))
def test_format_then_parse_round_trips(milliseconds):
    assert parse_time(format_time(milliseconds / 1000, PARIS), PARIS) == pytest.approx(milliseconds / 1000, abs=1e-4)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from([*"0129-/:.+ TZ", "2026", "03", "Mar", "PM", "UTC", "99999999999"]), max_size=12))
def test_arbitrary_text_parses_or_raises_usage_error(parts):
    try:
        assert format_time(parse_time("".join(parts), PARIS), PARIS)
    except UsageError as error:
        assert str(error).endswith(".")


@pytest.mark.parametrize(
    ("suffix", "offset"),
    [
        (" CET+0100", "+01:00"),
        ("CET+01:00", "+01:00"),
        (" JST+9", "+09:00"),
        (" EST-0500", "-05:00"),
        (" (IST+5:30)", "+05:30"),
        (" NST-0330", "-03:30"),
        ("UTC+1", "+01:00"),
        (" CET +0100", "+01:00"),
    ],
)
def test_offset_after_a_zone_name_keeps_its_sign(suffix, offset):
    expected = datetime.fromisoformat(f"2026-03-02T20:30{offset}").timestamp()
    for day in "2026-03-02", "02-MAR-2026":
        assert parse_time(f"{day} 20:30{suffix}", ZoneInfo("UTC")) == expected


@pytest.mark.parametrize("suffix", ["CET-1", "EST+5", "JST-9", "XYZ+2"])
def test_offset_that_contradicts_its_zone_name_is_rejected(suffix):
    with pytest.raises(UsageError, match="not a zone with that UTC offset"):
        parse_time(f"2026-03-02 20:30 {suffix}", ZoneInfo("UTC"))

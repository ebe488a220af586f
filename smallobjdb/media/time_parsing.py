"""Parsing of timestamps in the formats that people and spreadsheets write. Ambiguous input is rejected."""

import contextlib
import functools
import re
from collections.abc import Collection
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from smallobjdb.errors import UsageError
from smallobjdb.records import to_datetime, to_json_value

DATE_ORDERS = frozenset({"DMY", "MDY", "YMD"})
"""The possible field orders of a numeric date."""

MAX_UTC_OFFSET = timedelta(hours=14)
MAX_SLOT_DURATION = timedelta(hours=6)  # `08:00-09:00` may be a time slot; `20:00-05:00` is an offset.
MAX_BARE_UNIX_TIME = 2**31  # A larger 10-digit number (after 2038) is more likely a date, such as 2603142030.

_HINT = "write it as in 2026-03-02T20:00:00+01:00"
_VALID_YEARS = range(2, 9999)  # datetime's range, less one year at each end for UTC offsets.

_NUMBER = re.compile(r"(@?)(-?\d+)(?:[.,](\d+))?")
_DATE_FORMAT_BY_LENGTH = {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_ISO = re.compile(r"\d{4}-?(\d\d-?\d\d|W\d\d-?\d)([T ]\d\d(:\d\d.*|\d\d(\d\d)?([.,Z+-].*)?)?)?")
_END_OF_DAY = re.compile(r"(.*\d[T ])24:00(?::00(?:\.0+)?)?((?:[ Z+-].*)?)")
_NUMERIC_DATE = re.compile(r"(?<![\w:./-])(\d\d?)([/-])(\d\d?)\2(\d{4}|\d\d)(?![\d:/])")
_DOTTED_DATE = re.compile(r"^(\D*|\d\d?:[\d:]+,? )(\d\d?)\. ?(\d\d?)\. ?(\d{4}|\d\d)(?![\d:])\.?")
_CLOCK = r"\d\d?:\d\d(?::\d\d)?(?: ?[AP]M)?"
_SLOT = re.compile(rf"(.*[T ,]({_CLOCK}))( ?[\u2013\u2014~] ?|- | - | to |-)({_CLOCK})((?: [A-Z]+)?)", re.IGNORECASE)
_ZONE_NAME = re.compile(r"(.*?) ?[\[( ]([A-Za-z]+/[A-Za-z_/-]+)[\])]?")
_ABBREVIATION_WITH_OFFSET = re.compile(r"(?<![A-Za-z])([A-Z]{1,5})([+-])(\d\d?)(?::?(\d\d))?(?![\d:])")
# (pattern, replacement) for formats that dateutil rejects or misreads.
_NORMALISATIONS = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in [
        (r"^(\d{4})[:._] ?(\d\d?)[:._] ?(\d\d?)\b\.?", r"\1-\2-\3"),  # EXIF has colons in its dates.
        (r"^(\d{4}) ?[年년] ?(\d\d?) ?[月월] ?(\d\d?) ?[日일]", r"\1-\2-\3 "),
        (r"^(\d{8})[_-](\d{4}|\d{6})\b", r"\1T\2"),  # File names cannot contain colons.
        (r"^(\d{4}-\d\d?-\d\d?)(?:[T_ -]| at )(\d\d?)[.-](\d\d)[.-](\d\d)\b", r"\1 \2:\3:\4"),
        (r"^(\d{4}-\d\d?-\d\d?),?[T_ ](\d\d?)[.-](\d\d)\b(?!:)", r"\1 \2:\3"),
        (r"(?<=\d)_(?=\d\d:)", " "),
        (r"([+-]\d\d:?\d\d) \(.*\)$", r"\1"),  # JavaScript and e-mail append the zone's name.
        (r"\(([^()]*)\)$", r" \1"),
        (r"(?<![a-z])(?:UTC?|GMT|Z) ?(?=[+-]\d)", ""),  # dateutil reads UTC+1 with the POSIX sign, as -01:00.
    ]
]


class IncompleteTimeError(UsageError):
    """The text does not contain a complete date."""


def parse_time(value: str | datetime | date, zone: ZoneInfo, orders: Collection[str] = DATE_ORDERS) -> float:
    """Return Unix seconds. A time with no offset is interpreted in `zone`, and a date as the start of its day.

    `orders` are the field orders allowed for a numeric date such as 03/04/2026.
    """
    if isinstance(value, str):
        text = " ".join(value.replace("\u2212", "-").split())
        if zone_match := _ZONE_NAME.fullmatch(text):
            with contextlib.suppress(ZoneInfoNotFoundError, OSError, ValueError):
                zone, text = ZoneInfo(zone_match[2]), zone_match[1]
        timestamp = _parse_text(value, text, zone, orders)
    elif isinstance(value, datetime):
        timestamp = value
    elif isinstance(value, date):
        timestamp = datetime(value.year, value.month, value.day)
    else:
        raise UsageError(f"A time must be str, datetime or date, got {type(value).__name__}.")
    if timestamp.year not in _VALID_YEARS:
        raise UsageError(f"The time {str(value)!r} is out of range.")
    if (offset := timestamp.utcoffset()) is not None:
        if isinstance(value, str) and abs(offset) > MAX_UTC_OFFSET:
            raise UsageError(f"The time {value!r} has a UTC offset beyond 14 hours; {_HINT}.")
        return timestamp.timestamp()
    first, second = (timestamp.replace(tzinfo=zone, fold=fold).timestamp() for fold in (0, 1))
    # A date with no time of day is valid even if a DST transition falls at midnight.
    if first == second or not (isinstance(value, datetime) or ":" in str(value) or timestamp.hour or timestamp.minute):
        return first
    if first < second:
        raise UsageError(
            f"The time {str(value)!r} occurs twice in {zone}, as the clocks go back; "
            f"write {format_time(first, zone)} or {format_time(second, zone)}."
        )
    raise UsageError(f"The time {str(value)!r} does not exist in {zone}, as the clocks go forward; add its offset.")


def format_time(seconds: float, zone: ZoneInfo) -> str:
    """Format as ISO 8601 with an offset, and with milliseconds if they are non-zero."""
    return to_json_value(to_datetime(seconds, zone))


def find_possible_date_orders(text: str) -> frozenset[str]:
    """Return the field orders in which the numeric date in `text` is valid, or all orders if there is none."""
    match = _NUMERIC_DATE.search(text)
    return frozenset(_parse_numeric_date(match) or DATE_ORDERS) if match else DATE_ORDERS


def _parse_numeric_date(match: re.Match[str]) -> dict[str, date]:
    dates = {}
    for order in DATE_ORDERS:
        parts = dict(zip(order, match.group(1, 3, 4), strict=True))
        with contextlib.suppress(ValueError):
            if len(parts["Y"]) > 1 and len(parts["D"]) <= 2:
                dates[order] = date(_expand_year(parts["Y"]), int(parts["M"]), int(parts["D"]))
    return dates


def _expand_year(digits: str) -> int:
    """Expand a two-digit year to the latest year that is no later than next year."""
    latest = date.today().year + 1
    return int(digits) if len(digits) > 2 else latest - (latest - int(digits)) % 100


def _parse_text(value: str, text: str, zone: ZoneInfo, orders: Collection[str]) -> datetime:
    if number := _NUMBER.fullmatch(text):
        return _parse_number(value, *number.groups())
    if slot := _SLOT.fullmatch(text):
        with contextlib.suppress(IncompleteTimeError):
            if start := _parse_slot_start(value, slot, zone, orders):
                return start
    if end_of_day := _END_OF_DAY.fullmatch(text):
        with contextlib.suppress(OverflowError):
            return _parse_text(value, f"{end_of_day[1]}00:00{end_of_day[2]}", zone, orders) + timedelta(days=1)
    if _ISO.fullmatch(text):
        with contextlib.suppress(ValueError):
            return datetime.fromisoformat(text)
    # Dotted dates are day-first in every locale.
    variants = {_DOTTED_DATE.sub(lambda match: f"{match[1]}{_expand_year(match[4]):04}-{match[3]}-{match[2]}", text)}
    if match := _NUMERIC_DATE.search(text):
        dates = (day for order, day in _parse_numeric_date(match).items() if order in orders)
        variants = {f"{text[: match.start()]}{day}{text[match.end() :]}" for day in dates}
    parsed = {timestamp for variant in variants for timestamp in _list_interpretations(variant, zone)}
    candidates = sorted(parsed, key=datetime.isoformat)
    if not candidates:
        raise IncompleteTimeError(f"{value!r} is not a whole date or time; {_HINT}.")
    if len(candidates) > 1:
        raise UsageError(f"The time {value!r} could be {candidates[0].date()} or {candidates[-1].date()}; {_HINT}.")
    return candidates[0]


def _parse_number(value: str, at_sign: str, digits: str, fraction: str | None) -> datetime:
    """Parse digits as a compact date if valid, or else as Unix seconds (9-10 digits) or milliseconds (12-13)."""
    if not at_sign and len(digits) in _DATE_FORMAT_BY_LENGTH and digits[:2] in ("18", "19", "20") and not fraction:
        is_valid_unix_time = len(digits) == 10 and digits.startswith("18")
        if not is_valid_unix_time and (timestamp := _parse_digits(digits, _DATE_FORMAT_BY_LENGTH[len(digits)])):
            return timestamp
    if not at_sign and len(digits) == 5:
        raise UsageError(f"The time {value!r} is a bare number, as a spreadsheet counts days; format it as a date.")
    seconds = float(f"{digits}.{fraction or 0}")
    if not at_sign:
        seconds /= 1000 if len(digits) in (12, 13) else 1
        is_short_date = len(digits) == 12 and any(_parse_digits(digits, f"{day}%H%M%S") for day in ("%y%m%d", "%d%m%y"))
        if not 1e8 <= abs(seconds) < MAX_BARE_UNIX_TIME or is_short_date:
            raise IncompleteTimeError(f"The time {value!r} is a bare number; {_HINT}, or Unix seconds after an @.")
    try:
        return datetime.fromtimestamp(0, UTC) + timedelta(seconds=seconds)
    except OverflowError:
        raise UsageError(f"The time {value!r} is out of range.") from None


def _parse_digits(digits: str, date_format: str) -> datetime | None:
    with contextlib.suppress(ValueError):
        timestamp = datetime.strptime(digits, date_format)
        return timestamp if timestamp.strftime(date_format) == digits else None
    return None


def _parse_slot_start(value: str, slot: re.Match[str], zone: ZoneInfo, orders: Collection[str]) -> datetime | None:
    """Return the start of a schedule slot such as 20:00-21:00, or None if the second part is a UTC offset."""
    dated_start, start_time, dash, end_time, zone_name = slot.groups()
    if end_time[-1].isalpha() and not start_time[-1].isalpha():
        raise UsageError(f"The time slot {value!r} has no AM or PM on its start; {_HINT}.")
    start = _parse_text(value, dated_start + zone_name, zone, orders)
    offset = (
        timedelta(hours=int(end_time[:2]), minutes=int(end_time[3:])) if re.fullmatch(r"\d\d:\d\d", end_time) else None
    )
    # Negative UTC offsets are at most 12 hours, in multiples of 30 minutes.
    if dash != "-" or zone_name or offset is None or offset > timedelta(hours=12) or end_time[3:] not in ("00", "30"):
        return start
    duration = (offset - timedelta(hours=start.hour, minutes=start.minute)) % timedelta(days=1)
    is_machine_written = start_time.count(":") == 2 or f"T{start_time}" in dated_start
    is_local_offset = start.replace(tzinfo=zone).utcoffset() == -offset
    if is_machine_written or is_local_offset or not timedelta() < duration <= MAX_SLOT_DURATION:
        return None
    raise UsageError(f"The time {value!r} could end in an offset or be a slot; {_HINT}.")


def _list_interpretations(text: str, zone: ZoneInfo) -> set[datetime]:
    """Return every datetime that `text` can denote, over the orders of day, month and year."""
    from dateutil import parser

    class PastYearParserInfo(parser.parserinfo):
        def convertyear(self, year: int, century_specified: bool = False) -> int:
            return year if century_specified or year >= 100 else _expand_year(f"{year:02}")

    def parse_with_order(default: datetime, day_first: bool = False, year_first: bool = False) -> datetime:
        def resolve_zone(name: str | None, offset: int | None) -> tzinfo | None:
            if offset is not None:
                return timezone(timedelta(seconds=offset))
            return None if name is None else _resolve_abbreviation(name, parser.parse(text, ignoretz=True), zone)

        return parser.parse(text, PastYearParserInfo(day_first, year_first), default=default, tzinfos=resolve_zone)

    for pattern, replacement in _NORMALISATIONS:
        text = pattern.sub(replacement, text)
    text = _ABBREVIATION_WITH_OFFSET.sub(_resolve_abbreviation_offset, text)
    default = datetime(2000, 1, 1)
    try:
        month_first = parse_with_order(default)
        if month_first != parse_with_order(datetime(2004, 3, 3)):  # The date is incomplete.
            return set()
        if year_first := re.search(r"(?<![\d:+-])\d{4}(?:[/-](\d\d?)[/-]|\d{4})|^\d{4}\D(\d*)", text):
            # A leading year is always followed by the month.
            return {month_first} if int(year_first[1] or year_first[2] or 0) <= 12 else set()
        if re.search(r"\d[ -]?[^\W\d]{3,}\.?[ -]?\d", text):  # The number before a month's name is the day.
            return {parse_with_order(default, day_first=True)}
        if re.search(r"[^\W\d]{3,}\.? \d\d?\w*,? '?\d", text):
            return {month_first}
        return {month_first, parse_with_order(default, day_first=True), parse_with_order(default, year_first=True)}
    except ValueError, ArithmeticError:
        return set()


def _resolve_abbreviation_offset(match: re.Match[str]) -> str:
    """Rewrite `CET+1` as `+01:00`. POSIX uses the opposite sign, so the offset must be one that the name has."""
    from dateutil.parser import parserinfo

    name, sign, hours, minutes = match.groups("00")
    if ":" not in match.string[: match.start()] or parserinfo().month(name) or name in ("AM", "PM"):
        return match[0]
    offset = timedelta(hours=int(sign + hours), minutes=int(sign + minutes))
    if (name, offset) not in _load_abbreviation_offsets():
        raise UsageError(f"In the time {match.string!r}, {name} is not a zone with that UTC offset; {_HINT}.")
    return f"{sign}{int(hours):02}:{minutes}"


@functools.cache
def _load_abbreviation_offsets() -> set[tuple[str | None, timedelta | None]]:
    """Return each (abbreviation, UTC offset) that the time zone database has in January or July of this year."""
    zones, year = map(ZoneInfo, available_timezones()), date.today().year
    moments = (datetime(year, month, 15, tzinfo=zone) for zone in zones for month in (1, 7))
    return {(timestamp.tzname(), timestamp.utcoffset()) for timestamp in moments}


def _resolve_abbreviation(name: str, timestamp: datetime, zone: ZoneInfo) -> tzinfo:
    """Resolve an abbreviation in `zone` only, because names such as CST are ambiguous between zones."""
    for fold in (0, 1):
        local = timestamp.replace(tzinfo=zone, fold=fold)
        if local.tzname() == name:
            return timezone(local.utcoffset() or timedelta())
    raise UsageError(f"{name} is not the abbreviation of {zone} on {timestamp.date()}; {_HINT}.")

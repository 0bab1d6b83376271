"""Times as people write them, to epoch milliseconds."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from zoneinfo import ZoneInfo

from adflow.formats.rejects import RejectError, quote

EARLIEST_MS = 946_684_800_000  # 2000-01-01
MAX_AHEAD_MS = 3_600_000
# An epoch number is in seconds, unless it is at least one of these.
MILLISECONDS_FROM = 10**11
MICROSECONDS_FROM = 10**14
NANOSECONDS_FROM = 10**17
# The timestamp that Kafka gives a record that has none.
NO_TIMESTAMP = -1

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MILLISECOND = timedelta(milliseconds=1)

_MAX_CHARACTERS = 100
_USE_A_PATTERN = "give its pattern with --time-format or ADFLOW_TIME_FORMAT"
_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {
    spelling: number
    for number, name in enumerate(_MONTHS.split(), 1)
    for spelling in (name, name[:3], name[:4])
}

_EPOCH_NUMBER = re.compile(r"(\d{1,19})(?:[.,](\d{1,2}|\d{4,20})|\.(\d{3}))?", re.ASCII)
_BASIC_ISO = re.compile(r"20\d{6}(T.+)?|\d{4}-?W\d\d.*|\d{4}-\d\d-\d\dT\d\d", re.ASCII)
# Such as 20111230000005. Read as epoch numbers, these would all lie before 1977 or after 2600.
_DIGITS_ONLY = re.compile(r"(20\d\d)(\d\d)(\d\d)(\d\d)(\d\d)(?:(\d\d)(\d{3})?)?", re.ASCII)
_ROUNDED = re.compile(r"\d([.,]\d+)?[eE]\+?\d+", re.ASCII)
_GROUPED = re.compile(r"\d{1,3}([,. \xa0\u202f]\d{3}){3,}", re.ASCII)
_DAY_NUMBER = re.compile(r"[345]\d{4}([.,]\d+)?", re.ASCII)
# Abbreviations of zones with one usual meaning, by their hours from UTC.
_ZONE_NAMES = {
    -10: "HST", -9: "AKST", -8: "PST AKDT", -7: "MST PDT", -6: "MDT", -5: "EST CDT", -4: "EDT", -3.5: "NST",
    -3: "ADT BRT ART", -2.5: "NDT", 0: "Z UT UTC GMT WET", 1: "CET WEST WAT", 2: "CEST EET CAT SAST",
    3: "EEST MSK EAT IDT TRT", 5: "PKT", 7: "WIB ICT", 8: "HKT SGT MYT PHT AWST WITA", 9: "JST KST WIT",
    9.5: "ACST", 10: "AEST", 10.5: "ACDT", 11: "AEDT", 12: "NZST", 13: "NZDT",
}  # fmt: skip
ZONE_HOURS = {name: hours for hours, names in _ZONE_NAMES.items() for name in names.split()}
# CST is the time of Chicago, China and Cuba; IST that of India, Ireland and Israel.
AMBIGUOUS_ZONES = ("CST", "IST", "BST", "AST", "GST", "SST", "AMT")

_TIME_OF_DAY = r"""
    (?P<chinese_half>[上下]午)?\ ?
    (?P<hour>\d\d?)[:时](?P<minute>\d\d?)分?
    (?:(?::|(?<=分))(?P<second>\d\d?)(?:[.,](?P<fraction>\d{1,9}))?秒?)?
    (?:[\ \xa0\u202f]?(?P<half>[AP]M))?
    (?:\ ?(?P<abbreviation>Z|UTC|GMT|(?-i:[A-Z]{2,5})))?
    # After an offset, Go and JavaScript name the zone too.
    (?:\ ?(?P<sign>[+-])(?P<zone_hour>\d\d?)(?::?(?P<zone_minute>\d\d))?
        (?:\ (?-i:[A-Z]{3,5})|\ [+-]\d{2,4}|\ \([^()]+\))?)?
    (?:(?:\ |\ ?\[)(?P<region>[A-Z]+/[-+\w/]+|(?<=\[)[-+:\w]+)\]?)?
    # Go's monotonic clock.
    (?:\ m=[+-][\d.]+)?"""
_CLOCK = rf"(?:(?:T|,?\ +(?:@\ |at\ )?|:|(?<=日)){_TIME_OF_DAY})?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\ )?"
_MONTH_AND_DAY = _WEEKDAY + r"(?P<name>[a-z]{3,9})\.?\ +(?P<day>\d\d?)(?:st|nd|rd|th)?"
_SPELLINGS = [
    re.compile(spelling, re.VERBOSE | re.IGNORECASE | re.ASCII)
    for spelling in (
        r"(?P<year>\d{4})[-/.年](?P<month>\d\d?)[-/.月](?P<day>\d\d?)日?" + _CLOCK,
        r"(?P<day>\d\d?)\.(?P<month>\d\d?)\.(?P<year>\d{4})" + _CLOCK,
        r"(?P<first>\d\d?)[-/](?P<other>\d\d?)[-/](?P<year>\d{4})" + _CLOCK,
        _WEEKDAY + r"(?P<day>\d\d?)[-/\ ](?P<name>[a-z]{3,9})\.?[-/\ ](?P<year>\d{4})" + _CLOCK,
        _MONTH_AND_DAY + r",?\ (?P<year>\d{4})" + _CLOCK,
        # Java's Date and the `date` command put the year last.
        _MONTH_AND_DAY + r"\ " + _TIME_OF_DAY + r"\ (?P<year>\d{4})",
    )
]
_SAYS_UTC = re.compile(r"\dZ$|\b(UTC|GMT)\b(?![+-])")

# Given a date's text and its first two numbers, gives its month and its day. Raises RejectError.
OrderRule = Callable[[str, int, int], tuple[int, int]]


def only_order(text: str, first: int, second: int) -> tuple[int, int]:
    """The month and the day of a date such as 15/08/2020, which must have only one reading."""
    low, high = sorted((first, second))
    if low < high <= 12:
        raise RejectError(
            "ambiguous",
            f"{quote(text)} could have the day or the month first; {_USE_A_PATTERN}, "
            "such as '%d/%m/%Y %H:%M:%S' or '%m/%d/%Y %H:%M:%S'",
        )
    return low, high


def parse_time(
    text: str,
    zone: tzinfo,
    pattern: str | None = None,
    order: OrderRule = only_order,
    *,
    is_local: bool = False,
) -> int:
    """Epoch milliseconds of an epoch number or a calendar time, which is in `zone` unless it names its own.

    `pattern` is for strptime, and is tried first. Raises ValueError, in words for a person. The result may
    lie outside the years that `datetime` can hold: see `check_range`. `is_local` says that an epoch number
    counts the wall clock of `zone`, as Debezium's numbers do.
    """
    text = text.strip()
    if len(text) <= _MAX_CHARACTERS:
        if pattern and (time_ms := match_pattern(text, zone, pattern)) is not None:
            return time_ms
        try:
            if (time_ms := _parse_usual(text, zone, order, is_local)) is not None:
                return time_ms
        except RejectError:
            raise
        except (ValueError, KeyError, OverflowError):
            raise RejectError("bad_time", f"{quote(text)} is not on the calendar") from None
    raise RejectError("bad_time", f"{quote(text)} is not a time; if it is one, {_USE_A_PATTERN}")


def check_range(time_ms: int, now_ms: int, text: str = "") -> int:
    """Give back a time that a record may have, or raise RejectError, which quotes its `text`."""
    if time_ms < EARLIEST_MS:
        if _DAY_NUMBER.fullmatch(text):
            raise RejectError(
                "ambiguous", f"{quote(text)} may be a spreadsheet's day number; format the column as a date"
            )
        raise RejectError("too_old", f"{_describe(time_ms, text)} is before 2000")
    if time_ms > now_ms + MAX_AHEAD_MS:
        raise RejectError("too_far_ahead", f"{_describe(time_ms, text)} is over an hour ahead of the clock")
    return time_ms


def epoch_to_ms(number: int) -> int:
    """Milliseconds of an epoch number, whose size says whether it counts seconds or a part of one."""
    if number < MICROSECONDS_FROM:
        return number if number >= MILLISECONDS_FROM else number * 1000
    return number // (1000 if number < NANOSECONDS_FROM else 1_000_000)


def default_time(timestamp_ms: int, now_ms: int) -> int:
    """The time of a record that may omit its own, and does. Raises RejectError."""
    return now_ms if timestamp_ms == NO_TIMESTAMP else check_range(timestamp_ms, now_ms)


def match_pattern(text: str, zone: tzinfo, pattern: str) -> int | None:
    """The time, if the text fits the strptime pattern."""
    with suppress(ValueError, OverflowError):
        moment = datetime.strptime(text, pattern)
        # strptime lets any part have one digit, so it also takes many an epoch number, as the year 1597.
        if moment.year >= 1900 or not text.isdecimal() or len(text) == pattern_width(pattern):
            # strptime drops the zone that %Z or a plain Z has matched.
            return moment_to_ms(moment, UTC if _SAYS_UTC.search(text) else zone)
    return None


def match_number(digits: str, zone: tzinfo, pattern: str) -> int | None:
    """Like `match_pattern`, for a JSON integer, which has lost any leading zero."""
    width = pattern_width(pattern)
    if len(digits) == width - 1 and not pattern.startswith("%Y"):
        digits = "0" + digits
    # `adflow feed` sends epoch milliseconds, which a wider pattern must not take by reading single digits.
    is_epoch_ms = len(digits) == len(str(10**12)) and digits < "19" and len(digits) != width
    return match_pattern(digits, zone, pattern) if width and not is_epoch_ms else None


@lru_cache
def pattern_width(pattern: str) -> int:
    """How many digits a pattern of bare digits has, or 0 for any other pattern."""
    sample = EPOCH.strftime(pattern)
    return len(sample) if sample.isdecimal() else 0


def _describe(time_ms: int, text: str) -> str:
    try:
        moment = f"{EPOCH + time_ms * MILLISECOND:%Y-%m-%d %H:%M:%S} UTC"
    except OverflowError:
        moment = f"{time_ms} ms"
    return f"{quote(text)}, read as {moment}," if text else moment


def moment_to_ms(moment: datetime, zone: tzinfo) -> int:
    return ((moment if moment.tzinfo else moment.replace(tzinfo=zone)) - EPOCH) // MILLISECOND


def _parse_usual(text: str, zone: tzinfo, order: OrderRule, is_local: bool) -> int | None:
    if _BASIC_ISO.fullmatch(text):
        return moment_to_ms(datetime.fromisoformat(text), zone)
    if match := _DIGITS_ONLY.fullmatch(text):
        year, month, day, hour, minute, second, millisecond = map(int, match.groups("0"))
        with suppress(ValueError):
            return moment_to_ms(datetime(year, month, day, hour, minute, second), zone) + millisecond
    if match := _EPOCH_NUMBER.fullmatch(text):
        whole = int(match[1])
        time_ms = epoch_to_ms(whole)
        if whole < MILLISECONDS_FROM:
            time_ms += int((match[2] or match[3] or "").ljust(3, "0")[:3])
        if is_local:
            return moment_to_ms((EPOCH + time_ms * MILLISECOND).replace(tzinfo=None), zone)
        return time_ms
    for spelling in _SPELLINGS:
        if match := spelling.fullmatch(text):
            moment = _moment(match, order)
            return moment_to_ms(moment, _named_zone(match, moment, zone))
    if _ROUNDED.fullmatch(text):
        raise RejectError(
            "ambiguous", f"{quote(text)} was rounded by a spreadsheet; export the column as text"
        )
    if _GROUPED.fullmatch(text):
        raise RejectError("bad_time", f"{quote(text)} has thousands separators; export the column as text")
    return None


def _moment(match: re.Match[str], order: OrderRule) -> datetime:
    part = match.groupdict()
    hour = int(part["hour"] or 0)
    if half := part["half"] or part["chinese_half"]:
        if hour > 12:
            raise ValueError(hour)
        hour = hour % 12 + (12 if half.upper() in ("PM", "下午") else 0)
    minute, second = int(part["minute"] or 0), int(part["second"] or 0)
    microsecond = int((part["fraction"] or "").ljust(6, "0")[:6])
    midnight = datetime(int(part["year"]), *_month_and_day(match, order))
    if (hour, minute, second, microsecond) == (24, 0, 0, 0):
        return midnight + timedelta(days=1)
    return midnight.replace(hour=hour, minute=minute, second=second, microsecond=microsecond)


def _named_zone(match: re.Match[str], moment: datetime, zone: tzinfo) -> tzinfo:
    """The zone that a time names, or else `zone`. Raises RejectError if the name has no one meaning."""
    if match["sign"]:
        offset = timedelta(hours=int(match["zone_hour"]), minutes=int(match["zone_minute"] or 0))
        return timezone(-offset if match["sign"] == "-" else offset)
    if name := (match["abbreviation"] or "").upper():
        for local in (moment.replace(tzinfo=zone), moment.replace(tzinfo=zone, fold=1)):
            if local.tzname() == name:
                return timezone(local.utcoffset() or timedelta())
        if name in ZONE_HOURS:
            return timezone(timedelta(hours=ZONE_HOURS[name]))
        raise RejectError(
            "ambiguous",
            f"{name} in {quote(match[0])} is not the name of one zone; write the offset, or name the zone "
            "with --input-timezone or ADFLOW_INPUT_TIMEZONE",
        )
    try:
        return ZoneInfo(match["region"]) if match["region"] else zone
    except (KeyError, ValueError, OSError):
        raise RejectError("bad_time", f"{quote(match['region'])} is not a time zone") from None


def _month_and_day(match: re.Match[str], order: OrderRule) -> tuple[int, int]:
    if "month" in match.re.groupindex:
        return int(match["month"]), int(match["day"])
    if "name" in match.re.groupindex:
        return _MONTH_NUMBERS[match["name"].lower()], int(match["day"])
    return order(match[0], int(match["first"]), int(match["other"]))

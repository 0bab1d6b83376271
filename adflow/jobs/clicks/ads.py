"""The ads file: each ad's advertiser, campaign, name and price on each day.

It is read in two steps. `read_ads_text` turns any file into the text that a version keeps, and `parse_ads`
checks that text and makes `Ads` of it. One wrong line refuses the whole file.
"""

import csv
import io
import logging
import re
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, time
from functools import cache, lru_cache, partial
from hashlib import sha256
from heapq import merge
from itertools import groupby, pairwise
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from adflow.errors import UserError
from adflow.formats.cells import Cells, as_text, has_bad_bytes
from adflow.formats.files.lines import check_encoding, open_text, wrong_encoding
from adflow.formats.files.opening import MIB, Part, name_of, open_parts
from adflow.formats.files.sections import Section, read_sections
from adflow.formats.files.tables import tables_of
from adflow.formats.files.warnings import formatted
from adflow.formats.further import (
    currency_of,
    decimal_mark,
    is_doubtful,
    may_be_one_currency,
    parse_amount,
    unit_of,
)
from adflow.formats.mapping import fold
from adflow.formats.objects import parse_json
from adflow.formats.records import Layout
from adflow.formats.rejects import RejectError, quote
from adflow.formats.schema import Field, Schema
from adflow.formats.times import (
    EARLIEST_MS,
    EPOCH,
    MILLISECOND,
    match_pattern,
    only_order,
    parse_time,
    pattern_width,
)
from adflow.settings import Settings

log = logging.getLogger(__name__)

# docs/reference/files.md states these limits too.
MAX_ROWS = 500_000
MAX_CHARACTERS = 64 * MIB

_RECENT_ADS = 20_000

COLUMNS = ("ad", "name", "campaign", "advertiser", "cpc", "from", "to")

_ALIASES = {
    "name": "ad_name",
    "campaign": "campaign_id campaign_name",
    "advertiser": "advertiser_id advertiser_name",
    "cpc": "price cost_per_click price_per_click cpc_micros price_micros cpc_cents price_cents",
    "from": "from_day from_date date_from valid_from effective_from start start_date start_day first_day",
    "to": "to_day to_date date_to valid_to effective_to end end_date end_day last_day until valid_until",
    "currency": "currency_code ccy",
}
# Prices and days are first read as text, since the whole file decides what 1.200 and 01/03/2026 mean.
_FIELDS = [Field(name, "text", required=False, aliases=(*each.split(),)) for name, each in _ALIASES.items()]
# Names hold blanks, so a blank is no separator.
_SCHEMA = Schema("ads", (Field("ad", aliases=("ad_id", "advid")), *_FIELDS), separators="\t,;")
_FIELD_NAMED = {field.name: field for field in _SCHEMA.fields}
_ADVICE = "the columns are ad, and any of name, campaign, advertiser, cpc, currency, from and to"

_CURRENCY_CODE = re.compile("[A-Z]{3}")
# What a column that is not read may say about the prices.
_CURRENCY = re.compile(r"USD|EUR|GBP|JPY|CNY|RMB|CHF|CAD|AUD|INR|BRL|KRW|HKD|SGD|MXN|SEK|PLN|[$€£¥]")
_UNIT_NAME = re.compile(r"(?!adunit).*(unit|per|basis|model|type|method|pricing|billing|quantity)s?")
_OTHER_UNIT = re.compile(r"[ev]?cpm|cp[ailvd]|(per|pro)?(1000|1k|thousand|mille).*|cents|micros")
# These are asked about the same few names on every line.
_fold, _unit_of = lru_cache(256)(fold), lru_cache(256)(unit_of)
# An id may be #7, so a comment needs its blank.
_COMMENT = re.compile(r"#+( |$)|```")
_SLASHED_DATE = re.compile(r"(\d\d?)[-/](\d\d?)[-/]\d{4}")


class Terms(NamedTuple):
    """A row of the file. It is stored with each day's clicks."""

    advertiser: str | None
    campaign: str | None
    name: str | None
    cpc: str | None


# The terms of an ad that the file lacks.
NO_TERMS = Terms(None, None, None, None)


class Ads:
    """An ads file that has been read and checked."""

    def __init__(self, rows: str = "", text: str = "", warnings: Sequence[str] = ()) -> None:
        """`rows` is a stored format: each ad in order on a line, with a tab and its periods as JSON."""
        self.text = text
        self.warnings = warnings
        self.digest = sha256(rows.encode()).hexdigest()
        # One text that is searched takes a tenth of the memory that objects for each ad would.
        self._rows = rows
        self._starts = array("Q", (line.start() for line in re.finditer("[^\n]+", rows)))
        self._recent: dict[str, list[Any]] = {}

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[str]:
        return self.after("")

    def after(self, ad: str) -> Iterator[str]:
        """The ads beyond this one, in order as text."""
        return map(self._ad_at, self._starts[bisect_right(self._starts, ad, key=self._ad_at) :])

    def pack(self) -> str:
        return self._rows

    def terms_of(self, ad: str, day: str) -> list[str | None] | None:
        """The ad's `Terms` on that day, as the list that is stored. None if none of its rows has begun.

        When a row has ended, an earlier one that names a later last day holds again. If there is none, the ad
        keeps its names and has no price.
        """
        started = [period for period in self._periods(ad) if period[0] <= day]
        if not started:
            return None
        _, last_day, terms = started[-1]
        if not last_day or day <= last_day:
            return terms
        running = [terms for _, last_day, terms in started if last_day >= day]
        return running[-1] if running else list(Terms(*terms)._replace(cpc=None))

    def rows_of(self, ad: str) -> list[dict[str, str | None]]:
        """The ad's rows of the file, by `COLUMNS`."""
        return [
            {"ad": ad, **Terms(*terms)._asdict(), "from": first_day or None, "to": last_day or None}
            for first_day, last_day, terms in self._periods(ad)
        ]

    def named(self, texts: Sequence[str]) -> list[str]:
        """The ads with these ids, in order. Any other text stands for the ads of that name, in any case."""
        found = {text for text in texts if self._periods(text)}
        if names := {text.casefold() for text in texts if text not in found}:
            spelled = [orjson.dumps(name).decode() for name in names]
            for ad, periods in self._lines():
                # Looking at the text first spares nearly every line its parse.
                if any(map(periods.casefold().__contains__, spelled)):
                    found.update(ad for row in self.rows_of(ad) if (row["name"] or "").casefold() in names)
        return sorted(found)

    def advertisers(self) -> set[str]:
        rows = (row for _, periods in self._lines() for row in orjson.loads(periods))
        return {advertiser for _, _, (advertiser, *_) in rows if advertiser}

    def changes_since(self, old: "Ads") -> dict[str, int]:
        """How many ads have been `added`, `changed` and `removed`."""
        both = same = 0
        lines = merge(self._lines(), old._lines())
        for (ad, periods), (next_ad, next_periods) in pairwise(lines):
            both += ad == next_ad
            same += ad == next_ad and periods == next_periods
        return {"added": len(self) - both, "changed": both - same, "removed": len(old) - both}

    def _lines(self) -> Iterator[tuple[str, ...]]:
        return (line.groups() for line in re.finditer("([^\t\n]+)\t([^\n]+)", self._rows))

    def _ad_at(self, start: int) -> str:
        return self._rows[start : self._rows.index("\t", start)]

    def _periods(self, ad: str) -> list[tuple[str, str, list[str | None]]]:
        if (periods := self._recent.get(ad)) is None:
            if len(self._recent) >= _RECENT_ADS:
                self._recent.clear()
            periods = self._recent[ad] = self._find(ad)
        return periods

    def _find(self, ad: str) -> list[Any]:
        at = bisect_left(self._starts, ad, key=self._ad_at)
        if at == len(self) or self._ad_at(start := self._starts[at]) != ad:
            return []
        return list(orjson.loads(self._rows[start + len(ad) : self._rows.index("\n", start)]))


NO_ADS = Ads()


class _Line(NamedTuple):
    """A row as it is written. An empty cell is None."""

    table: str
    number: int
    ad: str
    name: str | None
    campaign: str | None
    advertiser: str | None
    cpc: str | None
    first_day: str | None
    last_day: str | None
    # The unit that the name of the price's column gives, and the decimal mark that the format implies.
    unit: str
    mark: str | None

    def error(self, problem: object) -> UserError:
        return UserError(f"{self.table}, line {self.number}: {problem}")


class _Period(NamedTuple):
    # "" for a row that has no first day, or no last day.
    first_day: str
    last_day: str
    terms: Terms


def read_ads(path: str | Path, *, encoding: str = "utf-8", time_format: str | None = None) -> Ads:
    """Raises UserError, and logs the warnings."""
    text = read_ads_text(path, encoding=encoding, time_format=time_format)
    ads = parse_ads(text, name_of(path), time_format)
    for warning in ads.warnings:
        log.warning("%s", warning)
    return ads


def read_ads_text(path: str | Path, *, encoding: str = "utf-8", time_format: str | None = None) -> str:
    """A text file as it is. Anything else, such as a workbook or a folder, becomes CSV. Raises UserError."""
    check_encoding(encoding)
    name, texts, reader = name_of(path), list[tuple[str, str]](), _Reader(keeps_unread=True)
    for part in open_parts(path):
        if part.kind == "text" and not part.fields:
            with open_text(part, encoding) as (_, file):
                file.reconfigure(newline="")
                texts.append((part.name, file.read(MAX_CHARACTERS + 1)))
            _check_size(name, sum(len(text) for _, text in texts))
            if has_bad_bytes(texts[-1][1]):
                raise wrong_encoding(part.name, encoding)
        else:
            reader.read(part, encoding)
    if len(texts) == 1 and not reader.lines:
        return texts[0][1]
    for part_name, text in texts:
        reader.read(_as_part(part_name, text), "utf-8")
    return _as_csv(reader, _periods_of(name, reader.lines, time_format))


def parse_ads(text: str, name: str = "the ads", time_format: str | None = None) -> Ads:
    """One bad line raises UserError. `time_format` reads the dates that the file itself leaves in doubt."""
    _check_size(name, len(text))
    reader = _Reader(keeps_unread=False)
    reader.read(_as_part(name, text), "utf-8")
    lines, doubts = reader.lines, list(reader.doubts())
    lines.sort(key=attrgetter("ad"))
    rows, uneven = io.StringIO(), None
    for ad, of_ad in groupby(
        zip(lines, _periods_of(name, lines, time_format), strict=True), lambda pair: pair[0].ad
    ):
        periods = _in_order(of_ad)
        rows.write(f"{ad}\t{orjson.dumps(periods, default=list).decode()}\n")
        if len({period.terms.advertiser is None for period in periods}) > 1:
            uneven = uneven or ad
    if uneven:
        doubts.append(f"a row of the ad {quote(uneven)} has no advertiser; no row inherits one")
    lines.clear()
    return Ads(rows.getvalue(), text, [f"{name}: {doubt}" for doubt in doubts])


def _in_order(of_ad: Iterable[tuple[_Line, _Period]]) -> list[_Period]:
    by_first_day: dict[str, _Period] = {}
    for line, period in of_ad:
        if by_first_day.setdefault(period.first_day, period) != period:
            start = f"from {period.first_day}" if period.first_day else "with no `from`"
            raise line.error(
                f"the ad {quote(line.ad)} already has another row {start}; keep one, or give each its "
                "first day"
            )
    return [by_first_day[day] for day in sorted(by_first_day)]


def _check_size(name: str, characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise UserError(f"{name} is over {MAX_CHARACTERS // MIB} MiB; drop the columns that are not read")


def _as_part(name: str, text: str) -> Part:
    stream: Any = io.BytesIO(text.encode())
    # A part's format is told from its first buffer alone, so that buffer is large.
    return Part(name, "text", io.BufferedReader(stream, MIB // 4), {})


def _as_csv(reader: "_Reader", periods: Iterable[_Period]) -> str:
    """Prices and days are written so that they can be read in only one way."""
    file = io.StringIO()
    writer, others = csv.writer(file), ["currency", *reader.unread_columns]
    writer.writerow([*COLUMNS, *others])
    for line, unread, (first_day, last_day, terms) in zip(reader.lines, reader.unread, periods, strict=True):
        cpc = f"{terms.cpc}0" if terms.cpc and is_doubtful(terms.cpc) else terms.cpc
        read = [line.ad, line.name, line.campaign, line.advertiser, cpc, first_day, last_day]
        writer.writerow([*read, *map(unread.get, others)])
    return file.getvalue()


def _periods_of(name: str, lines: list[_Line], time_format: str | None) -> Iterator[_Period]:
    """One for each line. Prices and days recur, so each is read once."""
    if not lines:
        raise UserError(f"{name} lists no ad")
    mark = decimal_mark({line.cpc for line in lines if line.cpc})
    price_of, day_of = cache(partial(_price, mark)), cache(_DayReader(lines, time_format).read)
    for line in lines:
        try:
            terms = Terms(line.advertiser, line.campaign, line.name, price_of(line.cpc, line.unit, line.mark))
            period = _Period(day_of(line.first_day, "from"), day_of(line.last_day, "to"), terms)
        except ValueError as error:
            raise line.error(error) from None
        if period.last_day and period.last_day < period.first_day:
            raise line.error(f"to, {period.last_day}, is before from, {period.first_day}")
        yield period


def _price(file_mark: str | None, text: str | None, unit: str, mark: str | None) -> str | None:
    """Raises ValueError."""
    try:
        return text and parse_amount(text, "." if mark == "." else file_mark or mark, unit)
    except RejectError as error:
        doubt = f"{quote(text or '')} could have decimals or thousands; write it as 1200 or as 1.20"
        raise ValueError(f"cpc: {doubt if is_doubtful(text or '') else error}") from None


class _DayReader:
    """Reads 01/03/2026 in the order that the file's other dates prove, or else in the time format's."""

    def __init__(self, lines: list[_Line], time_format: str | None) -> None:
        self._orders: set[str] = set()
        for text in {text for line in lines for text in (line.first_day, line.last_day) if text}:
            match = _SLASHED_DATE.match(text)
            if match and max(int(match[1]), int(match[2])) > 12:
                self._orders.add("%d" if int(match[1]) > 12 else "%m")
        self._patterns = []
        if time_format and not self._orders:
            # The format of the clicks' times usually has a time of day, which these dates lack.
            self._patterns = [time_format, re.sub("[T, ]*%[HI].*", "", time_format)]

    def read(self, text: str | None, field: str) -> str:
        """Raises ValueError."""
        if text is None:
            return ""
        try:
            # By %Y%m%d%H, strptime would take 20261110 for the hour 0 of 1 November.
            patterns = [pattern for pattern in self._patterns if pattern_width(pattern) in (0, len(text))]
            matches = filter(None, (match_pattern(text, UTC, pattern) for pattern in patterns))
            time_ms = next(matches, None) or parse_time(text, UTC, order=self._month_and_day)
            moment = EPOCH + time_ms * MILLISECOND
        except (RejectError, OverflowError, re.error) as error:
            raise ValueError(f"{field}: {error}") from None
        if time_ms < EARLIEST_MS:
            raise ValueError(f"{field}: {quote(text)} is no date from 2000 on; write one such as 2020-08-15")
        if moment.time() != time.min and not (field == "to" and moment.time() >= time(23, 59)):
            raise ValueError(f"{field}: a price holds for whole days; write a day such as 2020-08-15")
        return moment.date().isoformat()

    def _month_and_day(self, text: str, first: int, second: int) -> tuple[int, int]:
        if len(self._orders) > 1:
            raise RejectError("ambiguous", "some dates have the day first and some the month; use 2020-08-15")
        if not self._orders:
            return only_order(text, first, second)
        return (second, first) if "%d" in self._orders else (first, second)


class _Reader:
    """Collects the rows of a file's parts."""

    def __init__(self, *, keeps_unread: bool) -> None:
        self.lines: list[_Line] = []
        self.unread_columns: dict[str, None] = {}
        # With `keeps_unread`: the other cells of each line, by column.
        self.unread: list[dict[str, Any]] = []
        self._keeps_unread = keeps_unread
        self._settings = Settings.model_construct(nulls=())
        self._cells = Cells(_SCHEMA, self._settings)
        # Most cells recur, and then take neither time nor memory again.
        self._read_text = lru_cache(1 << 16)(self._read_cell)
        self._currencies: set[str] = set()

    def read(self, part: Part, encoding: str) -> None:
        new_layout = partial(Layout, _SCHEMA, self._settings)
        columns_of: dict[tuple[str, ...], dict[str, str]] = {}
        for table in tables_of(part, new_layout(), encoding):
            for section, block in read_sections(table, new_layout, encoding, 0):
                if len(self.lines) + len(block.records) > MAX_ROWS:
                    raise UserError(f"{table.name} has over {MAX_ROWS:,} rows; drop those of final days")
                for number, record in zip(block.numbers, block.records, strict=True):
                    if isinstance(record, str) and has_bad_bytes(record):
                        raise wrong_encoding(table.name, encoding)
                    if isinstance(record, str) and _COMMENT.match(record):
                        continue
                    try:
                        row = table.fields | _named_cells(section, record)
                        if (names := tuple(row)) not in columns_of:
                            columns_of[names] = self._find_columns(section, names)
                        self.lines.append(
                            _Line(table.name, number, *self._take(section, row, columns_of[names]))
                        )
                    except ValueError as error:
                        raise UserError(f"{table.name}, line {number}: {error}") from None

    def doubts(self) -> Iterator[str]:
        if names := list(self.unread_columns):
            yield f"not read: {', '.join(map(quote, names[:50]))}; {_ADVICE}"
        yield from formatted(Field("ad"), list(dict.fromkeys(line.ad for line in self.lines[:200])))

    def _find_columns(self, section: Section, names: Sequence[str]) -> dict[str, str]:
        """The name of each field's column."""
        found = zip(_FIELD_NAMED, section.layout.parser.mapping.find(names), strict=True)
        columns = {field: names[at] for field, at in found if at is not None}
        self.unread_columns |= dict.fromkeys(name for name in names if name and name not in columns.values())
        return columns

    def _take(self, section: Section, row: dict[str, Any], columns: dict[str, str]) -> list[Any]:
        """The fields of a `_Line` from `ad` on. It takes their cells out of `row`. Raises ValueError."""
        price_column = columns.get("cpc", "")
        mark = None if isinstance(row.get(price_column, ""), str) else "."
        if section.header and section.header.separator == ";":
            mark = "either"
        cells = {}
        for field, name in columns.items():
            cell = row.pop(name)
            cells[field] = (self._read_text if type(cell) is str else self._read_cell)(field, cell)
        if not cells.get("ad"):
            raise ValueError(f"it has no column ad; {_ADVICE}")
        if "currency" in cells:
            row["currency"] = cells["currency"]
        texts = {name: as_text(cell) for name, cell in row.items() if not isinstance(cell, dict | list)}
        _require_price_of_a_click(cpc := cells.get("cpc"), texts)
        if cpc:
            self._require_one_currency(cpc, texts)
        if self._keeps_unread:
            self.unread.append(row)
        return [*map(cells.get, COLUMNS), _unit_of(price_column), mark]

    def _require_one_currency(self, cpc: str, others: dict[str, str]) -> None:
        for column, currency in _currencies_in(cpc, others).items():
            for earlier in self._currencies:
                if not may_be_one_currency(earlier, currency):
                    raise ValueError(
                        f"{column}: the currency is {quote(currency)} here and {quote(earlier)} before; a "
                        "bill adds its amounts up, so convert the prices to one currency"
                    )
            self._currencies.add(currency)

    def _read_cell(self, field: str, cell: Any) -> str | None:
        try:
            return (
                as_text(cell) if field == "cpc" else self._cells.read(_FIELD_NAMED[field], cell, 0)
            ) or None
        except RejectError as error:
            raise ValueError(f"{field}: {error}") from None


def _named_cells(section: Section, record: Any) -> dict[str, Any]:
    """Raises ValueError."""
    if not section.is_delimited(record):
        return dict(parse_json(record) if isinstance(record, str) else record)
    if not section.header:
        raise ValueError(f"no header comes before it; {_ADVICE}")
    names, cells = section.header.names, section.cells(record)
    if "".join(cells[len(names) :]).strip():
        raise ValueError("it has more cells than the header; quote a value that holds the separator")
    row: dict[str, str] = {}
    for name, cell in zip(names, cells, strict=False):
        if row.setdefault(name, cell) != cell and name:
            raise ValueError(f"two columns are named {quote(name)}, and differ; keep one")
    return row


def _require_price_of_a_click(cpc: str | None, others: dict[str, str]) -> None:
    """Raises ValueError if a line's other cells give a price per thousand, or say that `cpc` is one."""
    for name, text in others.items():
        is_instead = not cpc and _unit_of(name) == "per_thousand"
        is_unit = _UNIT_NAME.fullmatch(_fold(name)) and _OTHER_UNIT.fullmatch(fold(text))
        if text and (is_instead or is_unit):
            raise ValueError(
                f"{quote(name)} is {quote(text)}, which is a price per thousand or in another unit; adflow "
                "bills clicks, so give the price of one click as cpc"
            )


def _currencies_in(cpc: str, others: dict[str, str]) -> dict[str, str]:
    """The currencies that a line names, by column. Beside a code such as BRL, a sign such as R$ is moot."""
    named = {"cpc": sign} if (sign := currency_of(cpc)) else {}
    for name, text in others.items():
        if text and (_CURRENCY.fullmatch(text) or "currency" in _fold(name)):
            named[name] = currency_of(f"{text.upper()}1") or text.upper()
    return {name: each for name, each in named.items() if _CURRENCY_CODE.fullmatch(each)} or named

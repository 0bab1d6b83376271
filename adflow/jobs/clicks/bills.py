"""What clicks come to: the ads file, each ad's terms on each day, and the amounts that follow from those.

A click's price is its own cost, or else its ad's price that day, or else unknown. Money is counted in whole
millionths, so every sum is exact.
"""

import dataclasses
import logging
import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, date, time, timedelta
from functools import partial
from hashlib import sha256
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from adflow.engine.batch import Batch
from adflow.engine.days.day_state import open_days
from adflow.engine.state.shard import Shard, View
from adflow.engine.state.table import split_key
from adflow.errors import UserError
from adflow.formats.cells import Cells, as_text, has_bad_bytes
from adflow.formats.files import name_of
from adflow.formats.files.lines import wrong_encoding
from adflow.formats.files.sections import Section, read_sections
from adflow.formats.files.tables import read_tables
from adflow.formats.files.warnings import formatted
from adflow.formats.further import currency_of, decimal_mark, is_doubtful, parse_amount, unit_of
from adflow.formats.mapping import fold
from adflow.formats.objects import parse_json
from adflow.formats.records import Layout
from adflow.formats.rejects import RejectError, quote
from adflow.formats.schema import Field, Schema
from adflow.formats.times import EARLIEST_MS, EPOCH, MILLISECOND, match_pattern, only_order, parse_time
from adflow.jobs.clicks.click import MICROS, to_micros
from adflow.jobs.clicks.tables import AD_DAYS, AD_MONTHS, JUDGED_BY
from adflow.settings import Settings

log = logging.getLogger(__name__)

MAX_ROWS = 500_000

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
_ADVICE = "the columns are ad, and any of name, campaign, advertiser, cpc, currency, from and to"

# What a column that is not read may say about the prices.
_CURRENCY = re.compile(r"USD|EUR|GBP|JPY|CNY|RMB|CHF|CAD|AUD|INR|BRL|KRW|HKD|SGD|MXN|SEK|PLN|[$€£¥]")
_UNIT_NAME = re.compile(r"(?!adunit).*(unit|per|basis|model|type|method|pricing|billing|quantity)s?")
_OTHER_UNIT = re.compile(r"[ev]?cpm|cp[ailvd]|(per|pro)?(1000|1k|thousand|mille).*|cents|micros")
_SLASHED_DATE = re.compile(r"(\d\d?)[-/](\d\d?)[-/]\d{4}")

_read_when_saved_at: dict[Path, int | None] = {}

# By reason: [clicks, those that have a cost, their cost in millionths as text].
Reasons = dict[str, list[Any]]
# The parts of a row of `ad_days`. A row of `ad_months` has one such pair for each of the month's terms.
REASONS, TERMS = range(2)

_KEY = "ads"


class Terms(NamedTuple):
    """A row of the file. It is stored with each day's clicks."""

    advertiser: str | None
    campaign: str | None
    name: str | None
    cpc: str | None


# Those of an ad that the file lacks.
NO_TERMS = Terms(None, None, None, None)


class Ads:
    def __init__(self, rows: Mapping[tuple[str, str], Terms]) -> None:
        """`rows` are by ad and first day, which is "" for a row that holds from the start."""
        self._by_ad: dict[str, list[tuple[str, Terms]]] = {}
        for (ad, day), terms in sorted(rows.items()):
            self._by_ad.setdefault(ad, []).append((day, terms))
        self.digest = sha256(orjson.dumps(self._by_ad, default=list)).hexdigest()

    def terms_of(self, ad: str, day: str) -> list[str | None] | None:
        """As they are stored. None if the file has no row for the ad on that day."""
        rows = self._by_ad.get(ad, ())
        index = bisect_right(rows, day, key=lambda row: row[0])
        return list(rows[index - 1][1]) if index else None


NO_ADS = Ads({})


class _Line(NamedTuple):
    where: str
    # By field. An empty cell is left out.
    cells: dict[str, str]
    # The unit that the name of the price's column gives, and the decimal mark that the format implies.
    unit: str
    mark: str | None


class _Period(NamedTuple):
    # "" for a row that has no first day, or no last day.
    first_day: str
    last_day: str
    terms: Terms


def read_ads(path: str | Path, *, encoding: str = "utf-8", time_format: str | None = None) -> Ads:
    """One bad line raises UserError. `time_format` reads the dates that the file itself leaves in doubt."""
    _read_when_saved_at[Path(path)] = _saved_at(Path(path))
    lines = _read_lines(path, encoding)
    mark = decimal_mark(line.cells["cpc"] for line in lines if "cpc" in line.cells)
    day_of = _DayReader(lines, time_format)
    by_ad: dict[str, dict[str, _Period]] = {}
    for line in lines:
        ad, cell = line.cells["ad"], line.cells.get
        terms = Terms(cell("advertiser"), cell("campaign"), cell("name"), _price(line, mark))
        period = _Period(day_of(line, "from"), day_of(line, "to"), terms)
        if period.last_day and period.last_day < period.first_day:
            raise UserError(f"{line.where}: to, {period.last_day}, is before from, {period.first_day}")
        if by_ad.setdefault(ad, {}).setdefault(period.first_day, period) != period:
            start = f"from {period.first_day}" if period.first_day else "with no `from`"
            raise UserError(
                f"{line.where}: the ad {quote(ad)} already has another row {start}; keep one, or give each "
                "its first day"
            )
    for doubt in formatted(Field("ad"), list(by_ad)[:200]):
        log.warning("%s: %s", name_of(path), doubt)
    for ad, periods in by_ad.items():
        if len({period.terms.advertiser is None for period in periods.values()}) > 1:
            doubt = f"a row of the ad {quote(ad)} has no advertiser; no row inherits one"
            log.warning("%s: %s", name_of(path), doubt)
            break
    return Ads({(ad, day): terms for ad, periods in by_ad.items() for day, terms in _changes(periods)})


def has_changed(path: Path) -> bool:
    """Whether the file has been saved again since this process read it."""
    return _saved_at(path) != _read_when_saved_at.get(path)


def _saved_at(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None


def _changes(periods: dict[str, _Period]) -> Iterator[tuple[str, Terms]]:
    """Each day on which an ad's terms may change, with the terms from then on.

    When a row ends, an earlier one that names a later last day holds again. If there is none, the ad keeps
    its names and has no price.
    """
    for period in periods.values():
        yield period.first_day, period.terms
        if period.last_day in ("", date.max.isoformat()):
            continue
        day = (date.fromisoformat(period.last_day) + timedelta(days=1)).isoformat()
        if day in periods:
            continue
        started = [periods[first] for first in sorted(periods) if first < day]
        if started[-1].last_day:
            running = [each.terms for each in started if each.last_day >= day]
            yield day, running[-1] if running else started[-1].terms._replace(cpc=None)


def _price(line: _Line, mark: str | None) -> str | None:
    if (text := line.cells.get("cpc")) is None:
        return None
    mark = "." if line.mark == "." else mark or line.mark
    try:
        return parse_amount(text, mark, line.unit)
    except RejectError as error:
        doubt = f"{quote(text)} could have decimals or thousands; write it as 1200 or as 1.20"
        raise UserError(f"{line.where}: cpc: {doubt if is_doubtful(text) else error}") from None


class _DayReader:
    """Reads 01/03/2026 in the order that the file's other dates prove, or else in the time format's."""

    def __init__(self, lines: list[_Line], time_format: str | None) -> None:
        self._orders: set[str] = set()
        for line in lines:
            for field in ("from", "to"):
                match = _SLASHED_DATE.match(line.cells.get(field, ""))
                if match and max(int(match[1]), int(match[2])) > 12:
                    self._orders.add("%d" if int(match[1]) > 12 else "%m")
        self._patterns = []
        if time_format and not self._orders:
            # The format of the clicks' times usually has a time of day, which these dates lack.
            self._patterns = [time_format, re.sub("[T, ]*%[HI].*", "", time_format)]

    def __call__(self, line: _Line, field: str) -> str:
        if (text := line.cells.get(field)) is None:
            return ""
        where = f"{line.where}: {field}"
        try:
            matches = filter(None, (match_pattern(text, UTC, pattern) for pattern in self._patterns))
            time_ms = next(matches, None) or parse_time(text, UTC, order=self._month_and_day)
            moment = EPOCH + time_ms * MILLISECOND
        except (RejectError, OverflowError) as error:
            raise UserError(f"{where}: {error}") from None
        if time_ms < EARLIEST_MS:
            raise UserError(f"{where}: {quote(text)} is no date from 2000 on; write one such as 2020-08-15")
        if moment.time() != time.min and not (field == "to" and moment.time() >= time(23, 59)):
            raise UserError(f"{where}: a price holds for whole days; write a day such as 2020-08-15")
        return moment.date().isoformat()

    def _month_and_day(self, text: str, first: int, second: int) -> tuple[int, int]:
        if len(self._orders) > 1:
            raise RejectError("ambiguous", "some dates have the day first and some the month; use 2020-08-15")
        if not self._orders:
            return only_order(text, first, second)
        return (second, first) if "%d" in self._orders else (first, second)


def _read_lines(path: str | Path, encoding: str) -> list[_Line]:
    settings = Settings.model_construct(nulls=())
    new_layout, reader = partial(Layout, _SCHEMA, settings), Cells(_SCHEMA, settings)
    lines: list[_Line] = []
    unread: dict[str, None] = {}
    currencies: dict[bool, str] = {}
    columns_of: dict[tuple[str, ...], list[tuple[Field, str]]] = {}
    for table in read_tables(path, new_layout(), encoding):
        for section, block in read_sections(table, new_layout, encoding, 0):
            for number, record in zip(block.numbers, block.records, strict=True):
                if isinstance(record, str) and has_bad_bytes(record):
                    raise wrong_encoding(table.name, encoding)
                where = f"{table.name}, line {number}"
                try:
                    row = table.fields | _named_cells(section, record)
                    if (names := tuple(row)) not in columns_of:
                        found = zip(_SCHEMA.fields, section.layout.parser.mapping.find(names), strict=True)
                        columns_of[names] = [(field, names[at]) for field, at in found if at is not None]
                    line = _take_line(where, row, columns_of[names], reader)
                    _check_money(line, row, currencies)
                except ValueError as error:
                    raise UserError(f"{where}: {error}") from None
                if section.header and section.header.separator == ";":
                    line = line._replace(mark="either")
                lines.append(line)
                unread |= dict.fromkeys(filter(None, row))
            if len(lines) > MAX_ROWS:
                raise UserError(f"{name_of(path)} has over {MAX_ROWS:,} rows; drop those of final days")
    if not lines:
        raise UserError(f"{name_of(path)} lists no ad")
    if unread:
        log.warning("%s: not read: %s; %s", name_of(path), ", ".join(map(quote, list(unread)[:50])), _ADVICE)
    return lines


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


def _take_line(where: str, row: dict[str, Any], columns: list[tuple[Field, str]], reader: Cells) -> _Line:
    """Takes the cells that are read out of `row`. Raises ValueError."""
    cells, unit, mark = {}, "", None
    for field, name in columns:
        cell = row.pop(name)
        if field.name == "cpc":
            unit, mark = unit_of(name), None if isinstance(cell, str) else "."
        try:
            if value := as_text(cell) if field.name == "cpc" else reader.read(field, cell, 0):
                cells[field.name] = value
        except RejectError as error:
            raise ValueError(f"{field.name}: {error}") from None
    if "ad" not in cells:
        raise ValueError(f"it has no column ad; {_ADVICE}")
    return _Line(where, cells, unit, mark)


def _check_money(line: _Line, unread: dict[str, Any], currencies: dict[bool, str]) -> None:
    """Raises ValueError unless the price is for one click, and in the currency of the lines before it."""
    signs = {"cpc": currency_of(line.cells.get("cpc", "")), "currency": line.cells.get("currency", "")}
    for name, cell in unread.items():
        if isinstance(cell, dict | list) or not (text := as_text(cell)):
            continue
        is_instead = unit_of(name) == "per_thousand" and "cpc" not in line.cells
        is_unit = _UNIT_NAME.fullmatch(fold(name)) and _OTHER_UNIT.fullmatch(fold(text))
        if is_instead or is_unit:
            raise ValueError(
                f"{quote(name)} is {quote(text)}, which is a price per thousand or in another unit; adflow "
                "bills clicks, so give the price of one click as cpc"
            )
        if _CURRENCY.fullmatch(text) or "currency" in fold(name):
            signs[name] = text
    for name, sign in signs.items():
        if not sign or "cpc" not in line.cells:
            continue
        # A sign such as $ stands for several currencies, so it is compared only with other signs.
        currency = currency_of(f"{sign.upper()}1") or sign.upper()
        if (first := currencies.setdefault(currency.isalpha(), currency)) != currency:
            raise ValueError(
                f"{name}: the currency is {quote(currency)} here and {quote(first)} before; a bill adds its "
                "amounts up, so convert the prices to one currency"
            )


def add_to_ads(shard: Shard, ads: Ads, day: str, added: Mapping[str, Reasons]) -> None:
    """Add to each ad's day and month, and put all of that day's clicks under the file's terms."""
    days = shard.rows(AD_DAYS).load([f"{day}\t{ad}" for ad in added])
    months = shard.rows(AD_MONTHS).load([f"{day[:7]}\t{ad}" for ad in added])
    for ad, reasons in added.items():
        terms = ads.terms_of(ad, day)
        row = days.setdefault(f"{day}\t{ad}", [{}, terms])
        month = months.setdefault(f"{day[:7]}\t{ad}", [])
        if row[TERMS] != terms:
            _add_to_month(month, row[TERMS], row[REASONS], -1)
            _add_to_month(month, terms, row[REASONS], 1)
            row[TERMS] = terms
        _add(row[REASONS], reasons, 1)
        _add_to_month(month, terms, reasons, 1)
    shard.rows(AD_DAYS).update(days)
    shard.rows(AD_MONTHS).update(months)


def follow_ads(batch: Batch, ads: Ads) -> None:
    """Price the open days again, a page in each batch, if they were priced by another file."""
    state = _state(batch)
    if state["digest"] != ads.digest:
        state = {"digest": ads.digest, "after": ""}
    elif state["after"] is None:
        return
    rows = (row for day in open_days(batch) for row in batch.rows(AD_DAYS).scan(day, after=state["after"]))
    page = list(islice(rows, batch.page_rows))
    changed: dict[str, dict[str, Reasons]] = {}
    for key, (_, terms) in page:
        day, ad = split_key(key)
        if terms != ads.terms_of(ad, day):
            changed.setdefault(day, {})[ad] = {}
    for day, of_day in changed.items():
        add_to_ads(batch.shard, ads, day, of_day)
    batch.rows(JUDGED_BY).put(_KEY, state | {"after": page[-1][0] if page else None})
    batch.wake_at(batch.now_ms)


def is_priced(view: View) -> bool:
    return _state(view)["after"] is None


def _state(view: View) -> dict[str, Any]:
    # With no row the terms are unknown, as after a change of the partition count, so they are checked.
    state: dict[str, Any] = view.rows(JUDGED_BY).get(_KEY, {"digest": None, "after": None})
    return state


def _add(total: Reasons, reasons: Reasons, sign: int) -> None:
    for reason, (clicks, priced, cost) in reasons.items():
        old_clicks, old_priced, old_cost = total.pop(reason, (0, 0, "0"))
        row = [old_clicks + sign * clicks, old_priced + sign * priced, str(int(old_cost) + sign * int(cost))]
        if row != [0, 0, "0"]:
            total[reason] = row


def _add_to_month(month: list[list[Any]], terms: Any, reasons: Reasons, sign: int) -> None:
    line = next((line for line in month if line[TERMS] == terms), None)
    if line is None:
        month.append(line := [{}, terms])
    _add(line[REASONS], reasons, sign)
    if not line[REASONS]:
        month.remove(line)


@dataclasses.dataclass(slots=True)
class Amounts:
    valid: int = 0
    # The price of the valid clicks, and how many of them have none.
    amount: int = 0
    unpriced: int = 0
    # By reason: [invalid clicks, their price].
    waived: dict[str, list[int]] = dataclasses.field(default_factory=dict)

    def add_clicks(self, reasons: dict[str, Sequence[Any]], cpc: str | None) -> None:
        """Add the first part of a row of `ad_days`."""
        price = to_micros(cpc) if cpc else 0
        for reason, (clicks, priced, cost) in reasons.items():
            micros = int(cost) + (clicks - priced) * price
            if reason:
                self._waive(reason, clicks, micros)
            else:
                self.valid += clicks
                self.amount += micros
                self.unpriced += 0 if cpc else clicks - priced

    def add_packed(self, packed: Sequence[Any]) -> None:
        valid, amount, unpriced, waived = packed
        self.valid += valid
        self.amount += int(amount)
        self.unpriced += unpriced
        for reason, clicks, micros in waived:
            self._waive(reason, clicks, int(micros))

    def pack(self) -> list[Any]:
        """For another worker. Money is text, since JSON's numbers cannot hold every sum."""
        waived = [(reason, clicks, str(micros)) for reason, (clicks, micros) in self.waived.items()]
        return [self.valid, str(self.amount), self.unpriced, waived]

    def describe(self) -> dict[str, Any]:
        invalid = sum(clicks for clicks, _ in self.waived.values())
        return {
            "gross": self.valid + invalid,
            "invalid": invalid,
            "valid": self.valid,
            "amount": as_money(self.amount),
            "waived": as_money(sum(micros for _, micros in self.waived.values())),
            "unpriced": self.unpriced,
        }

    def describe_reasons(self) -> list[dict[str, Any]]:
        """The most money first."""
        reasons = sorted(self.waived.items(), key=lambda item: (-item[1][1], -item[1][0], item[0]))
        return [{"reason": name, "invalid": n, "waived": as_money(micros)} for name, (n, micros) in reasons]

    def _waive(self, reason: str, clicks: int, micros: int) -> None:
        total = self.waived.setdefault(reason, [0, 0])
        total[0] += clicks
        total[1] += micros


def as_money(micros: int) -> str:
    """With two decimal places, or as many more as it takes."""
    whole, part = divmod(abs(micros), MICROS)
    return f"{'-' * (micros < 0)}{whole}.{f'{part:06}'.rstrip('0'):0<2}"

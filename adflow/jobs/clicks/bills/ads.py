"""The ads file: each ad's name, campaign, advertiser and price, from a day on."""

import logging
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import orjson

from adflow.errors import UserError
from adflow.formats.files import name_of, read_whole
from adflow.formats.rejects import quote
from adflow.formats.schema import Field, Schema

log = logging.getLogger(__name__)

MAX_ROWS = 500_000

_SCHEMA = Schema(
    "ads",
    (
        Field("ad", aliases=("ad_id", "advid")),
        Field("name", "text", required=False, aliases=("ad_name",), is_free_text=True),
        Field("campaign", "text", required=False, aliases=("campaign_id", "campaign_name")),
        Field("advertiser", "text", required=False, aliases=("advertiser_id", "advertiser_name")),
        Field("cpc", "amount", required=False, aliases=("price", "cost_per_click")),
        Field(
            "from",
            "time",
            required=False,
            aliases=("from_day", "valid_from", "start_date"),
            is_often_empty=True,
        ),
    ),
    # Names hold blanks.
    separators="\t,;",
)
# A price may be set ahead, so the file is read as if at this time. A row with no `from` is given it too.
_FAR_AHEAD = datetime(2200, 1, 1, tzinfo=UTC)
_read_when_saved_at: dict[Path, int | None] = {}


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


def read_ads(path: str | Path, *, encoding: str = "utf-8") -> Ads:
    """One bad line raises UserError."""
    _read_when_saved_at[Path(path)] = _saved_at(Path(path))
    rows: dict[tuple[str, str], Terms] = {}
    for where, ad, day, terms in _read_rows(path, encoding):
        if rows.setdefault((ad, day), terms) != terms:
            start = f"from {day}" if day else "with no `from`"
            raise UserError(
                f"{where}: the ad {quote(ad)} already has another row {start}; keep one, or give each its day"
            )
        if len(rows) > MAX_ROWS:
            raise UserError(f"{name_of(path)} has over {MAX_ROWS:,} rows; drop those of final days")
    if not rows:
        raise UserError(f"{name_of(path)} lists no ad")
    named = {ad for (ad, _), terms in rows.items() if terms.advertiser}
    for ad in [ad for (ad, _), terms in rows.items() if ad in named and not terms.advertiser][:1]:
        log.warning("%s: a row of the ad %s has no advertiser; no row inherits one", name_of(path), quote(ad))
    return Ads(rows)


def has_changed(path: Path) -> bool:
    """Whether the file has been saved again since this process read it."""
    return _saved_at(path) != _read_when_saved_at.get(path)


def _saved_at(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None


def _read_rows(path: str | Path, encoding: str) -> Iterator[tuple[str, str, str, Terms]]:
    now_ms = int(_FAR_AHEAD.timestamp()) * 1000
    advice = "the columns are ad, and any of name, campaign, advertiser, cpc and from"
    for where, row in read_whole(path, _SCHEMA, advice, encoding=encoding, now_ms=now_ms, needs_header=True):
        ad, name, campaign, advertiser, cpc, from_ms = row
        start = datetime.fromtimestamp(from_ms / 1000, UTC)
        if start.time() != datetime.min.time():
            raise UserError(f"{where}: from: a price holds for whole days; write a day such as 2020-08-15")
        day = "" if start == _FAR_AHEAD else start.date().isoformat()
        yield where, ad, day, Terms(advertiser, campaign, name, cpc)

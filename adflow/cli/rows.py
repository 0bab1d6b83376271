"""Answers as flat rows for a table, shared by the live commands and the reports."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

from adflow.cli.render import Row
from adflow.engine.ranking import id_order

_BARS = "·▁▂▃▄▅▆▇█"


def ledger_rows(ledger: Row) -> list[Row]:
    names = ("read", "valid", "invalid", "rejected", "skipped", "duplicate", "removed", "in_flight")
    return [{name: ledger[name] for name in names}]


def top_rows(top: Iterable[Row]) -> Iterator[Row]:
    for ranking in top:
        where = {name: value for name, value in ranking.items() if name not in ("ads", "final")}
        final = {"final": ranking["final"]} if "final" in ranking else {}
        for position, entry in enumerate(ranking["ads"], 1):
            yield {**where, "position": position, **entry, **final}


def trend_rows(trend: Row) -> list[Row]:
    """The busiest ad first."""
    ads = sorted(trend["ads"].items(), key=lambda item: (-sum(item[1]), id_order(item[0])))
    return [
        {"ad": ad, "clicks": sum(counts), "peak": max(counts), "per_minute": sparkline(counts)}
        for ad, counts in ads
    ]


def keyword_rows(days: Iterable[Row]) -> Iterator[Row]:
    for day in days:
        for position, entry in enumerate(day["keywords"], 1):
            final = {"final": day["final"]} if "final" in day else {}
            yield {"day": day["day"], "total": day["total"], "position": position, **entry, **final}


def sparkline(counts: Sequence[int]) -> str:
    """Scaled to its own peak. Only a zero is a dot."""
    peak = max(1, *counts)
    return "".join(_BARS[-(-max(count, 0) * (len(_BARS) - 1) // peak)] for count in counts)


def local_time(time_ms: int | None, timezone: str) -> str | None:
    if time_ms is None:
        return None
    return datetime.fromtimestamp(time_ms // 1000, ZoneInfo(timezone)).strftime("%Y-%m-%d %H:%M:%S")


def with_times(rows: Iterable[Row], timezone: str) -> Iterator[dict[str, Any]]:
    """Beside each `NAME_ms`, a `NAME` that a person can read."""
    for row in rows:
        times = {k.removesuffix("_ms"): local_time(v, timezone) for k, v in row.items() if k.endswith("_ms")}
        yield {**row, **times}


def with_amounts(rows: Iterable[Row]) -> Iterator[Row]:
    """JSON has money as text, and a table or a spreadsheet should have it as a number."""
    names = ("amount", "waived", "adjusted", "net", "cost", "price", "billed")
    for row in rows:
        yield {**row, **{name: Decimal(row[name]) for name in names if row.get(name)}}

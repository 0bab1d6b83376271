"""What a file of clicks must give, worked out by DuckDB. It imports nothing of adflow.

Unlike the recount of the tests it knows no commands, zones or closed days, and so copes with 20 million.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb

from benchmarks.workloads import FIELDS, FURTHER_FIELDS
from tests.recount.clicks import rank

MINUTE_MS = 60_000

# When each of the workloads' rules marks a click.
_MARKS = {
    "crawlers": "agent LIKE '%Googlebot%'",
    "repeat": "coalesce(time - lag(time) OVER (PARTITION BY day, user, ad ORDER BY {order}) <= 10000, false)",
    "burst": "(user, minute) IN (SELECT user, minute FROM clicks GROUP BY ALL HAVING count(*) > 20)",
    "crowded_ip": """(ip, minute // 60) IN
        (SELECT ip, minute // 60 FROM clicks GROUP BY ALL HAVING count(DISTINCT user) > 50)""",
    # It is in shadow.
    "busy_publisher": "false",
}


@dataclass(frozen=True)
class Recount:
    """Days are ISO text, in UTC. A minute is whole minutes since the epoch."""

    pairs: int
    # user -> the day they are banned from
    bans: dict[str, str]
    # (day, province, city, ad) -> (gross, valid)
    counts: dict[tuple[str, str, str, str], tuple[int, int]]
    # (ad, minute) -> valid, where there are any
    minutes: dict[tuple[str, int], int]
    last_minute: int
    # banned user -> all their clicks
    bot_clicks: dict[str, int]
    # The keys of `counts` that have marked clicks and none by a banned user.
    marked: list[tuple[str, str, str, str]]

    def ledger(self) -> dict[str, int]:
        gross, valid = map(sum, zip(*self.counts.values(), strict=True))
        return {
            "read": gross,
            "valid": valid,
            "invalid": gross - valid,
            "rejected": 0,
            "skipped": 0,
            "duplicate": 0,
            "in_flight": 0,
        }

    def top(self) -> dict[tuple[str, str], list[tuple[str, int]]]:
        """(day, province) -> its three best (ad, valid clicks)."""
        return {place: best for place, ads in by_province(self.counts).items() if (best := rank(ads, 3))}

    def hour(self, last_minute: int) -> dict[str, list[int]]:
        """ad -> its 60 counts up to `last_minute`."""
        ads: defaultdict[str, list[int]] = defaultdict(lambda: [0] * 60)
        for (ad, minute), clicks in self.minutes.items():
            if last_minute - 60 < minute <= last_minute:
                ads[ad][minute - last_minute - 1] = clicks
        return dict(ads)


def recount(lines: Callable[[], Iterable[str]], threshold: int, rules: tuple[str, ...] = ()) -> Recount:
    with TemporaryDirectory() as folder:
        file = Path(folder, "clicks.txt")
        file.write_text("\n".join(lines()), encoding="utf-8")
        return recount_files([file], threshold, rules)


def recount_files(
    files: list[Path], threshold: int, rules: tuple[str, ...] = (), *, further: bool = False
) -> Recount:
    """The files hold lines of the five fields, and of the further ones too if `further`."""
    columns = dict.fromkeys(FIELDS + FURTHER_FIELDS * further, "TEXT") | {"time": "BIGINT"}
    order = "time, id" if further else "time"
    marks = " OR ".join(_MARKS[name].format(order=order) for name in rules) or "false"
    with duckdb.connect() as database:
        database.read_csv(list(map(str, files)), header=False, sep=",", columns=columns).create_view("lines")
        database.execute(f"""
            SET enable_progress_bar = false;
            CREATE VIEW clicks AS SELECT *, time // 60000 AS minute, time // 86400000 AS day FROM lines;
            CREATE TABLE pairs AS SELECT day, user, count(*) AS clicks FROM clicks GROUP BY day, user, ad;
            CREATE TABLE bans AS SELECT user, min(day) AS since FROM pairs WHERE clicks > {threshold}
                GROUP BY user;
            CREATE TABLE judged AS SELECT day, minute, province, city, ad, user, since IS NOT NULL AS bot,
                    NOT (marked OR coalesce(day >= since, false)) AS valid
                FROM (SELECT *, {marks} AS marked FROM clicks) LEFT JOIN bans USING (user)""")
        return _collect(database)


def _collect(database: duckdb.DuckDBPyConnection) -> Recount:
    cells, minutes, bans, bots, [(pairs,)], [(last_minute,)] = (
        database.execute(query).fetchall()
        for query in (
            "SELECT day, province, city, ad, count(*), count_if(valid), max(bot) FROM judged GROUP BY ALL",
            "SELECT ad, minute, count(*) FROM judged WHERE valid GROUP BY ALL",
            "SELECT user, since FROM bans",
            "SELECT user, count(*) FROM judged WHERE bot GROUP BY ALL",
            "SELECT count(*) FROM pairs",
            "SELECT max(minute) FROM judged",
        )
    )
    counts, marked = {}, []
    for day, province, city, ad, gross, valid, has_bot in cells:
        counts[key := (day_name(day), province, city, ad)] = gross, valid
        if valid < gross and not has_bot:
            marked.append(key)
    since = {user: day_name(day) for user, day in bans}
    by_minute = {(ad, minute): clicks for ad, minute, clicks in minutes}
    return Recount(pairs, since, counts, by_minute, last_minute, dict(bots), marked)


def by_province(
    counts: dict[tuple[str, str, str, str], tuple[int, int]],
) -> dict[tuple[str, str], Counter[str]]:
    """(day, province) -> the valid clicks of each ad."""
    places: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for (day, province, _, ad), (_, valid) in counts.items():
        places[day, province][ad] += valid
    return places


@cache
def day_name(days_since_epoch: int) -> str:
    return datetime.fromtimestamp(days_since_epoch * 86_400, UTC).date().isoformat()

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
from typing import Any

import duckdb

from benchmarks.workloads import FIELDS, Rules

MINUTE_MS = 60_000
# What the search for users looks for. The bots' ids hold it.
SEARCHED = "900000"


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
    # rule -> (the clicks that it marks, those whose reason it is)
    rules: dict[str, tuple[int, int]]
    # The user who has the most valid clicks, and their number.
    busiest: tuple[str, int] | None
    # user whose id holds SEARCHED -> all their clicks
    found: dict[str, int]
    rejected: int = 0

    def ledger(self) -> dict[str, int]:
        gross, valid = map(sum, zip(*self.counts.values(), strict=True))
        return {
            "read": gross + self.rejected,
            "valid": valid,
            "invalid": gross - valid,
            "rejected": self.rejected,
            "skipped": 0,
            "duplicate": 0,
            "in_flight": 0,
        }

    def top(self) -> dict[tuple[str, str], list[tuple[str, int]]]:
        """(day, province) -> its three best (ad, valid clicks)."""
        places = {place: list((+ads).items()) for place, ads in by_province(self.counts).items()}
        return {place: sorted(ads, key=_ranking)[:3] for place, ads in places.items() if ads}

    def hour(self, last_minute: int) -> dict[str, list[int]]:
        """ad -> its 60 counts up to `last_minute`."""
        ads: defaultdict[str, list[int]] = defaultdict(lambda: [0] * 60)
        for (ad, minute), clicks in self.minutes.items():
            if last_minute - 60 < minute <= last_minute:
                ads[ad][minute - last_minute - 1] = clicks
        return dict(ads)


def _ranking(entry: tuple[str, int]) -> tuple[int, bool, int, str]:
    """The most clicks first. In a tie, ids that are numbers come first, by value."""
    ad, clicks = entry
    return -clicks, not ad.isdecimal(), int(ad) if ad.isdecimal() else 0, ad


def recount(lines: Callable[[], Iterable[str]], threshold: int, rules: Rules | None = None) -> Recount:
    """Of lines of the five fields."""
    columns = dict.fromkeys(FIELDS, "TEXT") | {"time": "BIGINT"}
    with TemporaryDirectory() as folder:
        file = Path(folder, "clicks.txt")
        file.write_text("\n".join(lines()), encoding="utf-8")
        read = f"read_csv('{file}', header = false, sep = ',', columns = {columns})"
        return recount_query(f"SELECT *, row_number() OVER () AS n FROM {read}", threshold, rules or {})


def recount_query(clicks: str, threshold: int, rules: Rules) -> Recount:
    """The query gives each click a number `n` of its own, and the fields that the rules name."""
    with duckdb.connect() as database:
        judge(database, clicks, threshold, rules)
        database.execute("""
            CREATE TABLE judged AS SELECT day, minute, province, city, ad, user, since IS NOT NULL AS bot,
                    rule IS NULL AND NOT coalesce(day >= since, false) AS valid
                FROM clicks LEFT JOIN reasons USING (n) LEFT JOIN bans USING (user)""")
        return _collect(database, list(rules))


def judge(database: duckdb.DuckDBPyConnection, clicks: str, threshold: int, rules: Rules) -> None:
    """Make the view `clicks`, and the tables `pairs`, `bans`, `marks` and `reasons`."""
    database.execute(f"""
        SET enable_progress_bar = false;
        SET preserve_insertion_order = false;
        CREATE VIEW clicks AS SELECT *, time // 60000 AS minute, time // 86400000 AS day FROM ({clicks});
        CREATE TABLE pairs AS SELECT day, user, count(*) AS clicks FROM clicks GROUP BY day, user, ad;
        CREATE TABLE bans AS SELECT user, min(day) AS since FROM pairs WHERE clicks > {threshold}
            GROUP BY user;
        CREATE TABLE marks (n BIGINT, rule INT, enforced BOOL)""")
    for number, rule in enumerate(rules.values()):
        enforced = rule.get("mode") != "shadow"
        database.execute(f"INSERT INTO marks SELECT n, {number}, {enforced} FROM ({_marked_by(rule)})")
    database.execute(
        "CREATE TABLE reasons AS SELECT n, min(rule) AS rule FROM marks WHERE enforced GROUP BY n"
    )


def _marked_by(rule: dict[str, Any]) -> str:
    """A query for the numbers of the clicks that the rule marks."""
    if rule["kind"] == "match":
        return "SELECT n FROM clicks WHERE agent LIKE '%Googlebot%'"
    by = ", ".join(rule["by"])
    if rule["kind"] == "repeat":
        within_ms = int(rule["within"].removesuffix("s")) * 1000
        # A click's id is its number as text.
        order = "time, user, ad, province, city, n::TEXT"
        return f"""SELECT n FROM clicks
            QUALIFY time - lag(time) OVER (PARTITION BY day, {by} ORDER BY {order}) <= {within_ms}"""
    size = f"count(DISTINCT {rule['distinct']})" if "distinct" in rule else "count(*)"
    return f"""WITH spans AS NOT MATERIALIZED (SELECT *, minute // {rule["per"][:-1]} AS span FROM clicks)
        SELECT n FROM spans SEMI JOIN
            (SELECT {by}, span FROM spans GROUP BY ALL HAVING {size} > {rule["over"]}) USING ({by}, span)"""


def _collect(database: duckdb.DuckDBPyConnection, rules: list[str]) -> Recount:
    def rows(query: str) -> list[Any]:
        return database.execute(query).fetchall()

    counts, marked = {}, []
    cells = "SELECT day, province, city, ad, count(*), count_if(valid), max(bot) FROM judged GROUP BY ALL"
    for day, province, city, ad, gross, valid, has_bot in rows(cells):
        counts[key := (day_name(day), province, city, ad)] = gross, valid
        if valid < gross and not has_bot:
            marked.append(key)
    minutes = rows("SELECT ad, minute, count(*) FROM judged WHERE valid GROUP BY ALL")
    marks = dict(rows("SELECT rule, count(*) FROM marks GROUP BY rule"))
    reasons = dict(rows("SELECT rule, count(*) FROM reasons GROUP BY rule"))
    busiest = rows("SELECT user, count(*) FROM judged WHERE valid GROUP BY user ORDER BY 2 DESC, 1 LIMIT 1")
    return Recount(
        pairs=rows("SELECT count(*) FROM pairs")[0][0],
        bans={user: day_name(day) for user, day in rows("SELECT user, since FROM bans")},
        counts=counts,
        minutes={(ad, minute): clicks for ad, minute, clicks in minutes},
        last_minute=rows("SELECT max(minute) FROM judged")[0][0],
        bot_clicks=dict(rows("SELECT user, count(*) FROM judged WHERE bot GROUP BY user")),
        marked=marked,
        rules={name: (marks.get(number, 0), reasons.get(number, 0)) for number, name in enumerate(rules)},
        busiest=busiest[0] if busiest else None,
        found=dict(rows(f"SELECT user, count(*) FROM judged WHERE user LIKE '%{SEARCHED}%' GROUP BY user")),
    )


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

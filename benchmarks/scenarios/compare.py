"""Compares adflow's clicks with a recount: in the API, in a report, in Redis and in MySQL."""

import json
from collections.abc import Iterator
from datetime import UTC
from typing import Any

from benchmarks.harness.engine import require_equal
from benchmarks.recount import MINUTE_MS, Recount
from tests.support import App, Worker


def compare_clicks(worker: Worker, expected: Recount) -> None:
    """Every number of the click job, as the API gives it."""
    compare_ledger(worker.get("/api/ledger")["ledger"], expected)
    compare_rules(worker.get("/api/rules"), expected)
    paths = {"blacklist": "/api/blacklist", "counts": "/api/counts", "top": "/api/top-ads"}
    lists = {key: [row for page in _pages(worker, path) for row in page[key]] for key, path in paths.items()}
    compare_lists(lists, expected)
    first_minute = min((minute for _, minute in expected.minutes), default=expected.last_minute)
    for minute in range(expected.last_minute, first_minute - 1, -60):
        pages = _pages(worker, "/api/trend", end=minute * MINUTE_MS)
        hour = {ad: counts for page in pages for ad, counts in page["trend"]["ads"].items()}
        require_equal("trend", hour, expected.hour(minute))


def compare_ledger(ledger: dict[str, int], expected: Recount) -> None:
    due = expected.ledger()
    require_equal("ledger", {name: ledger[name] for name in due}, due)


def compare_rules(answer: dict[str, Any], expected: Recount) -> None:
    """Each rule's figures, which are all that shows of a rule in shadow."""
    rules = {row["rule"]: (row["marked"], row["invalid"]) for row in answer.get("rules", ())}
    rules.pop("blacklist", None)
    require_equal("rules", rules, expected.rules)


def compare_lists(answer: dict[str, Any], expected: Recount) -> None:
    """The blacklist, counts and top ads, which the API and `adflow report` spell alike."""
    require_equal("blacklist", {row["user"]: row["day"] for row in answer["blacklist"]}, expected.bans)
    counts = {
        (r["day"], r["province"], r["city"], r["ad"]): (r["gross"], r["valid"]) for r in answer["counts"]
    }
    require_equal("counts", counts, expected.counts)
    compare_top(answer, expected)


def compare_top(answer: dict[str, Any], expected: Recount) -> None:
    top = {
        (row["day"], row["area"]): [(ad["ad"], ad["clicks"]) for ad in row["ads"]] for row in answer["top"]
    }
    require_equal("top ads", top, expected.top())


def compare_outputs(app: App, expected: Recount) -> None:
    """Redis, and MySQL if the app has it."""
    top = expected.top()
    in_redis = {
        (day, province): [next(iter(entry.items())) for entry in json.loads(ads)]
        for day in {day for day, _ in top}
        for province, ads in app.redis.hgetall(f"{app.redis_prefix}province:ads:count{day}").items()
    }
    require_equal("top ads in Redis", in_redis, top)
    require_equal("bans in Redis", app.redis.smembers(f"{app.redis_prefix}ads:blacklist"), set(expected.bans))
    if not app.mysql_url:
        return
    require_equal(
        "black_list", {user for (user,) in app.sql("SELECT userid FROM black_list")}, set(expected.bans)
    )

    in_mysql: dict[tuple[str, str], list[tuple[str, int]]] = {}
    rows = app.sql("SELECT `date`, province, ad_id, click_count FROM ad_province_top3 ORDER BY `position`")
    for day, province, ad, clicks in rows:
        in_mysql.setdefault((str(day), province), []).append((ad, clicks))
    require_equal("ad_province_top3", in_mysql, top)

    rows = app.sql("SELECT ad_id, utc_minute, click_count FROM ad_click_trend WHERE click_count")
    minutes = {(ad, int(at.replace(tzinfo=UTC).timestamp()) // 60): clicks for ad, at, clicks in rows}
    require_equal("ad_click_trend", minutes, expected.minutes)

    rows = app.sql("SELECT `date`, province, city, ad_id, click_count, invalid_count FROM ad_stat")
    counts = {(str(day), *where): (valid + invalid, valid) for day, *where, valid, invalid in rows}
    require_equal("ad_stat", counts, expected.counts)


def _pages(worker: Worker, path: str, **query: object) -> Iterator[dict[str, Any]]:
    while True:
        yield (page := worker.get(path, limit=10_000, **query))
        if not page["next"]:
            return
        query["cursor"] = page["next"]

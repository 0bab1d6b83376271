"""Sets what a live app's tables, Redis and MySQL hold beside what a `Recount` says. It imports no adflow.

Each function yields (name, actual, expected), all dicts, for `differences`.
"""

import json
import time
from datetime import UTC, datetime


def differences(comparisons):
    """A line for each comparison that fails."""
    lines = []
    for name, actual, expected in comparisons:
        if wrong := [key for key in actual | expected if actual.get(key) != expected.get(key)]:
            key = wrong[0]
            example = f"{key} is {actual.get(key)!r:.200}, not {expected.get(key)!r:.200}"
            lines.append(f"{name}: {len(wrong)} of {len(expected)} differ; {example}")
    return lines


def table(worker, name):
    """A stored table, from the parts of each key to its value."""
    return dict(stored_rows(worker, name))


def stored_rows(worker, name):
    """The same as pairs, in which a key comes once for each partition that has it."""
    rows = every_row(worker, f"/api/tables/{name}", "rows")
    return [(tuple(row["key"].values()), row["value"]) for row in rows]


def every_row(worker, path, key, **query):
    cursor = {}
    while cursor is not None:
        page = worker.get(path, limit=10_000, **query, **cursor)
        yield from page[key]
        cursor = page["next"] and {"cursor": page["next"]}


def in_tables(worker, recount, rejected=0):
    yield "ledger", worker.get("/api/ledger")["ledger"], recount.ledger(rejected)
    pairs = {key: row[0] for key, row in table(worker, "user_ads").items()}
    yield "table user_ads", pairs, _open_user_counts(recount)
    bans = {user: row["banned_from"] for (user,), row in table(worker, "users").items()}
    yield "table users", bans, recount.blacklist()
    # A row that `days clear` has emptied stays.
    rows = ((key, row) for key, row in stored_rows(worker, "counts") if any(row))
    counts = {key: (gross, gross - invalid) for key, (gross, invalid) in rows}
    yield "table counts", counts, recount.counts("day", "ad", "province", "city")
    minutes = {
        (int(hour) * 60 + minute, ad): clicks
        for (_, hour, ad), row in table(worker, "trend").items()
        for minute, clicks in enumerate(row)
        if clicks
    }
    yield "table trend", minutes, recount.minutes()
    top = table(worker, "top_ads")
    for by in ("area", "province"):
        ours = {(day, name): list(map(tuple, ads)) for (day, kind, name), ads in top.items() if kind == by}
        yield f"table top_ads by {by}", {key: ads for key, ads in ours.items() if ads}, recount.top(by)


def in_redis(app, recount):
    client, prefix = app.redis, app.redis_prefix
    for by in ("area", "province"):
        top = {
            (key[-10:], name): pairs(ads)
            for key in client.scan_iter(f"{prefix}{by}:ads:count*", count=1000)
            for name, ads in client.hgetall(key).items()
        }
        yield f"Redis {by}:ads:count", top, recount.top(by)
    bans = client.smembers(f"{prefix}ads:blacklist")
    yield "Redis ads:blacklist", dict.fromkeys(bans, True), dict.fromkeys(recount.blacklist(), True)
    hour = {ad: pairs(minutes) for ad, minutes in client.hgetall(f"{prefix}last:ads:hour:count").items()}
    last = int(time.time()) // 60
    labels = [f"{datetime.fromtimestamp(m * 60, recount.zone):%H:%M}" for m in range(last - 59, last + 1)]
    expected = {
        ad: [(label, clicks) for label, clicks in zip(labels, counts, strict=True) if clicks]
        for ad, counts in recount.trend(last * 60_000).items()
    }
    yield "Redis last:ads:hour:count", hour, expected


def in_mysql(app, recount):
    def select(name, key, values):
        size = key.count(",") + 1
        rows = app.sql(f"SELECT {key}, {values} FROM {name}")
        return f"MySQL {name}", {tuple(map(str, row[:size])): row[size:] for row in rows}

    yield *select("black_list", "userid", "1"), {(user,): (1,) for user in recount.blacklist()}
    yield (
        *select("ad_stat", "date, province, city, ad_id", "click_count + invalid_count, click_count"),
        recount.counts(),
    )
    days = {
        key: (gross, valid, gross - valid, key[0] in recount.final)
        for key, (gross, valid) in recount.counts("day").items()
    }
    yield *select("ad_day", "date", "gross, valid, invalid, final"), days
    top = {(*key, str(n)): ad for key, ads in recount.top("province").items() for n, ad in enumerate(ads, 1)}
    yield *select("ad_province_top3", "date, province, position", "ad_id, click_count"), top
    minutes = {
        (f"{datetime.fromtimestamp(minute * 60, UTC):%Y-%m-%d %H:%M:%S}", ad): (clicks,)
        for (minute, ad), clicks in recount.minutes().items()
    }
    yield *select("ad_click_trend", "utc_minute, ad_id", "click_count"), minutes
    if app.values.get("mysql_user_counts"):
        counts = {key: (clicks,) for key, clicks in _open_user_counts(recount).items()}
        yield *select("tmp_advclick_count", "date, userid, advid", "click_count"), counts


def pairs(text):
    """A Redis value such as [{"1":12},{"2":7}], as a list of tuples."""
    return [pair for entry in json.loads(text) for pair in entry.items()]


def _open_user_counts(recount):
    return {key: clicks for key, clicks in recount.user_counts().items() if key[0] not in recount.final}

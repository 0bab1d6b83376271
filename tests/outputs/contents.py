"""What the outputs hold, and what a recount says that they should."""

import json
import random
import time
from datetime import UTC, date, datetime

from tests.support import until_equal

DAY_MS = 86_400_000
ADS = ["1", "2", "007", "7", "Ad", "ad", "it's", "a\\b", "%s", "{rows}", "👍", "长" * 255]
PLACES = [("河北", "石家庄"), ("河北", "保定"), ("山西", "太原"), ("广东", "深圳"), ("'; --", "𠮷")]


def now_ms():
    return int(time.time() * 1000)


def clicks(seed, count, users=400):
    """Lines of the last half hour and of the two days before, with a few bots among the users."""
    rng, now = random.Random(seed), now_ms()
    for _ in range(count):
        time_ms = now - rng.randrange(3) * DAY_MS - rng.randrange(1_800_000)
        user, ad = f"u{rng.randrange(users)}", rng.choice(ADS)
        if rng.random() < 0.1:
            user, ad = f"bot{seed}-{rng.randrange(3)}", "7"
        yield ",".join([str(time_ms), *rng.choice(PLACES), user, ad])


def in_redis(app):
    """Every key of results, less the prefix."""
    read = {"hash": app.redis.hgetall, "set": app.redis.smembers, "string": app.redis.get}
    keys = {key: app.redis.type(key) for key in app.redis.scan_iter(f"{app.redis_prefix}*", count=5000)}
    found = {
        key.removeprefix(app.redis_prefix): read[kind](key) for key, kind in keys.items() if kind in read
    }
    found.pop("adflow:places", None)
    return found


def pairs_text(pairs):
    return json.dumps([{name: count} for name, count in pairs], separators=(",", ":"), ensure_ascii=False)


def due_in_redis(recount):
    keys, now = {}, now_ms()
    for by in ("area", "province"):
        for (day, place), ads in recount.top(by).items():
            keys.setdefault(f"{by}:ads:count{day}", {})[place] = pairs_text(ads)
    labels = [f"{datetime.fromtimestamp(now / 1000 - age * 60, recount.zone):%H:%M}" for age in range(60)]
    for ad, counts in recount.trend(now).items():
        minutes = [(label, count) for label, count in zip(reversed(labels), counts, strict=True) if count]
        keys.setdefault("last:ads:hour:count", {})[ad] = pairs_text(minutes)
    return keys | ({"ads:blacklist": set(recount.blacklist())} if recount.blacklist() else {})


_COLUMNS = {
    "black_list": "*",
    "tmp_advclick_count": "date, userid, advid, click_count",
    "ad_stat": "date, province, city, ad_id, click_count, invalid_count",
    "ad_day": "date, gross, valid, invalid, final",
    "ad_province_top3": "date, province, ad_id, click_count, position",
    "ad_click_trend": "date, hour, minute, ad_id, click_count, utc_minute",
}


def in_mysql(app):
    return {table: sorted(app.sql(f"SELECT {columns} FROM {table}")) for table, columns in _COLUMNS.items()}


def due_in_mysql(recount, user_counts):
    def trend_row(minute, ad, count):
        local = datetime.fromtimestamp(minute * 60, recount.zone)
        utc = local.astimezone(UTC).replace(tzinfo=None)
        return local.date().isoformat(), local.hour, local.minute, ad, count, utc

    users = recount.user_counts().items() if user_counts else ()
    dated = {
        "tmp_advclick_count": [(*key, count) for key, count in users if key[0] not in recount.final],
        "ad_stat": [(*key, valid, gross - valid) for key, (gross, valid) in recount.counts().items()],
        "ad_day": [
            (day, gross, valid, gross - valid, day in recount.final)
            for (day,), (gross, valid) in recount.counts("day").items()
        ],
        "ad_province_top3": [
            (*key, *ad, position)
            for key, ads in recount.top("province").items()
            for position, ad in enumerate(ads, 1)
        ],
        "ad_click_trend": [trend_row(*key, count) for key, count in recount.minutes().items()],
    }
    tables = {
        name: sorted((date.fromisoformat(d), *rest) for d, *rest in rows) for name, rows in dated.items()
    }
    return tables | {"black_list": sorted((user,) for user in recount.blacklist())}


def redis_catches_up(app, recount):
    def differing():
        found, due = in_redis(app), due_in_redis(recount)
        keys = (key for key in {*found, *due} if not key.startswith("search:"))
        return {key: (found.get(key), due.get(key)) for key in keys if found.get(key) != due.get(key)}

    until_equal(differing, {})


def mysql_catches_up(app, recount):
    until_equal(lambda: in_mysql(app), due_in_mysql(recount, app.values.get("mysql_user_counts")))


def both_catch_up(app, recount):
    redis_catches_up(app, recount)
    mysql_catches_up(app, recount)


def send(app, recount, lines):
    lines = list(lines)
    app.send_lines("click", lines, partitions=5)
    recount.add(lines)


def sink_state(worker, name):
    return worker.get("/api/status")["status"]["workers"][0]["notes"].get("sinks", {}).get(name, {})

"""The keyword job on real workers."""

import json
import shutil
import time

from tests.jobs.searches.workload import as_recount, recount, searches
from tests.support import until, until_equal

CITIES = ("北京", "天津", "南京")
RULES = {"timezone": "Asia/Shanghai", "top_n": 15}


def in_redis(app, days):
    tops = ((day, app.redis.get(f"{app.redis_prefix}search:top:{day}") or "[]") for day in days)
    return {day: [pair for entry in json.loads(top) for pair in entry.items()] for day, top in tops}


def in_mysql(app):
    days = {}
    for day, keyword, users in app.sql("SELECT date, keyword, uv FROM search_top3 ORDER BY position"):
        days.setdefault(day.isoformat(), []).append((keyword, users))
    return days


def check(app, lines):
    expected = recount(lines, cities=CITIES, **RULES)
    for worker in (worker for worker in app.workers if worker.running):
        until_equal(lambda worker=worker: as_recount(worker.get("/api/keywords")), expected)
    until_equal(lambda: in_redis(app, dict(expected)), dict(expected))
    until_equal(lambda: in_mysql(app), dict(expected))
    return expected


def test_every_output_equals_a_recount_on_two_workers_and_then_on_one(make_app):
    app = make_app(jobs="searches", search_cities=",".join(CITIES), **RULES)
    lines = list(searches(5, 6000, int(time.time() - 4 * 86_400) * 1000, users=300))
    app.send_lines("search", lines[:3000], partitions=5)
    first, second = app.worker(wait=False), app.worker()
    until(lambda: len(first.wait_ready().get("/api/status")["status"]["workers"]) == 2)
    app.send_lines("search", lines[3000:4000])
    check(app, lines[:4000])

    # The users that the second worker knew search again, and must not count again.
    second.stop()
    shutil.rmtree(second.datadir)
    app.send_lines("search", lines)
    [day, *_] = check(app, lines)
    assert as_recount(json.loads(app.run("keywords", "--day", day[0], "--json").stdout)) == [day]

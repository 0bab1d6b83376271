"""Pauses the traffic, and compares all that the app holds with recounts of what was sent."""

import json
import time
from collections import Counter, defaultdict
from functools import cache, partial

from tests.chaos.comparisons import (
    differences,
    every_row,
    in_mysql,
    in_redis,
    in_tables,
    pairs,
    stored_rows,
    table,
)
from tests.chaos.events import recount_events
from tests.chaos.traffic import BAD_CLICK
from tests.chaos.verdicts import in_adjustments, in_bills, in_single_clicks
from tests.jobs.clicks.event_answers import in_events
from tests.jobs.enrichment.workload import as_rejoin, rejoin
from tests.jobs.searches import workload as keywords
from tests.jobs.sessions import recount as sessions
from tests.recount.clicks import Recount
from tests.recount.tables import in_rule_tables

_TASK = {"sampleSize": 20}


class InexactError(Exception):
    pass


def audit(rig, patience_s):
    """Raises InexactError once the input is read and the same differences have stood for `patience_s`."""
    with rig.traffic.paused():
        paused_ms = time.time() * 1000

        def has_read_all():
            workers = rig.workers[0].get("/api/status")["status"]["workers"]
            return all(worker["caught_up_ms"] and worker["caught_up_ms"] > paused_ms for worker in workers)

        rig.wait(has_read_all, "the workers to read all the input")
        recount = _recount(rig)
        # No click is added from here on, and each comparison asks the same of it.
        for name in ("user_counts", "blacklist", "counts", "rule_offences"):
            setattr(recount, name, cache(getattr(recount, name)))
        for compare in (_clicks, partial(_month_end, *rig.operator.books(recount)), _other_jobs):
            before, since = None, 0
            while found := rig.wait(lambda: [differences(compare(rig, recount))], "answers")[0]:  # noqa: B023
                if found != before:
                    before, since = found, time.monotonic()
                elif time.monotonic() - since > patience_s:
                    raise InexactError("\n".join(found))
                time.sleep(0.5)


def _recount(rig):
    """Timing decides under which version a day closes, so the app is asked, and held to what can be."""
    recount, by_day = Recount(timezone=rig.zone), defaultdict(list)
    for number, line in enumerate(rig.traffic.sent["click"]):
        if line != BAD_CLICK:
            day = recount.day_of(json.loads(line)["time"])
            by_day["removed" if day == rig.today and number < rig.traffic.cleared else day].append(line)
    recount.add(by_day.pop("removed", [])).clear(rig.today)
    today = by_day.pop(rig.today)

    def closed_days():
        final = {
            day: row.get("rules", 0)
            for (day,), row in table(rig.workers[0], "day_totals").items()
            if row["final"]
        }
        return final.keys() >= by_day.keys() and rig.workers[0].get("/api/rules")["judged"] and final

    rig.wait_for_operator()
    versions = rig.wait(closed_days, "the pass to end and the past days to close", timeout_s=400)
    for day, least in zip(sorted(by_day, reverse=True), rig.least_versions, strict=True):
        if not least <= versions[day] <= len(rig.operator.texts):
            raise InexactError(f"{day} names version {versions[day]}, and was sent under {least}")
    # A past day's users click on no other day, so the order in which the days closed does not matter.
    for version, text in enumerate(["", *rig.operator.texts]):
        recount.apply(text)
        for day in (day for day in by_day if versions[day] == version):
            recount.add(by_day[day]).close(day)
    return recount.add(today)


def _clicks(rig, recount):
    rejected = rig.traffic.sent["click"].count(BAD_CLICK)
    yield from in_tables(rig.workers[0], recount, rejected)
    listed = [
        click
        for day in recount.open_days()
        for click in every_row(rig.workers[0], "/api/clicks", "clicks", day=day)
    ]
    yield from in_rule_tables(partial(stored_rows, rig.workers[0]), listed, recount)
    yield from in_single_clicks(rig.app, rig.workers[0], recount)
    yield from in_bills(rig.app, rig.workers[0], recount, rig.operator.ads, rig.operator.closed_with)
    yield from in_redis(rig.app, recount)
    yield from in_mysql(rig.app, recount)
    yield from in_events(rig.app, rig.workers[0], recount_events(rig.traffic.sent["impression"], recount))


def _month_end(books, answers, rig, recount):
    yield "answers to adjustments", answers, {each[0]: each for each in books.adjustments}
    yield from in_adjustments(rig.app, rig.workers[0], books, min(recount.final), max(recount.final))


def _other_jobs(rig, recount):
    app, worker, traffic = rig.app, rig.workers[0], rig.traffic
    rejects = [json.loads(reject) for reject in app.topics.read(f"{app.id}-rejects")]
    origins = {(reject["partition"], reject["offset"]): reject["value"] for reject in rejects}
    expected = {BAD_CLICK: traffic.sent["click"].count(BAD_CLICK)}
    yield "rejects", Counter(reject["value"] for reject in rejects), expected
    yield "distinct rejects", Counter(origins.values()), expected

    top = dict(keywords.recount(traffic.sent["search"], timezone=rig.zone))
    yield "keywords", dict(keywords.as_recount(worker.get("/api/keywords"))), top
    stored = app.redis.get(f"{app.redis_prefix}search:top:{rig.today}")
    yield "Redis search:top", {rig.today: pairs(stored or "[]")}, top
    yield (
        "MySQL search_top3",
        {rig.today: app.sql("SELECT keyword, uv FROM search_top3 ORDER BY position")},
        top,
    )

    enriched = as_rejoin(app.topics.read(app.topic("enriched")))
    yield "enriched events", dict(enriched), dict(rejoin(traffic.sent["measurement"], traffic.files))

    answer = sessions.counted(worker.post("/api/sessions", _TASK))
    yield "sessions", answer, sessions.recount(traffic.sent["action"], traffic.profiles, _TASK, rig.zone)

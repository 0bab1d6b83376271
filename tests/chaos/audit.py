"""Pauses the traffic, and compares all that the app holds with recounts of what was sent."""

import json
import time
from collections import Counter
from functools import cache

from tests.chaos.comparisons import differences, in_mysql, in_redis, in_tables, pairs
from tests.chaos.traffic import BAD_CLICK
from tests.jobs.enrichment.workload import as_rejoin, rejoin
from tests.jobs.searches import workload as keywords
from tests.jobs.sessions import recount as sessions
from tests.recount.clicks import Recount

_TASK = {"sampleSize": 20}


class InexactError(Exception):
    pass


def audit(rig, patience_s):
    """Raises InexactError once the input is read and the same differences have stood for `patience_s`."""
    with rig.traffic.paused():
        paused_ms = time.time() * 1000
        sent = rig.traffic.sent
        recount = Recount(timezone=rig.zone).add(line for line in sent["click"] if line != BAD_CLICK)
        # No click is added from here on, and each comparison asks the same of it.
        for name in ("user_counts", "blacklist", "counts"):
            setattr(recount, name, cache(getattr(recount, name)))
        for (day,) in recount.counts("day"):
            if day != rig.today:
                recount.close(day)

        def has_read_all():
            workers = rig.workers[0].get("/api/status")["status"]["workers"]
            return all(worker["caught_up_ms"] and worker["caught_up_ms"] > paused_ms for worker in workers)

        rig.wait(has_read_all, "the workers to read all the input")
        for compare in (_clicks, _other_jobs):
            before, since = None, 0
            while found := rig.wait(lambda: [differences(compare(rig, recount))], "answers")[0]:  # noqa: B023
                if found != before:
                    before, since = found, time.monotonic()
                elif time.monotonic() - since > patience_s:
                    raise InexactError("\n".join(found))
                time.sleep(0.5)


def _clicks(rig, recount):
    rejected = rig.traffic.sent["click"].count(BAD_CLICK)
    yield from in_tables(rig.workers[0], recount, rejected)
    yield from in_redis(rig.app, recount)
    yield from in_mysql(rig.app, recount)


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

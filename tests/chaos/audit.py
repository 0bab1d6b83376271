"""Pauses the traffic, and compares all that the app holds with recounts of what was sent."""

import json
import time
from collections import Counter, defaultdict
from contextlib import suppress
from copy import copy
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
from tests.chaos.events import tell_events
from tests.chaos.traffic import BAD_CLICK
from tests.chaos.verdicts import in_adjustments, in_bills, in_single_clicks
from tests.jobs.clicks.event_answers import in_events
from tests.jobs.enrichment.workload import as_rejoin, rejoin
from tests.jobs.searches import workload as keywords
from tests.jobs.sessions import recount as sessions
from tests.recount.adjustments import Books, summary
from tests.recount.clicks import Recount
from tests.recount.events import EventRecount
from tests.recount.tables import in_rule_tables

_TASK = {"sampleSize": 20}


class InexactError(Exception):
    pass


class Audit:
    """Its recounts are told only what has been sent since the last audit."""

    def __init__(self, rig):
        self._rig = rig
        self._recount = Recount(timezone=rig.zone)
        self._events = EventRecount(Recount(timezone=rig.zone))
        self._books = Books(self._recount, rig.operator.ads_on)
        # How many clicks, impressions and adjustments they have been told, and where the last clear was.
        self._clicks = self._impressions = self._adjustments = self._cleared = 0

    def __call__(self, patience_s, *, is_last=True):
        """Raises InexactError once the input is read and the same differences have stood for `patience_s`.

        Every audit compares all the sums. A final day's single clicks are compared in its first audit, and
        again in the run's last.
        """
        rig, audited = self._rig, set() if is_last else set(self._recount.final)
        with rig.traffic.paused():
            rig.wait_until_read()
            rig.wait_for_operator()
            self._tell_clicks()
            self._tell_events_and_adjustments()
            recount = _frozen(self._recount)
            events = copy(self._events)
            events.clicks = recount
            events.matches = cache(lambda: list(EventRecount.matches(events)))
            # This only saves comparing twice. If the app never comes to rest, the comparisons say more.
            with suppress(AssertionError):
                rig.wait(partial(_is_at_rest, rig), "the app to come to rest", patience_s)
            for compare in (
                partial(_clicks, rig, recount),
                partial(in_single_clicks, rig.app, rig.workers[0], recount, audited),
                partial(in_events, rig.app, rig.workers[0], events),
                partial(_month_end, rig, recount, self._books),
                partial(_other_jobs, rig),
            ):
                _require_equal(rig, compare, patience_s)

    def _tell_clicks(self):
        rig, recount, by_day = self._rig, self._recount, defaultdict(list)
        sent, cleared = rig.traffic.sent["click"], rig.traffic.cleared
        for number, line in enumerate(sent[self._clicks :], self._clicks):
            if line != BAD_CLICK:
                day = recount.day_of(json.loads(line)["time"])
                by_day["removed" if day == rig.today and number < cleared else day].append(line)
        if cleared != self._cleared:
            recount.add(by_day.pop("removed", [])).clear(rig.today)
        self._clicks, self._cleared = len(sent), cleared
        today, versions = by_day.pop(rig.today, []), _closing_versions(rig)
        # A past day's users click on no other day, so the order in which the days closed does not matter.
        for version, text in list(enumerate(["", *rig.operator.texts]))[recount.version :]:
            recount.apply(text)
            for day in (day for day in by_day if versions[day] == version):
                recount.add(by_day[day]).close(day)
        recount.add(today)

    def _tell_events_and_adjustments(self):
        impressions, adjustments = self._rig.traffic.sent["impression"], self._rig.operator.adjustments
        tell_events(self._events, impressions[self._impressions :])
        for _, tell in adjustments[self._adjustments :]:
            tell(self._books)
        self._impressions, self._adjustments = len(impressions), len(adjustments)


def _closing_versions(rig):
    """Timing decides under which version a day closes, so the app is asked, and held to what can be."""

    def versions():
        rows = table(rig.workers[0], "day_totals").items()
        final = {day: row.get("rules", 0) for (day,), row in rows if row["final"]}
        return (
            final.keys() >= {*rig.traffic.past_days} and rig.workers[0].get("/api/rules")["judged"] and final
        )

    found = rig.wait(versions, "the pass to end and the past days to close", timeout_s=400)
    for day, least in zip(rig.traffic.past_days, rig.least_versions, strict=True):
        if not least <= found[day] <= len(rig.operator.texts):
            raise InexactError(f"{day} names version {found[day]}, and was sent under {least}")
    return found


def _frozen(recount):
    """A copy that works each answer out once, since every comparison asks much the same."""
    frozen = copy(recount)
    for name in ("user_counts", "blacklist", "counts", "rule_offences"):
        setattr(frozen, name, cache(getattr(frozen, name)))

    def by_day(method):
        of_day = cache(lambda day: list(method([day])))
        return lambda days=frozen.singles: [each for day in sorted(days) for each in of_day(day)]

    frozen.marks, frozen.verdicts = by_day(frozen.marks), by_day(frozen.verdicts)
    return frozen


def _is_at_rest(rig):
    sinks = [sink for worker in rig.workers for sink in rig.status(worker)["notes"]["sinks"].values()]
    is_written = all(sink["state"] == "ok" and not sink["behind"] for sink in sinks)
    return is_written and not rig.workers[0].get("/api/ledger")["ledger"]["in_flight"]


def _require_equal(rig, compare, patience_s):
    before, since = None, 0
    while found := rig.wait(lambda: [differences(compare())], "answers")[0]:
        if found != before:
            before, since = found, time.monotonic()
        elif time.monotonic() - since > patience_s:
            raise InexactError("\n".join(found))
        time.sleep(0.5)


def _clicks(rig, recount):
    rejected = rig.traffic.sent["click"].count(BAD_CLICK)
    yield from in_tables(rig.workers[0], recount, rejected)
    listed = [
        click
        for day in recount.open_days()
        for click in every_row(rig.workers[0], "/api/clicks", "clicks", day=day)
    ]
    yield from in_rule_tables(partial(stored_rows, rig.workers[0]), listed, recount)
    yield from in_bills(rig.app, rig.workers[0], recount, rig.operator.ads, rig.operator.closed_with)
    yield from in_redis(rig.app, recount)
    yield from in_mysql(rig.app, recount)


def _month_end(rig, recount, books):
    answers = {answer["number"]: summary(answer) for answer in rig.operator.made}
    yield "answers to adjustments", answers, {each[0]: each for each in books.adjustments}
    yield from in_adjustments(rig.app, rig.workers[0], books, min(recount.final), max(recount.final))


def _other_jobs(rig):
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

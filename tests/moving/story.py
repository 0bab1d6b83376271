"""All that was sent to an app of four jobs, and the comparison of any app's answers with its recount."""

import sys
import time
from pathlib import Path
from random import Random

from tests.chaos.comparisons import differences, in_mysql, in_redis, in_tables, pairs
from tests.chaos.traffic import midday_zone
from tests.jobs.clicks.world import DAY, HOUR, random_clicks
from tests.jobs.enrichment.workload import as_rejoin, rejoin, write_file
from tests.jobs.searches import workload as keywords
from tests.jobs.sessions import generate
from tests.jobs.sessions import recount as sessions
from tests.moving import rules
from tests.recount.clicks import Recount
from tests.support import until, until_equal

THRESHOLD = 12
TASK = {"endAge": 27, "sampleSize": 7}
# A second app with these settings of the first reads the same topics and writes to the same outputs.
_SHARED = ("timezone", "ban_threshold", "click_fields", "resource_dir", "redis_url", "redis_prefix")


class Story:
    def __init__(self, make_app, folder, **settings):
        self._make_app = make_app
        self.zone, self.now_ms, self.random = midday_zone(), int(time.time()) * 1000, Random(1)
        self.resources = folder / "resources"
        self.resources.mkdir()
        own = {"timezone": self.zone, "ban_threshold": THRESHOLD, "click_fields": rules.FIELDS}
        self.app = make_app(resource_dir=self.resources, **own, **settings)
        self.clicks = Recount(THRESHOLD, self.zone)
        self.searches, self.actions, self.events, self.files = [], [], [], {}
        self.profiles, self.rejected = generate.profiles(1), 0
        self.app.send_lines("user", [profile.line() for profile in self.profiles], partitions=2)

    def twin(self, **settings):
        """An empty app on the same outputs, and with the same names of input topics."""
        first = self.app
        shared = {name: value for name, value in first.values.items() if name in _SHARED or "_topic" in name}
        twin = self._make_app(**shared | {"mysql_url": None} | settings)
        twin.redis_prefix, twin.sql = first.redis_prefix, first.sql
        twin.values["mysql_url"] = first.mysql_url
        return twin

    def click_lines(self, count):
        clicks = random_clicks(self.random, count, self.now_ms - DAY - HOUR, self.now_ms, users=150)
        return list(rules.with_ips(self.random, clicks))

    def click(self, lines):
        self.clicks.add(lines)
        self.app.send_lines("click", lines, partitions=5)

    def feed(self, turn):
        """Each turn's file serves the last turn's events that had to wait, and leaves others waiting."""
        self.click(self.click_lines(400))
        self.app.send_lines("click", ["no click"])
        self.rejected += 1
        start_ms = self.now_ms - 2 * HOUR
        searches = list(keywords.searches(turn, 200, start_ms, days=0.05, users=40, keywords=12))
        actions = [
            a for a in generate.actions(turn, 40, start_ms=start_ms, hours=1) if a.time_ms < self.now_ms
        ]
        events = [f"{key},-{80 + turn},{self.now_ms}" for key in range(10 * turn, 10 * turn + 20)]
        name = f"part-{turn}.csv"
        self.files[name] = [f"{key},9{key},{start_ms}" for key in range(10 * turn, 10 * turn + 10)]
        write_file(self.resources, name, self.files[name])
        self.app.send_lines("search", searches, partitions=3)
        self.app.send_lines("action", [action.line() for action in actions])
        self.app.send_lines("measurement", events, partitions=2)
        self.searches += searches
        self.actions += actions
        self.events += events

    def command(self, worker, user, action, day=None):
        body = {"reason": f"to {action} {user}"} | ({"day": day} if day else {})
        until(lambda: worker.post(f"/api/blacklist/{user}/{action}", body | {"id": f"{action}-{user}"}))
        self.clicks.command(user, action, self.now_ms, day)

    def apply(self, text):
        self.app.run("rules", "apply", "-", "--reason", "a test", stdin=text)
        self.clicks.apply(text)

    def take_an_old_click_back(self, worker):
        """Ban the first user who still has a valid click of the first turn."""
        first_day = min(self.clicks.open_days())
        click = next(c for c in self.clicks.verdicts([first_day]) if c["valid"])
        before = self.clicks.ledger()["valid"]
        self.command(worker, click["user"], "ban", first_day)
        assert self.clicks.ledger()["valid"] < before

    def check_clicks(self, worker):
        app, recount = self.app, self.clicks
        until_equal(lambda: differences(in_tables(worker, recount, self.rejected)), [])
        until_equal(lambda: differences([*in_redis(app, recount), *in_mysql(app, recount)]), [])

    def check(self, worker):
        app = self.app
        self.check_clicks(worker)
        for user, commands in self.clicks.commands.items():
            reasons = [command["reason"] for command in worker.get(f"/api/blacklist/{user}")["history"]]
            assert sorted(reasons) == sorted(f"to {action} {user}" for action, *_ in commands)

        [(day, top)] = keywords.recount(self.searches, timezone=self.zone)
        until_equal(lambda: keywords.as_recount(worker.get("/api/keywords")), [(day, top)])
        until_equal(lambda: pairs(app.redis.get(f"{app.redis_prefix}search:top:{day}") or "[]"), top)
        until_equal(lambda: app.sql("SELECT keyword, uv FROM search_top3 ORDER BY position"), top)

        expected = sessions.recount(self.actions, self.profiles, TASK, self.zone)
        until_equal(lambda: sessions.counted(worker.post("/api/sessions", TASK)), expected)

        counts = {"read": len(self.events), "matched": self.matched().total(), "waiting": 10}
        until(lambda: worker.get("/api/enrichment")["enrichment"]["events"].items() >= counts.items())

    def matched(self):
        records = rejoin(self.events, self.files)
        return records - type(records)({record: n for record, n in records.items() if not record[2]})

    def enriched(self, app=None):
        app = app or self.app
        return as_rejoin(app.topics.read(app.topic("enriched")))


def stop(app):
    running = [worker for worker in app.workers if worker.running]
    for worker in running:
        worker.process.terminate()
    assert [worker.wait() for worker in running] == [0] * len(running)


def start(app, partitions, count=1):
    """Start workers on the data folders that they had, or on new ones."""
    app.values["partitions"] = partitions
    for worker in app.workers[:count]:
        worker.env = app.env()
        worker.start(wait=False)
    while len(app.workers) < count:
        app.worker(wait=False)
    first = app.workers[0].wait_ready()
    until(lambda: sum(bool(w["shards"]) for w in first.get("/api/status")["status"]["workers"]) == count)
    return first


def begin(story, workers):
    story.feed(0)
    worker = start(story.app, 4, workers)
    story.apply(rules.FILES[0])
    for user, action in {"u1": "ban", "u2": "allow", "u3": "ban"}.items():
        story.command(worker, user, action)
    story.command(worker, "u3", "unban")
    return worker


def run_killed(app, step, *arguments):
    """Whether the command had that many steps."""
    folder, app.bin = app.bin, app.folder / "bin"
    app.bin.mkdir(exist_ok=True)
    script = Path(__file__).with_name("killed.py")
    (app.bin / "adflow").write_text(f'#!/bin/sh\nexec "{sys.executable}" "{script}" {step} "$@"\n')
    (app.bin / "adflow").chmod(0o755)
    done = app.run(*arguments, check=False)
    app.bin = folder
    assert done.returncode in (0, -9), done.stderr
    return done.returncode == -9

"""What an earlier release stored opens whole: today's code carries on from it.

The earlier release is taken from git and killed in the middle of a retraction and of closing a day. Today's
code is seen only from outside, so this test needs no change when its modules move.
"""

import json
import shutil
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path
from random import Random

import pytest

from tests.chaos.comparisons import differences, in_mysql, in_redis, pairs
from tests.chaos.traffic import midday_zone
from tests.jobs.enrichment.workload import as_rejoin, rejoin, write_file
from tests.jobs.searches import workload as keywords
from tests.jobs.sessions import generate
from tests.jobs.sessions import recount as sessions
from tests.promises import judged_clicks
from tests.recount.bills import as_csv
from tests.recount.clicks import Recount
from tests.support import until, until_equal

# Each version of the stored format, and a commit that writes it.
FORMATS = {1: "24eb1c7", 2: "00f1734"}

ROOT = Path(__file__).parents[2]
HOUR_MS, DAY_MS = 3_600_000, 86_400_000
THRESHOLD = 10
CITIES = ("河北,石家庄", "河北,保定", "山西,太原", "广东,深圳")
AREAS = {"河北": "华北", "山西": "华北"}
TASK = {"endAge": 27, "sampleSize": 7}
# The module that `faust -A` runs in the unpacked commit. It refuses any other copy of adflow.
LAUNCHER = """
from pathlib import Path
import adflow
assert Path(adflow.__file__).parents[1] == Path(__file__).parent, adflow.__file__
from tests.chaos.rigged import app
"""


def unpack(commit, folder):
    git = ["git", "-C", ROOT]
    if subprocess.run([*git, "cat-file", "-e", f"{commit}^{{commit}}"], capture_output=True).returncode:
        pytest.fail(f"this copy of the repository has no commit {commit}; run git fetch --unshallow")
    archive = subprocess.run([*git, "archive", commit], capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    (folder / "earlier_release.py").write_text(LAUNCHER)
    return folder


class History:
    """An app and all that was sent to it, from which the right answers are recounted."""

    def __init__(self, make_app, folder, format_):
        self.format = format_
        self.zone = midday_zone()
        self.now_ms = int(time.time()) * 1000
        self.final_ms, self.closing_ms = self.now_ms - 3 * DAY_MS, self.now_ms - 2 * DAY_MS
        self.resources = folder / "resources"
        self.resources.mkdir()
        write_file(folder, "areas.csv", map(",".join, AREAS.items()))
        (folder / "ads.csv").write_text(as_csv(judged_clicks.ADS), "utf-8")
        release_2 = {"click_fields": judged_clicks.FIELDS, "ads": folder / "ads.csv", "keep_clicks": True}
        # With so short a keep_days, a past day closes once the input that was waiting has been read.
        self.app = make_app(
            timezone=self.zone,
            keep_days=1e-6,
            ban_threshold=THRESHOLD,
            areas=folder / "areas.csv",
            resource_dir=self.resources,
            mysql_user_counts=True,
            **(release_2 if format_ >= 2 else {}),
        )
        self.random = Random(1)
        self.clicks = Recount(THRESHOLD, self.zone, AREAS)
        self.searches, self.actions, self.events, self.files, self.rejects = [], [], [], {}, []
        self.profiles = generate.profiles(1)

    def click(self, *groups):
        """Send a click for each user and ad of each (time, users, ads)."""
        lines = [
            f"{time_ms},{self.random.choice(CITIES)},{user},{ad}"
            for time_ms, users, ads in groups
            for user in users
            for ad in ads
        ]
        self.send_clicks(lines)

    def send_clicks(self, lines):
        self.clicks.add(lines)
        self.app.send_lines("click", map(self.as_mapped, lines), partitions=3)

    def as_mapped(self, line):
        """Fields that are mapped by name need JSON."""
        if self.format == 1 or line.startswith("{"):
            return line
        return json.dumps(dict(zip(("time", "province", "city", "user", "ad"), line.split(","), strict=True)))

    def reject(self, line, reason):
        self.rejects.append(reason)
        self.app.send_lines("click", [self.as_mapped(line)])

    def command(self, worker, user, action):
        worker.post(f"/api/blacklist/{user}/{action}", {"reason": f"to {action} {user}"})
        self.clicks.command(user, action, self.now_ms)

    def feed_other_jobs(self, seed, events, resource_keys):
        """Each seed has the same searchers and some of the same sessions, which must not count twice."""
        start_ms = self.now_ms - 2 * HOUR_MS
        searches = list(keywords.searches(seed, 300, start_ms, days=0.05, users=40, keywords=12))
        actions = generate.actions(seed, 60, start_ms=start_ms, hours=1)
        actions = [action for action in actions if action.time_ms < self.now_ms]
        events = [f"{key},-{80 + seed},{self.now_ms}" for key in events]
        name = f"part-{seed}.csv"
        self.files[name] = [f"{key},{seed}00{key},{start_ms}" for key in resource_keys]
        write_file(self.resources, name, self.files[name])
        self.app.send_lines("search", searches)
        self.app.send_lines("action", [action.line() for action in actions])
        self.app.send_lines("measurement", events)
        self.searches += searches
        self.actions += actions
        self.events += events

    def recount_sessions(self):
        return sessions.recount(self.actions, self.profiles, TASK, self.zone)

    def wait_for_ledger(self, worker):
        expected = self.clicks.ledger(len(self.rejects))
        # A later release may add keys, but nothing here may be counted under them.
        until_equal(lambda: +Counter(worker.get("/api/ledger")["ledger"]), +Counter(expected))

    def wait_for_final(self, worker, time_ms):
        day = self.clicks.day_of(time_ms)
        until_equal(lambda: [row["final"] for row in worker.get("/api/days", day=day)["days"]], [True])
        self.clicks.close(day)


def write_state(history, code):
    """Run the release in the folder `code`, and kill it with work under way."""
    app, now_ms = history.app, history.now_ms
    app.topics.create(app.topic("click"), 3)
    # Pages of four rows make the retraction and the closing last for hundreds of rounds.
    app.faust = [app.bin / "faust", "-A", "earlier_release"]
    worker = app.worker(env={"PYTHONPATH": str(code), "CHAOS_PAGE_ROWS": "4"})
    app.faust = None
    if history.format >= 2:
        worker.post("/api/rules", {"text": judged_clicks.RULES, "reason": "the first rules"})
        history.clicks.apply(judged_clicks.RULES)
    # A past day closes at once, so all its clicks must be in Kafka before a worker reads the first.
    assert worker.stop() == 0
    if history.format >= 2:
        history.send_clicks(judged_clicks.earlier_clicks(history.final_ms, "final"))
        history.send_clicks(judged_clicks.earlier_clicks(now_ms, "open"))
    history.click(
        (history.final_ms, ["ann", "old-bot"], [1, 2]),
        (history.final_ms, ["old-bot"], [1] * THRESHOLD),
        (now_ms - 120_000, ["ann", "old-bot", "banned", "pardoned", "allowed", "unbanned"], [1, 2, 2, 3]),
        (now_ms - 60_000, ["near", "bot"], [4] * THRESHOLD),
        (now_ms, ["allowed", "unbanned"], [5] * (THRESHOLD + 1)),
        (now_ms, ["bot"], range(100, 1600)),
    )
    history.reject("yesterday,河北,保定,ann,1", "bad_time")
    history.feed_other_jobs(1, events=[1, 2, 3], resource_keys=[1, 2])
    app.send_lines("user", [profile.line() for profile in history.profiles])

    worker.start()
    history.wait_for_final(worker, history.final_ms)
    for user, action in {"banned": "ban", "pardoned": "ban", "allowed": "allow", "unbanned": "unban"}.items():
        history.command(worker, user, action)
    history.wait_for_ledger(worker)
    until_equal(lambda: events_of(worker), {"read": 3, "matched": 2, "waiting": 1})
    history.task_answer = history.recount_sessions()
    history.task_id = until(lambda: run_task(worker, history.task_answer))
    until(lambda: app.sql("SELECT 1 FROM session_aggr_stat WHERE task_id = %s", [history.task_id]))
    until_equal(lambda: differences([*in_redis(app, history.clicks), *in_mysql(app, history.clicks)]), [])
    # A clean stop puts all of this in the data folder.
    assert worker.stop() == 0

    history.click(
        (now_ms, ["bot"], [4]),
        (history.closing_ms, range(300), range(5)),
        (history.closing_ms, ["closing-bot"], [2] * (THRESHOLD + 1)),
    )
    if history.format >= 2:
        history.send_clicks(judged_clicks.earlier_clicks(history.closing_ms, "closing"))
    worker.start()
    closing_day = history.clicks.day_of(history.closing_ms)

    def closing_is_under_way():
        """Other shards have begun to close the day. The bot's cannot begin until its retraction ends."""
        retractions = worker.get("/api/tables/retractions")["rows"]
        shards = {row["shard"] for row in retractions if row["key"]["user"] == "bot" and row["value"]}
        begun = {
            row["shard"]: bool(row["value"]["swept"])
            for row in worker.get("/api/tables/day_orders")["rows"]
            if row["key"] == {"stage": "screen", "day": closing_day} and row["value"]["action"] == "close"
        }
        # From format 2 on a later agent deletes the clicks, so the other shards are done at once.
        have_others_begun = any(begun.values()) if history.format == 1 else len(begun) == 1
        return have_others_begun and [begun.get(shard) for shard in shards] == [False]

    until(closing_is_under_way)
    # This trap springs only while a retraction is committed in part.
    write_file(app.folder, f"trap-{worker.pid}", ["retraction kill"])
    assert worker.wait() == -signal.SIGKILL
    assert (app.folder / f"sprung-{worker.pid}").exists()
    assert not app.sql("SELECT 1 FROM ad_day WHERE date = %s AND final", [closing_day])


def events_of(worker):
    events = worker.get("/api/enrichment")["enrichment"]["events"]
    return {name: events[name] for name in ("read", "matched", "waiting")}


def run_task(worker, expected):
    answer = worker.post("/api/sessions", TASK)
    assert sessions.counted(answer) == expected
    return answer["task_id"]


@pytest.mark.parametrize(
    ("format_", "folder"),
    [
        (1, "lost"),
        (2, "kept"),
        pytest.param(1, "kept", marks=pytest.mark.slow),
        pytest.param(2, "lost", marks=pytest.mark.slow),
    ],
)
def test_todays_code_carries_on_from_an_earlier_release(make_app, tmp_path_factory, format_, folder):
    history = History(make_app, tmp_path_factory.mktemp("history"), format_)
    write_state(history, unpack(FORMATS[format_], tmp_path_factory.mktemp("release")))
    carry_on(history, folder)


def carry_on(history, folder):
    """The worker's data folder is "kept" or "lost"."""
    [worker] = history.app.workers
    assert list(worker.datadir.rglob("*.sst"))
    if folder == "lost":
        shutil.rmtree(worker.datadir)
    else:
        worker.datadir.rename(history.app.folder / "worker-2")
    worker = history.app.worker()
    assert worker.datadir.name == "worker-2"

    history.wait_for_final(worker, history.closing_ms)
    history.wait_for_ledger(worker)
    assert events_of(worker) == {"read": 3, "matched": 2, "waiting": 1}

    history.click((history.now_ms, ["near", "ann", "new", "banned", "bot"], [4]))
    history.click((history.now_ms, ["allowed", "unbanned"], [5]))
    history.reject(f"{history.closing_ms},河北,保定,ann,1", "late")
    history.command(worker, "pardoned", "unban")
    history.command(worker, "old-bot", "unban")
    history.feed_other_jobs(2, events=[1], resource_keys=[3])
    assert set(history.clicks.blacklist()) >= {"banned", "bot", "closing-bot", "near"}
    if history.format >= 2:
        history.send_clicks(judged_clicks.later_clicks(history.now_ms, "open"))
        assert set(history.clicks.blacklist()) >= {"final-farmer", "open-farmer", "open-grower"}

    check_clicks(history, worker)
    check_searches(history, worker)
    check_enrichment(history, worker)
    check_sessions(history, worker)
    worker.kill()


def check_clicks(history, worker):
    app, recount = history.app, history.clicks

    def rows(path, key, **query):
        answer = worker.get(path, limit=10_000, **query)
        assert answer["next"] is None
        return answer[key]

    def in_answers():
        bans = {row["user"]: row["day"] for row in rows("/api/blacklist", "blacklist")}
        yield "blacklist", bans, recount.blacklist()
        counts = {
            (row["day"], row["province"], row["city"], row["ad"]): (row["gross"], row["valid"])
            for row in rows("/api/counts", "counts")
        }
        yield "counts", counts, recount.counts()
        for by in ("area", "province"):
            top = {
                (row["day"], row[by]): [(ad["ad"], ad["clicks"]) for ad in row["ads"]]
                for row in rows("/api/top-ads", "top", by=by)
            }
            yield f"top ads by {by}", top, recount.top(by)
        trend = rows("/api/trend", "trend", end=history.now_ms)["ads"]
        yield "trend", trend, recount.trend(history.now_ms)

    history.wait_for_ledger(worker)
    until_equal(lambda: differences([*in_answers(), *in_redis(app, recount), *in_mysql(app, recount)]), [])
    if history.format >= 2:
        until_equal(lambda: differences(judged_clicks.in_verdicts_and_bills(app, worker, recount)), [])
        versions = worker.get("/api/rules/history")["versions"]
        assert [version["reason"] for version in versions] == ["the first rules"]
    commands = worker.get("/api/blacklist/pardoned")["history"]
    assert sorted(command["reason"] for command in commands) == ["to ban pardoned", "to unban pardoned"]
    assert sorted(row["reason"] for row in worker.get("/api/rejects")["rejects"]) == history.rejects
    rejects = map(json.loads, app.topics.read(f"{app.id}-rejects"))
    assert sorted(reject["reason"] for reject in rejects) == history.rejects


def check_searches(history, worker):
    app = history.app
    [(day, top)] = keywords.recount(history.searches, timezone=history.zone)
    until_equal(lambda: keywords.as_recount(worker.get("/api/keywords")), [(day, top)])
    until_equal(lambda: pairs(app.redis.get(f"{app.redis_prefix}search:top:{day}") or "[]"), top)
    until_equal(lambda: app.sql("SELECT keyword, uv FROM search_top3 ORDER BY position"), top)


def check_enrichment(history, worker):
    app = history.app
    until_equal(lambda: events_of(worker), {"read": 4, "matched": 4, "waiting": 0})
    expected = rejoin(history.events, history.files)
    until_equal(lambda: as_rejoin(app.topics.read(app.topic("enriched"))), expected)


def check_sessions(history, worker):
    assert sessions.counted(worker.get(f"/api/sessions/{history.task_id}")) == history.task_answer
    expected = history.recount_sessions()
    task_id = until(lambda: run_task(worker, expected))
    query = "SELECT session_count FROM session_aggr_stat WHERE task_id = %s"
    until_equal(lambda: history.app.sql(query, [task_id]), [(expected["sessions"],)])
    assert history.app.sql(query, [history.task_id]) == [(history.task_answer["sessions"],)]

"""The servers, workers and traffic of one run, and the timing of each fault."""

import http.client
import json
import os
import signal
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from itertools import cycle, takewhile
from random import Random
from typing import NamedTuple
from unittest import mock
from zoneinfo import ZoneInfo

import pymysql
import redis
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import KafkaError

from tests.chaos.audit import Audit
from tests.chaos.changes import Operator
from tests.chaos.events import switch_on
from tests.chaos.traffic import BEACON, CLICK_FIELDS, CLICK_PARTITIONS, Traffic, midday_zone
from tests.chaos.traps import rig_workers, set_trap
from tests.jobs.enrichment.workload import write_file
from tests.support import App, own_kafka, own_mysql, own_redis, until
from tests.support.forks import launchers

# Two workers then share them unevenly, and hand messages over both directly and through Kafka.
PARTITIONS = 3
# No fault or audit takes this long, even on a busy machine.
STEP_LIMIT_S = 600
_OPEN_S = 4
# With fewer, a partition might be judged, retracted from or cleared in a single commit.
_LEAST_CLICKS = 6000
_BROKER = {
    "log.cleaner.backoff.ms": 1000,
    "log.cleaner.dedupe.buffer.size": 8 << 20,
    "log.index.size.max.bytes": 1 << 20,
}
_EAGER_COMPACTION = {"cleanup.policy": "compact", "segment.ms": "8000", "min.cleanable.dirty.ratio": "0.2"}
_NO_ANSWER = (OSError, http.client.HTTPException, redis.RedisError, pymysql.Error, KafkaError, AssertionError)


class ExitedError(Exception):
    pass


class StuckError(Exception):
    pass


@contextmanager
def time_limit(limit_s, what):
    """Interrupt whatever the main thread waits for, even a call that has no timeout of its own."""

    def interrupt(*_):
        raise StuckError(f"{what} has not ended after {limit_s} s")

    before = signal.signal(signal.SIGUSR1, interrupt)
    timer = threading.Timer(limit_s, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        signal.signal(signal.SIGUSR1, before)


class Blow(NamedTuple):
    kind: str
    # Good clicks that had been sent, and that MySQL showed, just before it.
    sent: int
    counted: int
    recovery_s: float


class Rig(ExitStack):
    """`workers` are those that should be running: any of them that exits ends the run."""

    def __init__(self, folder, seed, brokers, rate, without=None):
        super().__init__()
        self.folder = folder
        self.random = Random(f"{seed} faults")
        self.kafka = own_kafka(folder / "kafka", brokers, _BROKER)
        self.redis = own_redis(folder / "redis")
        self.mysql = own_mysql(folder / "mysql")
        self.zone = midday_zone()
        self.today = datetime.now(ZoneInfo(self.zone)).date().isoformat()
        self.workers = []
        self.operator = Operator(self.workers, folder / "ads.csv")
        # For each day of long ago, from the latest back, the version that was in force before it was sent.
        self.least_versions = []
        self.blows = []
        # How long each worker took to exit after SIGTERM.
        self.stops_s = []
        # The seconds that went to each kind of fault, and by process id how often an agent was made to fail.
        self.spent_s, self.failures = Counter(), Counter()
        self.audit = Audit(self)
        self._began = time.monotonic()
        self._seed, self._rate, self._without = seed, rate, without

    @property
    def age_s(self):
        return time.monotonic() - self._began

    def __exit__(self, *error):
        with time_limit(STEP_LIMIT_S, "the clean-up"):
            return super().__exit__(*error)

    @time_limit(STEP_LIMIT_S, "the start")
    def start(self):
        self.callback(self._kill_servers)
        for server in (*self.kafka.nodes, self.redis, self.mysql):
            server.launch()
        for server in (self.kafka, self.redis, self.mysql):
            server.start()
        # The brokers that have replicas of the app's topics.
        self.holders = self.kafka.nodes
        (resources := self.folder / "resources").mkdir()
        app = App(
            self.folder / "app",
            self.kafka.address,
            self.redis.url,
            self.mysql.url,
            tidy=False,
            partitions=PARTITIONS,
            timezone=self.zone,
            input_timezone="UTC",
            click_fields=CLICK_FIELDS,
            ads=self.folder / "ads.csv",
            keep_clicks=True,
            keep_days=_OPEN_S / 86_400,
            mysql_user_counts=True,
            resource_dir=resources,
            join_wait=1,
            restart_wait=1,
        )
        self.app = self.enter_context(app)
        switch_on(app)
        self._env = rig_workers(app) | {"CHAOS_WITHOUT": self._without or ""}
        # With small pages, retractions and closing days span several commits.
        self._env |= {"CHAOS_PAGE_ROWS": "64", "CHAOS_PASS_PAGES": "15"}
        # The state then counts as large, so a worker that joins warms up first.
        self._env |= {"CHAOS_WARM_OFFSETS": "600", "CHAOS_KEEP_UNWANTED_S": "20"}
        # The forks of one server hash text alike, which would hide a result that depends on that.
        with mock.patch.dict(os.environ, PYTHONPATH=self._env["PYTHONPATH"]):
            self._programs = cycle([self.enter_context(launchers()) for _ in range(2)])
        self.traffic = Traffic(app, self._seed, self._rate)
        for name, lines in self.traffic.files.items():
            write_file(resources, name, lines)
        app.topics.create(app.topic("click"), CLICK_PARTITIONS)
        self.scale_to(2)
        self.logs = [f"{app.id}-{name}" for name in ("changelog", "results")]
        eager = [ConfigResource(ConfigResourceType.TOPIC, log, _EAGER_COMPACTION) for log in self.logs]
        app.topics.admin(lambda client: client.alter_configs(eager))
        self.wait(self._files_loaded, "the resource files")
        self.enter_context(self.traffic.flowing())
        self.callback(self.operator.end)
        self.catch_up()

    def wait_for_operator(self):
        self.wait(self.operator.is_confirmed, "the operator's last change")

    def settled_days(self, least=1):
        """The past days that are final with all later ones, oldest first, once the operator is idle."""

        def settled():
            final = {row["day"] for row in self.workers[0].get("/api/days")["days"] if row["final"]}
            days = sorted(takewhile(final.__contains__, self.traffic.past_days))
            return len(days) >= least and days

        self.wait_for_operator()
        return self.wait(settled, "the past days to close", timeout_s=400)

    def final_days(self):
        """The same, once all are final."""
        return self.settled_days(len(self.traffic.past_days))

    def adjust(self, action, days):
        """Send an adjustment of the earliest days, which came last, without waiting for it."""
        if action == "undo":
            self.operator.undo(self.random)
        else:
            getattr(self.operator, action)(days[0], days[:8][-1])

    def fill_today(self):
        """Make sure that today has enough clicks for a pass over them to take several commits."""
        traffic = self.traffic
        if (lacking := _LEAST_CLICKS - traffic.clicks_of_today) > 0:
            traffic.hurry(lacking)
            self.wait(lambda: traffic.clicks_of_today >= _LEAST_CLICKS, "clicks of today")
            self.catch_up()

    def send_past_day(self):
        self.least_versions.append(len(self.operator.texts))
        self.traffic.send_past_day()

    def wait(self, condition, what, timeout_s=180):
        """Poll while servers come and go."""

        def met():
            if dead := [worker for worker in self.workers if not worker.running]:
                raise ExitedError(f"a worker exited by itself: {dead[0].log.splitlines()[-1]}")
            with suppress(*_NO_ANSWER):
                return condition()

        return until(met, timeout_s, what)

    def launch(self, worker=None, **variables):
        """Start a worker without waiting: this one, or one that ran before, or else a new one.

        `variables` are added to its environment for this start only.
        """
        worker = worker or next((worker for worker in self.app.workers if not worker.running), None)
        if worker:
            worker.env |= variables
            worker.start(wait=False)
        else:
            self.app.faust[0] = next(self._programs) / "faust"
            worker = self.app.worker(wait=False, env=self._env | variables)
        worker.env = {name: value for name, value in worker.env.items() if name not in variables}
        worker.env |= {name: value for name, value in self.app.env().items() if name in variables}
        self.workers.append(worker)
        return worker

    def stop(self, worker):
        self.workers.remove(worker)
        began = time.monotonic()
        assert worker.stop() == 0, worker.log[-3000:]
        self.stops_s.append(time.monotonic() - began)

    def scale_to(self, size):
        while len(self.workers) < size:
            self.launch()
        while len(self.workers) > size:
            self.stop(self.random.choice(self.workers))
        self.wait(self.is_settled, f"{size} workers to share the partitions")

    def status(self, worker):
        return worker.get("/api/status")["status"]["workers"][0]

    def is_settled(self):
        if not all(worker.is_ready() for worker in self.workers):
            return False
        shards = [shard for worker in self.workers for shard in self.status(worker)["shards"]]
        return sorted(shards) == list(range(PARTITIONS))

    def victim(self):
        """A worker that has partitions."""
        busy = self.wait(lambda: [w for w in self.workers if self.status(w)["shards"]], "a busy worker")
        return self.random.choice(busy)

    def wait_until_read(self):
        """Until the workers have read all that is in Kafka now."""
        now_ms = time.time() * 1000

        def has_read_all():
            return all((self.status(worker)["caught_up_ms"] or 0) > now_ms for worker in self.workers)

        self.wait(has_read_all, "the workers to read all the input")

    def beacons(self, output):
        if output == "mysql":
            rows = self.app.sql("SELECT click_count FROM ad_stat WHERE ad_id = %s", [BEACON])
            return rows[0][0] if rows else 0
        top = self.app.redis.hget(f"{self.app.redis_prefix}province:ads:count{self.today}", BEACON)
        return json.loads(top)[0][BEACON] if top else 0

    def catch_up(self, *outputs):
        """Wait until the outputs show clicks that are sent now, which proves that every partition flows."""
        sent = self.traffic.send_beacons()
        for output in outputs or ("redis", "mysql"):
            self.wait(lambda: self.beacons(output) >= sent, f"{output} to catch up")  # noqa: B023
        self.traffic.check()

    @contextmanager
    def blow(self, kind):
        """The block strikes, in a flowing stream. Recovery is from its end until the outputs are level."""
        counted, sent = self.wait(self._work_in_flight, "clicks in flight")
        yield
        began = time.monotonic()
        self.catch_up()
        self.blows.append(Blow(kind, sent, counted, time.monotonic() - began))

    @contextmanager
    def dying(self, worker, point):
        """The block makes an operator's change, in which the worker dies at that point."""
        self.wait_for_operator()
        self.workers.remove(worker)
        set_trap(worker, f"{point} kill")
        yield
        assert worker.wait() == -signal.SIGKILL
        (worker.datadir.parent / f"sprung-{worker.pid}").unlink()

    def _work_in_flight(self):
        good = len(self.traffic.sent["click"]) - self.traffic.uncounted
        [(counted,)] = self.app.sql("SELECT CAST(SUM(gross) AS SIGNED) FROM ad_day")
        return (counted, good) if 0 < (counted or 0) < good else None

    def _files_loaded(self):
        files = self.workers[0].get("/api/enrichment")["enrichment"]["files"]
        return [file["state"] for file in files] == ["loaded"] * len(self.traffic.files)

    def _kill_servers(self):
        for server in (self.kafka, self.redis, self.mysql):
            server.kill()
